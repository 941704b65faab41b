"""How long each role waits for a silent peer."""

from typing import NamedTuple

from psrt.config import Config


class Clocks(NamedTuple):
    """Each side waits a little longer than the one that can do more about the loss."""

    interval: float
    timeout: float

    @classmethod
    def of(cls, config: Config) -> "Clocks":
        return cls(config.heartbeat_interval, config.heartbeat_timeout)

    @property
    def silence(self) -> float:
        """A member's wait for its scheduler."""
        return self.interval + self.timeout

    @property
    def death(self) -> float:
        """The scheduler's wait for a member."""
        return self.silence + min(1.0, self.timeout / 2)

    @property
    def unreachable(self) -> float:
        """A worker's wait for a server."""
        return self.death + min(1.0, self.timeout / 2)

    @property
    def vote(self) -> float:
        """A member's wait for one standby."""
        return max(self.silence / 2, self.interval + 1)

    @property
    def canvass(self) -> float:
        """A standby's wait for the last votes."""
        return self.vote + self.interval

    @property
    def succession(self) -> float:
        """The longest that a job goes without a scheduler."""
        return 2 * self.silence + 3 * self.vote
