"""torch's operations and collectives on a simulated stream, and the rules that NCCL sets for those."""

import datetime
import threading
import zlib

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from psrt.torch import _compat

_ALLOCATIONS = torch.ops.aten.empty, torch.ops.aten.new_empty
_current = threading.local()


class OnStream(TorchDispatchMode):
    """Allocations and views are made at once. Writes join the stream's queue."""

    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __enter__(self):
        _current.stream = self._stream
        return super().__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.overloadpacket in _ALLOCATIONS:
            tensor = function(*args, **kwargs)
            tensor.view(torch.uint8).fill_(0xFF)
            return tensor
        if function.is_view:
            return function(*args, **kwargs)
        assert function._schema.is_mutable, f"{function} would need its result at once"
        self._stream.queue.append(torch.inference_mode()(lambda: function(*args, **kwargs)))
        return kwargs.get("out", args[0]) if function._schema.returns else None


def _scripts_collectives(size):
    """How many each of the script's groups has launched, of those that could hold a whole machine."""
    groups = [group for group in dist.distributed_c10d._world.pg_map if type(group) is dist.ProcessGroup]
    of_all = (group for group in groups if group.size() == dist.get_world_size() >= size)
    return sorted((group.group_name, group._get_sequence_number_for_group()) for group in of_all)


class LateGloo(_compat.ProcessGroup):
    """A machine's group. It fails where NCCL could hang: if ranks differ in what they have launched before."""

    def __init__(self, device, store, rank, size, seconds):
        super().__init__(rank, size)
        options = dist.ProcessGroupGloo._Options()
        options._timeout = datetime.timedelta(seconds=seconds)
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = _compat.group_over(dist.ProcessGroupGloo(store, rank, size, options), store, "GLOO", "cpu")
        self._device, self._aborted = device, threading.Event()

    def _launch(self, method, out, source):
        thread = threading.current_thread().name
        assert not thread.startswith("psrt"), f"{thread} launches a collective"
        self._device.counts["collectives"] += 1
        self._device.counts["bytes inside"] += abs(out.nbytes - source.nbytes)
        place = method, out.nbytes, _scripts_collectives(self.size())

        def run():
            places = torch.zeros(self.size(), dtype=torch.int64)
            places[self.rank()] = zlib.crc32(repr(place).encode())
            self._gloo.allreduce([places]).wait()
            assert len(places.unique()) == 1, f"the ranks launch their collectives in different orders: {place}"
            getattr(self._gloo, method if hasattr(self._gloo, method) else _BEFORE_2_13[method])(out, source).wait()

        def run_until_aborted():
            try:
                run()
            except RuntimeError:  # a peer has died, of which NCCL's kernels know nothing
                assert self._aborted.wait(60), "nothing has aborted the collective"

        _current.stream.queue.append(run_until_aborted)

    def reduce_scatter_single(self, out, rows, options):
        self._launch("reduce_scatter_single", out, rows)

    def all_gather_single(self, out, row, options):
        self._launch("all_gather_single", out, row)

    def abort(self):
        self._aborted.set()
        self._gloo.abort()

    def shutdown(self):
        """As NCCL's, it waits for the other ranks, until they come or die."""
        try:
            self._gloo.barrier().wait()
        except RuntimeError as error:
            assert "Timed out" not in str(error)


_BEFORE_2_13 = {"reduce_scatter_single": "_reduce_scatter_base", "all_gather_single": "_allgather_base"}
