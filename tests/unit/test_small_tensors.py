from psrt import config
from psrt.compression.small_tensors import min_bytes_by_cost
from psrt.compression.spec import parse_spec

ADAPTERS = [("float32", (8, 1024), parse_spec("rotate"))] * 256
TINY, LARGE = ("float32", (2, 512), parse_spec("rotate")), ("float32", (8192, 8192), parse_spec("rotate"))


def test_the_threshold_falls_only_as_far_as_small_tensors_cost():
    assert min_bytes_by_cost([*ADAPTERS, TINY], config.parse({})) == 4 * 8 * 1024
    assert min_bytes_by_cost([LARGE, *ADAPTERS[:4], TINY], config.parse({})) == 65536


def test_the_users_threshold_wins():
    assert min_bytes_by_cost(ADAPTERS, config.parse({"BYTEPS_MIN_COMPRESS_BYTES": "65536"})) == 65536
