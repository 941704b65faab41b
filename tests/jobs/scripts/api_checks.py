import os
import threading

import pytest
import torch
from checks import run_checks

import psrt
import psrt.torch as ps

ps.init()
ps.init()
RANK, SIZE = ps.rank(), ps.size()
TOTAL = SIZE * (SIZE + 1) // 2


def mine(*shape, dtype=torch.float32):
    return torch.full(shape, RANK + 1).to(dtype)


def check_ranks():
    assert ps.local_size() == int(os.environ.get("BYTEPS_LOCAL_SIZE", 1))
    assert ps.push_pull(torch.eye(SIZE)[RANK], average=False).tolist() == [1] * SIZE
    assert ps.push_pull(torch.tensor(ps.local_rank() == 0).int(), False) == int(os.environ.get("DMLC_NUM_WORKER", 1))


def check_every_dense_dtype():
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
    integers = [
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.uint8,
        torch.uint16,
        torch.uint32,
        torch.uint64,
    ]
    for dtype in floats + integers:
        for shape in [(), (0,), (3, 0), (5, 3001)]:
            total, mean = (ps.push_pull(mine(*shape, dtype=dtype), average) for average in (False, True))
            expected = TOTAL / SIZE if dtype in floats else TOTAL // SIZE
            torch.testing.assert_close(total, torch.full(shape, TOTAL).to(dtype), rtol=0, atol=0)
            torch.testing.assert_close(mean, torch.full(shape, expected).to(dtype))
    assert ps.push_pull(torch.tensor([RANK == 0, False]), average=False).tolist() == [True, False]


def check_an_integer_average_floors_and_does_not_wrap():
    result = ps.push_pull(torch.tensor([120, -1 if RANK == 0 else 0], dtype=torch.int8))
    assert result.tolist() == [120, -1] and result.dtype == torch.int8


def check_any_strides():
    base = torch.arange(24.0).view(4, 6) * (RANK + 1)
    assert torch.equal(ps.push_pull(base.t(), False), torch.arange(24.0).view(4, 6).t() * TOTAL)
    assert ps.push_pull(mine(1).expand(3), False).tolist() == [TOTAL] * 3
    assert ps.push_pull(torch.tensor([1j * (RANK + 1)]).conj(), False).tolist() == [-1j * TOTAL]
    view = base[:, ::2]
    assert ps.push_pull_inplace(view, False) is view
    assert base[0].tolist() == [0, RANK + 1, 2 * TOTAL, 3 * (RANK + 1), 4 * TOTAL, 5 * (RANK + 1)]


def check_names_match_in_any_order():
    order = list(range(12))[:: -1 if RANK % 2 else 1]
    handles = {i: ps.push_pull_async(mine(40_000 + i) * i, False, f"tensor {i} é") for i in order}
    for i, handle in handles.items():
        assert (ps.synchronize(handle) == TOTAL * i).all() and ps.poll(handle)


def check_one_name_may_be_in_flight_twice_with_fresh_tensors_of_any_size():
    handles = [ps.push_pull_async_inplace(mine(5000 * i) * i, False, "reused") for i in range(1, 6)]
    assert [ps.synchronize(handle).unique().tolist() for handle in handles] == [[TOTAL * i] for i in range(1, 6)]


def check_poll_does_not_wait_and_async_takes_a_snapshot():
    tensor = mine(4)
    if RANK == 0:
        handle = ps.push_pull_async(tensor, False, "early")
        tensor.zero_()
        assert ps.poll(handle) == (SIZE == 1)
    ps.barrier()
    assert (ps.synchronize(handle if RANK == 0 else ps.push_pull_async(tensor, False, "early")) == TOTAL).all()


def check_threads():
    results = {}

    def reduce(index):
        results[index] = [float(ps.push_pull(mine(1) * index, False, f"thread {index}")) for _ in range(20)]

    threads = [threading.Thread(target=reduce, args=[index]) for index in range(3)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert results == {index: [TOTAL * index] * 20 for index in range(3)}


def check_push_pull_is_differentiable():
    x = mine(3).requires_grad_()
    (ps.push_pull(x, False, "differentiable") * (RANK + 1)).sum().backward()
    assert x.grad.tolist() == [TOTAL] * 3


def check_push_pull_is_lossy_only_on_request():
    x = torch.full((20_000,), 1.0001)
    assert (ps.push_pull(x) > 1).all()
    assert (ps.push_pull(x[:10], compression="fp16") > 1).all()
    assert (ps.push_pull(x, compression=ps.Compression.fp16) == 1).all() == ("DMLC_NUM_WORKER" in os.environ)


def check_broadcast_parameters():
    def model(seed):
        torch.manual_seed(seed)
        made = torch.nn.Sequential(torch.nn.Conv2d(3, 90, 9), torch.nn.BatchNorm2d(90))
        made(torch.randn(2, 3, 9, 9))
        return made.to(memory_format=torch.channels_last)

    for form in ("state_dict", "named_parameters", "parameters"):
        own, root = model(RANK), model(SIZE - 1)
        ps.broadcast_parameters(getattr(own, form)(), root_rank=SIZE - 1)
        torch.testing.assert_close(list(own.parameters()), list(root.parameters()), rtol=0, atol=0)
        assert torch.equal(own[1].running_mean, root[1].running_mean) == (form == "state_dict" or RANK == SIZE - 1)


def check_an_overflow_reaches_every_rank_and_leaves_no_trace():
    def gradients(codec, overflow_at):
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Linear(200, 200))
        model, seen = ps.DistributedDataParallel(network, compression=codec), []
        for step in range(3):
            for poisoned in [True, False] if step == overflow_at else [False]:
                model.zero_grad()
                torch.manual_seed(step + 10 * RANK)
                loss = model(torch.randn(3, 200)).square().sum()
                # Only a dense bias overflows, and only on one rank.
                (loss + network[0].bias.sum() * (torch.inf if poisoned and RANK == 0 else 0)).backward()
                assert network[0].bias.grad.isfinite().all() != poisoned
            seen.append(network[1].weight.grad.clone())
        return torch.stack(seen)

    for codec in ("onebit", "topk"):
        assert torch.equal(gradients(codec, overflow_at=1), gradients(codec, overflow_at=None))


def check_bad_arguments_are_refused_and_the_job_goes_on():
    for call, error, words in [
        (lambda: ps.push_pull([1.0]), TypeError, "torch.Tensor"),
        (lambda: ps.push_pull(torch.eye(2).to_sparse()), TypeError, "dense"),
        (lambda: ps.push_pull(mine(2), compression="zip"), psrt.SetupError, "unknown codec"),
        (lambda: ps.push_pull(mine(2), compression="topk"), ValueError, "needs a name"),
        (lambda: ps.broadcast_parameters([mine(2)], SIZE), ValueError, "root_rank"),
        (lambda: ps.synchronize(3), TypeError, "handle"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert ps.push_pull(mine(1), False) == TOTAL


def check_shutdown_is_repeatable_and_leaves_nothing():
    unawaited = mine(100_000)
    ps.push_pull_async_inplace(unawaited, False)
    ps.shutdown()
    ps.shutdown()
    assert (unawaited == TOTAL).all()
    assert not [thread.name for thread in threading.enumerate() if thread.name in ("psrt-engine", "psrt-scheduler")]
    with pytest.raises(psrt.PsrtError, match="init"):
        ps.rank()


run_checks(globals(), RANK)
