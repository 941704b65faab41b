import hashlib
import re

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from psrt import _native
from psrt.compression.codec import RESIDUAL
from psrt.compression.layout import Contribution, Layout, Run
from psrt.compression.state import UNKNOWN_SCALE, Snapshot, StateStore
from psrt.compression.streams import SERVER

SPECS = [
    "fp16", "bf16", "rotate:bits=1", "rotate", "rotate:bits=3", "rotate:bits=4", "rotate:passes=1,seed=7",
    "rotate:block=32", "rotate:block=512", "rotate:block=1024", "onebit", "onebit:block=8", "topk",
    "topk:ratio=0.3", "topk:k=3,block=64", "topk:block=65536",
    "topk:values=16", "topk:ratio=0.2,values=4", "threshold", "threshold:threshold=2.0,values=8", "randomk",
    "randomk:ratio=0.3,values=5,block=64", "sparse", "sparse:block=8", "efsignsgd", "efsignsgd:block=8", "signsgd",
    *(f"quant:bits={bits}" for bits in range(2, 9)), "quant:feedback=1,block=8", "qsgd", "qsgd:levels=3,block=4096",
    "qsgd:levels=1000", "qsgd:levels=32767", "dithering", "dithering:levels=4,partition=natural", "terngrad", "natural",
    "u8bit", "sketch", "sketch:quantiles=5", "inceptionn", "inceptionn:error_bound=0.01", "adaq",
]  # fmt: skip
LENGTHS = [0, 1, 7, 31, 32, 33, 255, 256, 257, 480, 4096, 4097, 10_001]


def raw(array):
    return array.reshape(-1).view(np.uint8).data


def encode(layout, x, step=0, sender=SERVER, state=None):
    payload = np.empty(layout.up.total_bytes, np.uint8)
    return payload[: layout.encode(Run("x", step, 0, layout.chunks, state), [raw(x)], sender, payload.data)]


def fold(layout, payloads):
    result = np.empty(layout.down.total_bytes, np.uint8)
    parts = [Contribution(payload.data, 1, machine) for machine, payload in enumerate(payloads)]
    return result[: layout.fold(Run("x", 0, 0, layout.chunks), parts, len(parts), result.data)]


def mirrored(spec, shape):
    """A layout whose decoder reads what its encoder writes."""
    return Layout("float32", shape, "mean", f"{spec}{',' if ':' in spec else ':'}downlink=same")


def begin(store, step, scale=1.0):
    return store.begin("x", step, scale, {RESIDUAL: 5000})


def decode(layout, payload, step=0):
    out = np.empty(layout.length, np.float32)
    layout.decode(Run("x", step, 0, layout.chunks), payload.data, raw(out))
    return out


def round_trip(spec, x, step=0):
    layout = mirrored(spec, x.shape)
    return decode(layout, encode(layout, x, step), step).reshape(x.shape)


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("spec", SPECS)
def test_matches_the_maths(spec, simd_level):
    for length in LENGTHS:
        x = gaussian(length, seed=length)
        expected = reference.round_trip(spec, x, step=3, sender=SERVER)
        # In fp32, a value that lies on the edge between two levels may fall either way.
        edges = 0.003 if spec.startswith(("quant", "qsgd", "dith", "u8", "incep", "tern")) else 0
        assert reference.agrees(round_trip(spec, x, step=3), expected, outliers=edges), length


@pytest.mark.parametrize("spec", SPECS)
def test_every_instruction_set_gives_the_same_bits(spec, simd_level):
    x = gaussian(77, 131) * np.logspace(-42, 30, 77, dtype=np.float32)[:, None]
    layout = mirrored(spec, x.shape)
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


@pytest.mark.parametrize("spec", SPECS)
def test_awkward_values_stay_finite_and_in_proportion(spec, simd_level):
    assert not round_trip(spec, np.zeros(1000, np.float32)).any()
    huge = 1e4 if spec == "fp16" else 1e37
    for x in (np.full(1000, 3.0), -np.abs(gaussian(1000)), gaussian(1000) * huge, gaussian(1000) * 1e-42):
        decoded = round_trip(spec, x.astype(np.float32)).astype(float)
        assert np.isfinite(decoded).all()
        if not Layout("float32", (1,), "mean", spec).codec.objection_to_feedback():
            decoded = round_trip(
                f"{spec}{',' if ':' in spec else ':'}feedback=1".replace("feedback=1,", ""), x.astype(np.float32)
            )
            assert np.linalg.norm(decoded.astype(float) - x) <= 1.001 * np.linalg.norm(x.astype(float))


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_no_codec_hides_an_overflow(spec, poison, simd_level):
    for place in (0, 4100, 4999):
        x = gaussian(5000)
        x[place] = poison
        layout = Layout("float32", x.shape, "mean", spec)
        result = fold(layout, [encode(layout, v, sender=i) for i, v in enumerate([gaussian(5000), x])])
        assert not _native.all_finite(_native.Format(_native.Kind.float32), raw(decode(layout, result)))


@pytest.mark.parametrize("spec", ["rotate:bits=1", "rotate", "onebit", "topk", "efsignsgd", "signsgd", "quant"])
@pytest.mark.parametrize("width", [1, 3, 100, 256, 300, 768])
def test_zero_rows_come_back_zero(spec, width, simd_level):
    x = gaussian(301, width)
    unused = np.random.default_rng(1).random(301) < 0.5
    x[unused] = 0
    decoded = round_trip(spec, x)
    assert not decoded[unused].any()
    assert reference.agrees(decoded[~unused], round_trip(spec, x.ravel()).reshape(x.shape)[~unused], outliers=0)


@pytest.mark.parametrize("spec, x", [("rotate:bits=1", gaussian(300)), ("rotate:bits=1", np.r_[1, 0.5, np.zeros(254)])])
def test_rotate_is_unbiased(spec, x):
    x = x.astype(np.float32)
    mean = np.mean([round_trip(spec, x, step) for step in range(2000)], 0)
    assert np.linalg.norm(mean - x) < 0.03 * np.linalg.norm(x)


@pytest.mark.parametrize("spec", ["rotate:bits=1", "rotate"])
@pytest.mark.parametrize(("outliers", "size"), [(1, 30), (1, 100), (1, 1000), (2, 100)])
def test_rotate_is_unbiased_beside_outlying_columns(spec, outliers, size):
    x = np.sign(gaussian(4096, 256))
    x[:, 7 : 7 + outliers] *= size
    trials = max(1, size**2 // 5000)
    gain = np.mean([(round_trip(spec, x, step) * x)[:, 9:].mean() for step in range(trials)])
    assert gain == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("spec", ["onebit", "topk", "adaq"])
def test_a_residual_is_owed_at_the_old_loss_scale(spec, simd_level):
    layout, store = Layout("float32", (5000,), "mean", spec), StateStore()
    applied = wanted = 0
    for step, scale in enumerate([1, 1, 1024, 512, 4]):
        x, state = gaussian(5000, seed=step), begin(store, step, scale)
        applied += decode(layout, encode(layout, x * scale, step, state=state), step) / scale
        wanted += x
    np.testing.assert_allclose(applied + Snapshot(state.candidate).arrays[RESIDUAL] / scale, wanted, atol=1e-5)


def residual_factor(state):
    """What a residual of one adds to the step's values."""
    Snapshot(state.kept).put(RESIDUAL, np.ones(5000, np.float32))
    (factor,) = set(Layout("float32", (5000,), "mean", "topk").widened(state, raw(np.zeros(5000, np.float32))))
    return factor


def test_a_loss_scale_that_was_unknown_is_taken_not_to_have_changed():
    store = StateStore()
    history = [UNKNOWN_SCALE, UNKNOWN_SCALE, 65536, 32768, UNKNOWN_SCALE]
    assert [residual_factor(begin(store, step, scale)) for step, scale in enumerate(history)][1:] == [1, 1, 0.5, 1]


def test_a_step_count_that_starts_again_does_not_keep_a_skipped_step():
    store = StateStore()
    Snapshot(begin(store, 5).candidate).arrays[RESIDUAL][:] = np.nan
    assert not Snapshot(begin(store, 0).kept).arrays


@pytest.mark.parametrize("spec", ["topk", "topk:values=8,feedback=0", "threshold:threshold=2.0", "randomk:values=16"])
@pytest.mark.parametrize("downlink", ["same", "union"])
def test_a_sparse_merge_gives_what_a_dense_sum_would(spec, downlink, simd_level):
    layout = Layout("float32", (9001,), "mean", f"{spec}{',' if ':' in spec else ':'}downlink={downlink}")
    common = gaussian(9001, seed=9) * 3  # so that senders choose many of the same places
    payloads = [encode(layout, common + gaussian(9001, seed=machine), sender=machine) for machine in range(3)]
    mean = sum(decode(mirrored(spec, (9001,)), payload) for payload in payloads) / 3
    expected = mean if downlink == "union" else round_trip(spec, mean)
    assert reference.agrees(decode(layout, fold(layout, payloads)), expected, outliers=0)


def test_a_tied_vote_drifts_neither_way():
    layout, x = Layout("float32", (40_000,), "mean", "signsgd"), gaussian(40_000)
    opposite = -x
    opposite[::4096] *= -1  # a block that is tied throughout comes back as zeros
    result = decode(layout, fold(layout, [encode(layout, x, sender=0), encode(layout, opposite, sender=1)]))
    assert set(result) == {-1, 1} and abs(result.mean()) < 0.02 and abs(result @ x) < 0.02 * len(x)


@pytest.mark.parametrize("letters", ["w", "é", "层a", "🙂", "a/b", "\udc80", "\0x"])
def test_stream_keys_are_blake2b_on_either_side_of_every_block_border(letters):
    for seed, step, sender in [(0, 0, SERVER), (7, 123_456, 1023), (2**64 - 1, 2**63 - 1, -2)]:
        for length in [*range(400), 5000]:
            name = (letters * length)[:length]
            text = f"{seed}/{step}/{sender}/{name.split('/', 1)[-1]}".encode(errors="backslashreplace")
            expected = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
            assert _native.stream_key(seed, name.encode(errors="backslashreplace"), step, sender) == expected, length


def test_topk_breaks_ties_by_index(simd_level):
    x = np.random.default_rng(0).integers(-3, 4, 9000).astype(np.float32)
    np.testing.assert_array_equal(round_trip("topk", x), reference.round_trip("topk", x))


@settings(max_examples=15)
@pytest.mark.parametrize("spec", [*SPECS, "thc"])
@given(
    st.integers(1, 9000), st.integers(0, 2**32), st.sampled_from([0, 0, -1, -5, 3]), st.sampled_from([0.001, 0.1, 1])
)
def test_corrupt_payloads_are_refused_or_decoded_within_bounds(spec, length, seed, extra, damage):
    layout, chance = mirrored(spec, (length,)), np.random.default_rng(seed)
    run = Run("x", 0, 0, layout.chunks, ranges=np.ones(5, np.float32))
    payload = np.zeros(layout.up.total_bytes + 3, np.uint8)
    sound = layout.encode(run, [raw(gaussian(length))], 0, payload[:-3].data)
    payload = np.where(chance.random(len(payload)) < damage, chance.integers(0, 256, len(payload), np.uint8), payload)
    payload = payload[: max(0, sound + extra)].copy()
    fenced = np.full(length + 64, 7, np.float32)
    for read in (lambda: layout.decode(run, payload.data, raw(fenced[32:-32])), lambda: fold(layout, [payload] * 2)):
        try:
            read()
        except ValueError as error:
            assert re.search("bytes but got|payload", str(error))
        else:
            assert not extra or layout.up.framed
    assert (fenced[:32] == 7).all() and (fenced[-32:] == 7).all()
