import functools

import numpy as np
import pytest
import reference

from psrt.compression.layout import Contribution, Layout, Run

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
OPS = {
    "sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum,
    "band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor,
}  # fmt: skip


def fold(dtype, op, arrays, weights=None):
    layout, weights = Layout(dtype, arrays[0].shape, op, "none"), weights or [1] * len(arrays)
    # One byte off, as frames from the network may be.
    parts = [Contribution(memoryview(b"x" + x.tobytes())[1:], w, 0) for x, w in zip(arrays, weights, strict=True)]
    out = np.empty_like(arrays[0])
    layout.fold(Run("x", 0, 0, layout.chunks), parts, sum(weights), out.view(np.uint8).data)
    return out


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_as_numpy_does(dtype, simd_level):
    limits = np.iinfo(dtype)
    arrays = list(np.random.default_rng(0).integers(limits.min, limits.max, (3, 5003), dtype))
    for op, function in OPS.items():
        np.testing.assert_array_equal(fold(dtype, op, arrays), functools.reduce(function, arrays))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
def test_floats_fold_in_order_and_keep_nan(dtype, op, simd_level):
    arrays = np.random.default_rng(0).standard_normal((4, 5003)).astype(dtype)
    arrays[0, 5] = arrays[2, 9] = np.nan
    np.testing.assert_array_equal(fold(dtype, op, list(arrays)), functools.reduce(OPS[op], arrays))


def test_halves_are_averaged_before_the_cast(simd_level):
    arrays = np.random.default_rng(0).uniform(3e4, 6e4, (3, 5003)).astype(np.float16)
    np.testing.assert_array_equal(
        fold("float16", "mean", list(arrays)), (arrays.astype(np.float32).sum(0) / 3).astype(np.float16)
    )


def test_bfloats_accumulate_in_fp32(simd_level):
    values = reference.bf16(np.random.default_rng(0).standard_normal((9, 5003)), 0).astype(np.float32)
    result = fold("bfloat16", "sum", list((values.view(np.uint32) >> 16).astype(np.uint16)))
    expected = reference.bf16(functools.reduce(np.add, values), 0)
    np.testing.assert_array_equal((result.astype(np.uint32) << 16).view(np.float32), expected)


def test_machines_count_by_their_ranks():
    assert (fold("float32", "mean", [np.full(9, 1, np.float32), np.full(9, 5, np.float32)], [3, 1]) == 2).all()


def test_complex_and_bool():
    numbers = [np.array([1 + 2j, 3j], np.complex64), np.array([3 - 4j, 1], np.complex64)]
    np.testing.assert_array_equal(fold("complex64", "mean", numbers), np.mean(numbers, 0))
    truths = [np.array([True, True, False]), np.array([True, False, False])]
    assert fold("bool", "sum", truths).view(np.uint8).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    "dtype, op, codec", [("float32", "bor", "none"), ("float8_e5m2", "sum", "none"), ("int32", "sum", "fp16")]
)
def test_impossible_requests_are_refused(dtype, op, codec):
    with pytest.raises(ValueError, match=r"cannot take|can be compressed"):
        Layout(dtype, (4,), op, codec)
