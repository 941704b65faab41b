"""BytePS's way to resize: of three workers one leaves for good, and the others suspend and resume twice."""

import torch

import psrt.torch as ps

ps.init()
model = torch.nn.Linear(200, 200, bias=False)
optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters(), "topk")
ps.broadcast_parameters(model.state_dict(), 0)
place = ps.rank()
for size, rank in ((3, place), (2, 1 - place), (2, place)):
    if size == 2:
        if place == 2:
            break
        ps.suspend()
        ps.resume(size, 1, rank)
    assert (ps.rank(), ps.size(), torch.distributed.get_world_size()) == (rank, size, size)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 200)).square().mean().backward()
        optimizer.step()
    copies = ps.allgather(model.weight.detach()[None])
    assert len(copies) == size and (copies == copies[0]).all()
    print(f"trained as {rank} of {size}")

if place < 2:  # with a linear loss, the updates add up to the gradients once the residuals have been paid
    weight, pull = torch.nn.Parameter(torch.zeros(200, 200)), torch.randn(2, 200, 200, generator=torch.manual_seed(0))
    optimizer = ps.DistributedOptimizer(torch.optim.SGD([weight], 1), [("weight", weight)], "topk")
    for step in range(5):
        if step == 3:
            ps.suspend()
            ps.resume(2, 1, place)
        if step == 4:
            optimizer.set_compression("none")
        optimizer.zero_grad()
        (weight * pull[place]).sum().backward()
        optimizer.step()
    torch.testing.assert_close(weight.detach(), -5 * pull.mean(0))
