import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st

from psrt import _native
from psrt.compression.feedback import ResidualStore
from psrt.compression.layout import Contribution, Layout, Run
from psrt.compression.streams import SERVER

SPECS = [
    "fp16", "bf16", "rotate:bits=1", "rotate", "rotate:bits=3", "rotate:bits=4", "rotate:passes=2,seed=7",
    "rotate:block=32", "rotate:block=512", "rotate:block=1024", "onebit", "onebit:block=8", "topk",
    "topk:ratio=0.3", "topk:k=3,block=64", "topk:block=65536",
]  # fmt: skip
LENGTHS = [0, 1, 7, 31, 32, 33, 255, 256, 257, 480, 4096, 4097, 10_001]


def raw(array):
    return array.reshape(-1).view(np.uint8).data


def encode(layout, x, step=0, sender=SERVER, residual=None):
    payload = np.empty(layout.total_bytes, np.uint8)
    layout.encode(Run("x", step, 0, layout.chunks), [raw(x)], sender, residual, payload.data)
    return payload


def decode(layout, payload, step=0):
    out = np.empty(layout.length, np.float32)
    layout.decode(Run("x", step, 0, layout.chunks), payload.data, raw(out))
    return out


def round_trip(spec, x, step=0):
    layout = Layout("float32", x.shape, "mean", spec)
    return decode(layout, encode(layout, x, step), step).reshape(x.shape)


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("spec", SPECS)
def test_matches_the_maths(spec, simd_level):
    for length in LENGTHS:
        x = gaussian(length, seed=length)
        expected = reference.round_trip(spec, x, step=3, sender=SERVER)
        assert reference.agrees(round_trip(spec, x, step=3), expected, outliers=0), length


@pytest.mark.parametrize("spec", SPECS)
def test_every_instruction_set_gives_the_same_bits(spec, simd_level):
    x = gaussian(77, 131) * np.logspace(-42, 30, 77, dtype=np.float32)[:, None]
    layout = Layout("float32", x.shape, "mean", spec)
    payload = encode(layout, x)
    decoded = decode(layout, payload)
    _native.use_simd_level("portable")
    assert encode(layout, x).tobytes() == payload.tobytes()
    assert decode(layout, payload).tobytes() == decoded.tobytes()


def test_fp16_rounds_as_numpy_does_at_every_boundary(simd_level):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = np.append((halves[:-1] + halves[1:]) / 2, np.float32(65520))
    x = np.concatenate([halves, middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)])
    x = np.concatenate([x, -x])
    assert round_trip("fp16", x).tobytes() == reference.fp16(x, 0).astype(np.float32).tobytes()


@pytest.mark.parametrize(
    "spec, bits",
    [("fp16", 16), ("bf16", 16), ("onebit", 1.25), ("topk", 0.48)]
    + [(f"rotate:bits={bits}", bits + 0.125) for bits in (1, 2, 3, 4)],
)
def test_payloads_are_packed(spec, bits):
    assert Layout("float32", (1024, 1024), "mean", spec).total_bytes * 8 / 2**20 == pytest.approx(bits, rel=0.01)


@pytest.mark.parametrize("spec", SPECS)
def test_awkward_values_stay_finite_and_in_proportion(spec, simd_level):
    assert not round_trip(spec, np.zeros(1000, np.float32)).any()
    huge = 1e4 if spec == "fp16" else 1e37
    for x in (np.full(1000, 3.0), -np.abs(gaussian(1000)), gaussian(1000) * huge, gaussian(1000) * 1e-42):
        decoded = round_trip(spec, x.astype(np.float32)).astype(float)
        assert np.linalg.norm(decoded - x) <= 1.001 * np.linalg.norm(x.astype(float))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_no_codec_hides_an_overflow(spec, poison, simd_level):
    for place in (0, 4100, 4999):
        x = gaussian(5000)
        x[place] = poison
        layout = Layout("float32", x.shape, "mean", spec)
        parts = [Contribution(encode(layout, v, sender=i).data, 1, i) for i, v in enumerate([gaussian(5000), x])]
        result = np.empty(layout.total_bytes, np.uint8)
        layout.fold(Run("x", 0, 0, layout.chunks), parts, 2, None, result.data)
        assert not layout.is_finite(raw(decode(layout, result)))


@pytest.mark.parametrize("spec", ["rotate:bits=1", "rotate", "onebit", "topk"])
@pytest.mark.parametrize("width", [1, 3, 100, 256, 300, 768])
def test_zero_rows_come_back_zero(spec, width, simd_level):
    x = gaussian(301, width)
    unused = np.random.default_rng(1).random(301) < 0.5
    x[unused] = 0
    decoded = round_trip(spec, x)
    assert not decoded[unused].any()
    assert reference.agrees(decoded[~unused], round_trip(spec, x.ravel()).reshape(x.shape)[~unused], outliers=0)


@pytest.mark.parametrize(
    "spec, x", [("rotate:bits=1", gaussian(300)), ("rotate:bits=1,passes=2", np.r_[1, 0.5, np.zeros(254)])]
)
def test_rotate_is_unbiased(spec, x):
    x = x.astype(np.float32)
    mean = np.mean([round_trip(spec, x, step) for step in range(2000)], 0)
    assert np.linalg.norm(mean - x) < 0.03 * np.linalg.norm(x)


@pytest.mark.parametrize("spec", ["onebit", "topk"])
def test_what_is_sent_and_what_is_owed_add_up_to_the_input(spec, simd_level):
    layout, store = Layout("float32", (5000,), "mean", spec), ResidualStore()
    inputs = gaussian(10, 5000)
    sent = np.zeros(5000)
    for step, x in enumerate(inputs):
        residual = store.begin("x", 5000, step)
        sent += decode(layout, encode(layout, x, step, residual=residual), step)
    np.testing.assert_allclose(sent + np.frombuffer(residual.candidate, np.float32), inputs.sum(0), atol=1e-4)


@pytest.mark.parametrize("spec", ["onebit", "topk"])
def test_a_skipped_step_leaves_no_trace(spec):
    layout = Layout("float32", (5000,), "mean", spec)

    def last_payload(history):
        store = ResidualStore()
        return [encode(layout, x, step, residual=store.begin("x", 5000, step)) for step, x in history][-1].tobytes()

    first, second, overflow = gaussian(5000), gaussian(5000, seed=1), np.full(5000, np.inf, np.float32)
    assert last_payload([(0, first), (1, overflow), (1, second)]) == last_payload([(0, first), (1, second)])
    assert last_payload([(0, first), (1, second)]) != last_payload([(1, second)])


def test_topk_breaks_ties_by_index(simd_level):
    x = np.random.default_rng(0).integers(-3, 4, 9000).astype(np.float32)
    np.testing.assert_array_equal(round_trip("topk", x), reference.round_trip("topk", x))


@given(st.sampled_from(SPECS), st.integers(1, 9000), st.integers(0, 2**32), st.integers(-9, 9))
def test_corrupt_payloads_are_refused_or_decoded_within_bounds(spec, length, seed, extra):
    layout = Layout("float32", (length,), "mean", spec)
    payload = np.random.default_rng(seed).integers(0, 256, max(0, layout.total_bytes + extra), np.uint8)
    fenced = np.full(length + 64, 7, np.float32)
    try:
        layout.decode(Run("x", 0, 0, layout.chunks), payload.data, raw(fenced[32:-32]))
    except ValueError as error:
        assert "bytes but got" in str(error) if extra else "outside its block" in str(error)
    else:
        assert not extra
    assert (fenced[:32] == 7).all() and (fenced[-32:] == 7).all()
