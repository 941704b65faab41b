"""For machines of one rank each and one server, where results return in the order in which they were sent."""

from unittest import mock

import torch
from checks import run_checks
from models import batch, loss_of
from torch import nn

import psrt.torch as ps
from psrt.torch._runtime import sessions

ps.init()
LAYERS = [f"{index}.weight" for index in range(6)]


def network():
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in LAYERS))


def order_of_results(model):
    """Requests are held until backward has made every gradient, as a slow link would hold them."""
    engine, held = sessions.current().engine, []
    core, holding = engine._runner.loop.core.native, mock.patch.object(engine, "submit", held.extend)

    def release():
        holding.stop()
        engine.submit(held)

    loss = loss_of(model(batch(0, None, 2, 512)))
    loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(release))
    ps.barrier()
    core.set_traces(True)
    holding.start()
    loss.backward()
    ps.barrier()
    names = [event[6].partition("/")[2] for event in core.take_trace() if event[0] == "round"]
    return [name for name in names if name in LAYERS]


def check_the_first_layers_travel_first_under_ddp():
    model = ps.DistributedDataParallel(network())
    order_of_results(model)  # DDP learns the order of backward in its first step
    assert (order := order_of_results(model)) == LAYERS, order


def check_the_first_layers_travel_first_under_the_optimizer():
    model = network()
    ps.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
    assert (order := order_of_results(model)) == LAYERS, order


if __name__ == "__main__":
    run_checks(globals(), ps.rank())
