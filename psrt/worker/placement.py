"""Which server owns which chunks."""

import bisect
import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from psrt.compression.layout import Layout
from psrt.protocol.messages import Roster

MIN_STRIPE_BYTES = 4096
_SHARE_ELEMENTS = 65536  # the longest chunk, so that no change of codec moves state between ranks


class Stripe(NamedTuple):
    server: int
    first: int
    end: int


def server_shares(machine_addresses: Sequence[str], server_addresses: Sequence[str]) -> list[float]:
    """The fraction of bytes for each server that loads every host's link equally.

    Among n worker hosts, one whose server has share x moves 1 + (n - 2)x models each way,
    and a spare host with share y moves ny.
    """
    workers, servers_on = set(machine_addresses), Counter(server_addresses)
    n = len(workers)
    colocated = len(workers & set(servers_on))
    spare = len(servers_on) - colocated
    if not spare or (n == 1 and colocated):
        colocated_share, spare_share = 1 / colocated, 0.0
    elif not colocated or spare >= n:
        colocated_share, spare_share = 0.0, 1 / spare
    else:
        scale = colocated * n + spare * (n - 2)
        colocated_share, spare_share = (n - spare) / scale, (colocated + n - 2) / scale
    return [
        (colocated_share if address in workers else spare_share) / servers_on[address] for address in server_addresses
    ]


@functools.lru_cache(maxsize=4096)
def name_point(name: str) -> float:
    """A point in [0, 1) that is the same in every process."""
    digest = hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=6).digest()
    return int.from_bytes(digest, "little") / 2**48


class Placement:
    def __init__(self, shares: Sequence[float]) -> None:
        self.shares = list(shares)
        self._servers = [server for server, share in enumerate(shares) if share]
        self._bounds = [0.0, *itertools.accumulate(shares[server] for server in self._servers)]
        self._bounds[-1] = 1.0
        self.stripes = functools.lru_cache(maxsize=4096)(self._stripes)

    def _stripes(self, name: str, chunks: int, chunk_bytes: int) -> list[Stripe]:
        """One run of chunks for each server, in proportion to its share.

        The shares divide a circle, and evenly spaced points from the name's point count out the chunks.
        So chunk 0's owner depends on the name alone, and rounding favours no server.
        """
        unit = -(-MIN_STRIPE_BYTES // chunk_bytes)
        units = -(-chunks // unit)
        point = name_point(name)
        below = [math.ceil((bound - point) * units) for bound in self._bounds[:-1]]
        below.append(below[0] + units)
        start = bisect.bisect(self._bounds, point) - 1
        stripes, first = [], 0
        for index in itertools.chain(range(start, len(self._servers)), range(start)):
            end = min(chunks, first + (below[index + 1] - below[index]) * unit)
            if end > first:
                stripes.append(Stripe(self._servers[index], first, end))
            first = end
        return stripes


def local_elements(name: str, length: int, member: int, members: int) -> slice:
    """The elements that one of a machine's ranks pushes and keeps state for. The name spreads small tensors."""
    turn, units = (member + int(name_point(name) * 2**32)) % members, -(-length // _SHARE_ELEMENTS)
    return slice(*(min(length, units * edge // members * _SHARE_ELEMENTS) for edge in (turn, turn + 1)))


def local_share(name: str, layout: Layout, member: int, members: int) -> tuple[int, int]:
    """The same, as chunks. Even an empty tensor has one."""
    elements = local_elements(name, max(1, layout.length), member, members)
    return -(-elements.start // layout.chunk_length), -(-elements.stop // layout.chunk_length)


def placement_for(roster: Roster) -> Placement:
    return Placement(server_shares(roster.machine_addresses, [server.address for server in roster.servers]))
