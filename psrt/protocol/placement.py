"""Each server's share of the bytes. csrc/core/worker/placement.h turns shares into chunks."""

from collections import Counter
from collections.abc import Sequence

from psrt.protocol.messages import Roster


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


def shares_in(roster: Roster) -> list[float]:
    servers = [server.address for server in roster.servers]
    return server_shares(roster.machine_addresses, servers) if servers else []


def server_machines(roster: Roster) -> list[int]:
    """-1 for a spare server."""
    machines = {address: machine for machine, address in enumerate(roster.machine_addresses)}
    return [machines.get(server.address, -1) for server in roster.servers]
