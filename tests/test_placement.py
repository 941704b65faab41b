import pytest
from hypothesis import given
from hypothesis import strategies as st

from psrt.compression.layout import Layout
from psrt.transport.shared_memory import Allocator
from psrt.worker.placement import Placement, local_share, server_shares
from psrt.worker.tuning import Tuner


def hosts(prefix, count):
    return [f"{prefix}{index}" for index in range(count)]


@pytest.mark.parametrize("n, k", [(4, 0), (4, 1), (4, 2), (8, 3), (2, 1)])
def test_mixed_servers_get_the_optimal_split(n, k):
    scale = n * n + k * n - 2 * k
    expected = [(n - k) / scale] * n + [2 * (n - 1) / scale] * k
    assert server_shares(hosts("w", n), hosts("w", n) + hosts("s", k)) == pytest.approx(expected)


def test_enough_spare_servers_take_everything_and_servers_of_one_host_share_its_link():
    assert server_shares(hosts("w", 2), ["w0", "w1", "s0", "s1", "s1"]) == [0, 0, 0.5, 0.25, 0.25]


@given(st.integers(1, 6), st.integers(0, 6), st.integers(0, 7), st.text(), st.integers(1, 10**5), st.integers(1, 40000))
def test_stripes_cover_a_tensor_and_chunk_0_depends_on_the_name_alone(n, colocated, spare, name, chunks, chunk_bytes):
    shares = server_shares(hosts("w", n), (hosts("w", min(n, colocated)) + hosts("s", spare)) or ["w0"])
    assert sum(shares) == pytest.approx(1)
    placement = Placement(shares)
    stripes = placement.stripes(name, chunks, chunk_bytes)
    assert [0] + [stripe.end for stripe in stripes] == [stripe.first for stripe in stripes] + [chunks]
    assert stripes[0].server == placement.stripes(name, 1, 4)[0].server
    for server, first, end in stripes:
        assert abs(end - first - shares[server] * chunks) * chunk_bytes <= 2 * (4096 + chunk_bytes)


def test_a_model_of_uneven_tensors_loads_servers_within_one_percent():
    placement, loads = Placement([0.25] * 4), [0] * 4
    for index, chunks in enumerate([1, 1, 3, 9, 36, 144, 576] * 40):
        for server, first, end in placement.stripes(f"layer{index}", chunks, 16384):
            loads[server] += end - first
    assert max(loads) <= 1.01 * sum(loads) / 4


@given(st.text(), st.integers(1, 100), st.integers(1, 9))
def test_local_ranks_share_every_chunk_once(name, chunks, members):
    layout = Layout("float32", (4096 * chunks - 7,), "mean", "none")
    shares = [local_share(name, layout, member, members) for member in range(members)]
    assert sorted(chunk for share in shares for chunk in range(*share)) == list(range(chunks))


def settled(tuner, bytes_per_second):
    for tick in range(300):
        tuner.delivered(bytes_per_second // 100, True, tick / 100)
    return tuner.partition_bytes, tuner.window_bytes


def test_partitions_and_window_follow_the_link_unless_the_user_set_them():
    slow, fast = settled(Tuner(4), 12_500_000), settled(Tuner(4), 1_250_000_000)
    assert 10 * slow[0] < fast[0] and 10 * slow[1] < fast[1]
    assert settled(Tuner(4, round_trip=0.1), 12_500_000)[1] > 0.1 * 12_500_000
    assert settled(Tuner(4, partition_bytes=5000, credit=3), 1_250_000_000) == (5000, 15000)


@given(st.lists(st.tuples(st.integers(0, 900), st.booleans()), max_size=60))
def test_the_allocator_never_overlaps_and_takes_everything_back(requests):
    allocator, live = Allocator(4096), {}
    for length, frees in requests:
        if frees and live:
            allocator.free(start := sorted(live)[length % len(live)])
            del live[start]
        elif (start := allocator.allocate(length)) is not None:
            assert start + length <= 4096 and all(start >= s + n or s >= start + length for s, n in live.items())
            live[start] = max(length, 1)
    for start in live:
        allocator.free(start)
    assert allocator.allocate(4096) == 0
