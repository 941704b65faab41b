"""PSRT_METRICS_PORT, for whichever process schedules."""

import time

from psrt.config import Config
from psrt.consensus.leader import Leader

_REFRESH_SECONDS = 0.25


class Metrics:
    def __init__(self, config: Config) -> None:
        self._exporter, self._next_refresh = None, 0.0
        if config.metrics_port:
            from psrt.observe.metrics import Exporter

            self._exporter = Exporter(config)

    def show(self, leader: Leader | None) -> None:
        if self._exporter and not leader:
            self.close()  # a successor on this host needs the port
        elif self._exporter and leader and (now := time.monotonic()) >= self._next_refresh:
            self._next_refresh = now + _REFRESH_SECONDS
            self._exporter.status = leader.replica.state.status(leader.clock(now))

    def close(self) -> None:
        if self._exporter:
            self._exporter.close()
            self._exporter = None
