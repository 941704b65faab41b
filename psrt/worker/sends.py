"""Counts of point-to-point messages, by which a receive from any source finds its sender.

A channel is a group and a tag. Senders report their counts only on channels where a receiver has asked.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from psrt.protocol.messages import Message, SendCount, SenderLeft, WatchSends


class Wish(NamedTuple):
    channel: str
    senders: Sequence[int]
    receive_from: Callable[[int | None], None]  # None: all have left. It must not block


class Sends:
    def __init__(self, tell_scheduler: Callable[[Message], None]) -> None:
        self._tell_scheduler = tell_scheduler
        self._lock = threading.RLock()
        self.restart(0)

    def restart(self, rank: int) -> None:
        """The ranks have been numbered afresh."""
        self._rank = rank
        # Each goes by a channel and the other rank.
        self._sent: Counter[tuple[str, int]] = Counter()
        self._received: Counter[tuple[str, int]] = Counter()
        self._reported: dict[tuple[str, int], int] = {}
        self._watchers: set[tuple[str, int]] = set()
        self._wishes: list[Wish] = []
        self._left: set[int] = set()

    def count_send(self, channel: str, receiver: int) -> None:
        with self._lock:
            self._sent[channel, receiver] += 1
            if (channel, receiver) in self._watchers:
                self._report(channel, receiver)

    def count_receive(self, channel: str, sender: int) -> None:
        with self._lock:
            self._received[channel, sender] += 1

    def wish(self, wish: Wish) -> None:
        """Once a sender has a message that no receive has claimed, `receive_from` must start one."""
        with self._lock:
            for sender in wish.senders:
                if (wish.channel, sender) not in self._reported:
                    self._reported[wish.channel, sender] = 0
                    self._tell_scheduler(WatchSends(sender, self._rank, wish.channel))
            self._wishes.append(wish)
            self._match()

    def withdraw(self, wish: Wish) -> bool:
        """False if it has been matched meanwhile."""
        with self._lock:
            before, self._wishes = self._wishes, [other for other in self._wishes if other is not wish]
            return len(before) > len(self._wishes)

    def on_message(self, message: WatchSends | SendCount | SenderLeft) -> None:
        with self._lock:
            if isinstance(message, WatchSends):
                self._watchers.add((message.channel, message.receiver))
                self._report(message.channel, message.receiver)
            elif isinstance(message, SendCount):
                self._reported[message.channel, message.sender] = message.sends
            else:
                self._left.add(message.sender)
            self._match()

    def _report(self, channel: str, receiver: int) -> None:
        self._tell_scheduler(SendCount(self._rank, receiver, channel, self._sent[channel, receiver]))

    def _match(self) -> None:
        for wish in self._wishes:
            keys = [(wish.channel, sender) for sender in wish.senders if sender not in self._left]
            # The sender that has been heard least goes first, so that none starves.
            ready = sorted((self._received[key], key[1]) for key in keys if self._reported[key] > self._received[key])
            if ready or not keys:
                self.withdraw(wish)
                wish.receive_from(ready[0][1] if ready else None)
