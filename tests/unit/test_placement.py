import pytest
from hypothesis import given
from hypothesis import strategies as st

from psrt import _native
from psrt.protocol.placement import server_shares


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
    stripes = _native.stripes(shares, name.encode(), chunks, chunk_bytes)
    assert [0] + [end for _, _, end in stripes] == [first for _, first, _ in stripes] + [chunks]
    assert stripes[0][0] == _native.stripes(shares, name.encode(), 1, 4)[0][0]
    for server, first, end in stripes:
        assert abs(end - first - shares[server] * chunks) * chunk_bytes <= 2 * (4096 + chunk_bytes)


def test_a_model_of_uneven_tensors_loads_servers_within_one_percent():
    loads = [0] * 4
    for index, chunks in enumerate([1, 1, 3, 9, 36, 144, 576] * 40):
        for server, first, end in _native.stripes([0.25] * 4, b"layer%d" % index, chunks, 16384):
            loads[server] += end - first
    assert max(loads) <= 1.01 * sum(loads) / 4


@given(st.text(), st.integers(1, 100), st.integers(1, 9))
def test_local_ranks_share_every_chunk_once(name, chunks, members):
    length = 4096 * chunks - 7
    shares = [_native.local_elements(name.encode(), length, member, members) for member in range(members)]
    assert all(edge % 4096 == 0 or edge == length for share in shares for edge in share)
    owned = [chunk for first, end in shares for chunk in range(-(-first // 4096), -(-end // 4096))]
    assert sorted(owned) == list(range(chunks))


def settled(window, bytes_per_second, round_trip=0.0):
    window.share_among(4)
    window.measured_round_trip(round_trip, 0.0)
    for tick in range(300):
        window.delivered(bytes_per_second // 100, True, tick / 100)
    return window.partition_bytes(1 / 4), window.bytes


def test_partitions_and_window_follow_the_link_unless_the_user_set_them():
    slow, fast = settled(_native.Window(), 12_500_000), settled(_native.Window(), 1_250_000_000)
    assert 10 * slow[0] < fast[0] and 10 * slow[1] < fast[1]
    assert settled(_native.Window(), 12_500_000, round_trip=0.1)[1] > 0.1 * 12_500_000
    assert settled(_native.Window(partition_bytes=5000, credit=3), 1_250_000_000) == (5000, 15000)
