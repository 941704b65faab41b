"""psrt as a torch.distributed backend."""

import datetime
import functools
import operator
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import run_checks
from models import batch, loss_of, mlp
from torch.distributed import ReduceOp

import psrt.torch as ps

if not dist.is_initialized():
    dist.init_process_group("psrt")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS = list(range(SIZE))
# torch has renamed these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def of(rank, length=5):
    return torch.arange(length) * (rank + 2) + rank + 1


def check_backend_ranks_and_sampler():
    assert (RANK, SIZE, dist.get_backend()) == (ps.rank(), ps.size(), "psrt")
    assert list(torch.utils.data.DistributedSampler(range(6), shuffle=False)) == list(range(RANK, 6, SIZE))


def check_backend_reduce_ops():
    for op, fold in [
        (ReduceOp.SUM, operator.add), (ReduceOp.PRODUCT, operator.mul), (ReduceOp.MIN, torch.minimum),
        (ReduceOp.MAX, torch.maximum), (ReduceOp.BAND, operator.and_), (ReduceOp.BOR, operator.or_),
        (ReduceOp.BXOR, operator.xor),
    ]:  # fmt: skip
        bitwise = op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
        for dtype in [torch.int32, torch.int64, *([] if bitwise else [torch.float32, torch.float64])]:
            everywhere, at_root = of(RANK).to(dtype), of(RANK).to(dtype)
            dist.all_reduce(everywhere, op)
            dist.reduce(at_root, SIZE - 1, op)
            expected = functools.reduce(fold, map(of, RANKS)).to(dtype)
            assert torch.equal(everywhere, expected) and (RANK < SIZE - 1 or torch.equal(at_root, expected))
    mean = of(RANK, 30_000) / 7
    dist.all_reduce(mean, ReduceOp.AVG)
    torch.testing.assert_close(mean, sum(of(rank, 30_000) / 7 for rank in RANKS) / SIZE)


def check_backend_gathers_and_scatters():
    for length in (0, 1, 9001):
        everyone, own = [of(rank, length) for rank in RANKS], of(RANK, length)
        parts = [torch.zeros_like(own) for _ in RANKS]
        dist.all_gather(parts, own)
        torch.testing.assert_close(parts, everyone)
        whole = torch.zeros(SIZE * length, dtype=torch.int64)
        all_gather_single(whole, own)
        assert torch.equal(whole, torch.cat(everyone))
        parts = [torch.zeros_like(own) for _ in RANKS] if RANK == 0 else None
        dist.gather(own, parts, 0)
        torch.testing.assert_close(parts or everyone, everyone)
        for scatter, factor in [
            (lambda out, parts: dist.scatter(out, parts if RANK == 0 else None, 0), 1),
            (dist.reduce_scatter, SIZE),
            (lambda out, parts: reduce_scatter_single(out, torch.cat(parts)), SIZE),
        ]:
            part = torch.zeros_like(own)
            scatter(part, everyone)
            assert torch.equal(part, factor * own)
        dist.broadcast(own, SIZE - 1)
        assert torch.equal(own, everyone[-1])


def check_backend_all_to_all():
    received = [torch.zeros(RANK + 1) for _ in RANKS]
    dist.all_to_all(received, [torch.full((to + 1,), 10.0 * RANK + to) for to in RANKS])
    assert [part.tolist() for part in received] == [[10 * by + RANK] * (RANK + 1) for by in RANKS]
    out = torch.zeros(SIZE, dtype=torch.int64)
    dist.all_to_all_single(out, torch.arange(SIZE) + 10 * RANK)
    assert out.tolist() == [10 * by + RANK for by in RANKS]
    if SIZE > 1:
        with pytest.raises(ValueError, match="divide"):
            dist.all_to_all_single(torch.zeros(SIZE + 1), torch.zeros(SIZE + 1))


def check_backend_point_to_point():
    if SIZE == 1:
        return
    after, before, received = (RANK + 1) % SIZE, (RANK - 1) % SIZE, of(9)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, of(RANK), after), dist.P2POp(dist.irecv, received, before)]
    ):
        work.wait()
    assert torch.equal(received, of(before))
    objects = [{"from": RANK}]
    if RANK < 2:
        dist.recv_object_list(objects, 0) if RANK else dist.send_object_list(objects, 1)
        assert objects == [{"from": 0}]


def check_backend_objects():
    everyone = [b"x" * 5000 * rank for rank in RANKS]
    gathered, objects, mine = [None] * SIZE, [everyone[RANK], None], [None]
    dist.all_gather_object(gathered, everyone[RANK])
    dist.broadcast_object_list(objects, SIZE - 1)
    dist.scatter_object_list(mine, everyone if RANK == 0 else None, 0)
    assert (gathered, objects, mine) == (everyone, [everyone[-1], None], [everyone[RANK]])
    gathered = [None] * SIZE if RANK == 0 else None
    dist.gather_object(everyone[RANK], gathered, 0)
    assert RANK or gathered == everyone


def check_backend_async_work_and_coalescing():
    tensor, expected = of(RANK), sum(map(of, RANKS))
    work = dist.all_reduce(tensor, async_op=True)
    assert torch.equal(work.get_future().wait()[0], expected) and work.is_completed() and work.wait()
    tensors = [of(RANK), of(RANK)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    torch.testing.assert_close(tensors, [expected] * 2)
    dist.barrier(async_op=True).wait(datetime.timedelta(seconds=60))


def check_backend_functional_collectives():
    from torch.distributed import _functional_collectives as functional

    assert torch.equal(functional.all_reduce(of(RANK), "sum", dist.group.WORLD), sum(map(of, RANKS)))


def check_backend_subgroups():
    subsets = [RANKS[:2], RANKS[-2:], RANKS[::2], RANKS[-1:]]
    groups = [dist.new_group(members) for members in subsets]
    for members, group in zip(subsets, groups, strict=True):
        if RANK in members:
            total, copied, gathered = of(RANK, 9001), of(RANK), [None] * len(members)
            dist.all_reduce(total, group=group)
            dist.broadcast(copied, members[-1], group)
            dist.all_gather_object(gathered, RANK, group)
            dist.barrier(group)
            assert torch.equal(total, sum(of(rank, 9001) for rank in members))
            assert torch.equal(copied, of(members[-1])) and gathered == members
            dist.destroy_process_group(group)


def check_backend_premultiplied_sums():
    dist.all_reduce(total := of(RANK).float(), dist._make_nccl_premul_sum(RANK + 0.5))
    assert torch.equal(total, sum(of(rank) * (rank + 0.5) for rank in RANKS))


def check_backend_receives_from_any_source():
    if RANK:
        dist.send(of(RANK), 0, tag=7), dist.send(of(RANK + 1), 0, tag=7)
    else:
        senders = []
        for _ in RANKS[1:] * 2:
            senders.append(dist.recv(got := of(0), tag=7))
            assert torch.equal(got, of(senders[-1] + senders.count(senders[-1]) - 1))
        assert sorted(senders) == sorted(RANKS[1:] * 2)
    dist.barrier()


def check_backend_receives_from_any_source_under_the_profiler():
    with torch.profiler.profile() as profile:
        sends = [dist.isend(of(RANK), other, tag=8) for other in RANKS if other != RANK]
        senders = [dist.recv(of(0), tag=8) for _ in sends]
        for send in sends:
            send.wait()
    assert sorted([RANK, *senders]) == list(RANKS)
    assert sum(event.name == "psrt:recvAnySource" for event in profile.events()) == SIZE - 1


def check_backend_batches_sends_and_receives():
    if SIZE > 1:
        after, before, got = (RANK + 1) % SIZE, (RANK - 1) % SIZE, of(0)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, of(RANK), after), dist.P2POp(dist.irecv, got, before)]
        ):
            work.wait()
        assert torch.equal(got, of(before))


def check_backend_gathers_into_one_tensor():
    if hasattr(dist, "gather_single"):  # from torch 2.14
        dist.gather_single(of(RANK), whole := torch.zeros(5 * SIZE, dtype=torch.int64) if RANK == 0 else None, dst=0)
        assert RANK or torch.equal(whole, torch.cat([of(rank) for rank in RANKS]))


def check_backend_monitored_barrier_names_the_late_rank():
    dist.monitored_barrier()
    for waits_for_all in (False, True) * (SIZE > 1):
        first_lines = []
        for backend in ("gloo", "psrt"):
            group = dist.new_group(backend=backend)
            if RANK < SIZE - 1:
                with pytest.raises(RuntimeError) as caught:
                    dist.monitored_barrier(group, datetime.timedelta(seconds=1), waits_for_all)
                first_lines.append(str(caught.value).splitlines()[0])
            dist.barrier()
        assert len(set(first_lines)) <= 1, first_lines


def check_backend_says_timeout_and_takes_a_new_one():
    group = dist.new_group()
    getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)(datetime.timedelta(seconds=77), group)
    assert group.group.timeout == 77
    if RANK == 0 and SIZE > 1:
        work = dist.all_reduce(total := torch.ones(1), group=group, async_op=True)
        with pytest.raises(RuntimeError, match="timeout"):
            work.wait(datetime.timedelta(seconds=0.05))
        dist.barrier()
        work.wait()
    else:
        dist.barrier()
        dist.all_reduce(total := torch.ones(1), group=group)
    assert total == SIZE


def check_backend_has_profiler_events():
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(3), 0, async_op=True).wait()
    assert {"psrt:all_reduce", "psrt:broadcast"} <= {event.name for event in profile.events()}


def check_backend_saves_asynchronously_while_training_goes_on():
    path = Path(sys.argv[1], "asynchronous")
    saving = dcp.async_save({"weights": of(0)}, checkpoint_id=path)
    for step in range(20):
        dist.all_reduce(total := torch.tensor([step]))
        assert total == step * SIZE
    saving.result()
    dcp.load(loaded := {"weights": of(1)}, checkpoint_id=path)
    assert torch.equal(loaded["weights"], of(0))


def check_backend_keeps_the_order_of_calls_from_callbacks():
    """Each rank's callbacks run in another order."""

    def then_again(index, future):
        time.sleep(0.02 * (index if RANK else 3 - index))
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    firsts = [dist.all_reduce(torch.tensor([index]), async_op=True).get_future() for index in range(4)]
    seconds = [future.then(functools.partial(then_again, index)) for index, future in enumerate(firsts)]
    assert [int(future.wait()) for future in seconds] == [index * SIZE**2 for index in range(4)]


def check_backend_keeps_the_order_of_calls_from_a_thread_with_its_own_group():
    group, totals = dist.new_group(), torch.arange(20).split(1)
    thread = threading.Thread(target=lambda: [dist.all_reduce(total, group=group) for total in totals[:10]])
    thread.start()
    for total in totals[10:]:
        dist.all_reduce(total)
    thread.join()
    assert torch.cat(totals).tolist() == [index * SIZE for index in range(20)]


def check_backend_refuses_by_name():
    for call, words in [
        (lambda: dist.all_reduce(torch.ones(1, dtype=torch.int32), dist._make_nccl_premul_sum(2.0)), "PREMUL_SUM"),
        (lambda: dist.all_reduce(torch.eye(2).to_sparse(), ReduceOp.MAX), "sparse"),
        (lambda: dist.all_reduce(torch.ones(1), ReduceOp.BAND), "band"),
        (lambda: dist.all_reduce(torch.ones(1).to(torch.float8_e4m3fn)), "float8"),
    ]:
        with pytest.raises((RuntimeError, ValueError, TypeError), match=words):
            call()
    dist.barrier()


def trained(model, optimizer, ranks):
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model(torch.cat([batch(step, rank) for rank in ranks]))).backward()
        optimizer.step()
    return list(model.parameters())


def trained_in_one_process():
    model = mlp()
    return trained(model, torch.optim.Adam(model.parameters(), 0.01), RANKS)


def check_backend_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ps.DistributedDataParallel(mlp())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    torch.testing.assert_close(trained(model, optimizer, [RANK]), trained_in_one_process())
    optimizer.consolidate_state_dict()
    assert RANK or len(optimizer.state_dict()["state"]) == 6


def check_backend_fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp(), dist.device_mesh.init_device_mesh("cpu", (SIZE,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    shards = trained(model, torch.optim.Adam(model.parameters(), 0.01), [RANK])
    torch.testing.assert_close([shard.full_tensor() for shard in shards], trained_in_one_process())


def check_backend_can_be_destroyed_and_replaced():
    for backend in ("gloo", "psrt"):
        dist.destroy_process_group()
        dist.init_process_group(backend)
        model = ps.DistributedDataParallel(mlp(RANK))
        weights = trained(model, torch.optim.Adam(model.parameters(), 0.01), [RANK])
        torch.testing.assert_close(weights, trained_in_one_process())
        assert dist.get_backend() == backend


if __name__ == "__main__":
    run_checks(globals(), RANK)
