"""A torch.distributed store that the scheduler holds, so that other backends can rendezvous in a psrt job."""

import datetime
from collections.abc import Sequence

import torch.distributed as dist

from psrt.errors import PeerTimeoutError
from psrt.protocol.messages import StoreRequest
from psrt.worker.engine import Engine


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class SchedulerStore(dist.Store):
    def __init__(self, engine: Engine, generation: str) -> None:
        """torch reuses keys after `destroy_process_group`, so each generation has its own."""
        super().__init__()
        self._engine, self._prefix = engine, f"{generation}/"

    def _ask(
        self, verb: str, key: str, value: bytes = b"", expected: bytes = b"", seconds: float | None = None
    ) -> bytes:
        seconds = seconds or self._engine.config.start_timeout
        answer = self._engine.ask_store(StoreRequest(0, verb, self._prefix + key, value, expected), seconds)
        if answer is None:
            raise PeerTimeoutError(
                f"no rank set {key!r} in torch.distributed's store within the timeout of {seconds:g} s"
            )
        return answer

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _bytes(value))

    def get(self, key: str) -> bytes:
        return self._ask("get", key)

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, b"%d" % value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return self._ask("compare_set", key, _bytes(desired_value), _bytes(expected_value))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete", key))

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._ask("check", key) for key in keys)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        for key in keys:
            self._ask("get", key, seconds=timeout.total_seconds() if timeout else None)

    def clone(self) -> "SchedulerStore":
        return self
