"""torchft's streaming DiLoCo, with plain averaging. It needs torchft 0.2.0 and opentelemetry-sdk 1.39."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_PATIENCE = timedelta(seconds=120)


@contextlib.contextmanager
def diloco(model: Any, optimizer: torch.optim.Optimizer, steps: int) -> Iterator[None]:
    """The demo's transformer in three fragments, of a layer each and some of the rest."""
    os.environ.setdefault("RUST_LOG", "error")
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    rank, size = dist.get_rank(), dist.get_world_size()
    address = f"10.77.0.{rank + 1}"
    lighthouse = LighthouseServer(f"{address}:0", size) if rank == 0 else None
    port = [lighthouse and lighthouse.address().rpartition(":")[2]]
    dist.broadcast_object_list(port)
    store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(_PATIENCE), None, None, size, use_async_quorum=False, timeout=_PATIENCE, rank=0, world_size=1,
        store_addr=address, store_port=store.port, lighthouse_addr=f"http://10.77.0.1:{port[0]}",
        replica_id=str(rank), hostname=address, init_sync=False,
    )  # fmt: skip
    parts = [model.characters, model.positions, model.layers[0]], [model.layers[1]], [*model.layers[2:], model.head]
    fragments = [torch.nn.ModuleList(part) for part in parts]
    outer = [torch.optim.SGD(fragment.parameters(), lr=1) for fragment in fragments]
    try:
        with DiLoCo(manager, fragments, optimizer, outer, steps):
            yield
        dist.barrier()
    finally:
        manager.shutdown(wait=False)
        if lighthouse:
            lighthouse.shutdown()
