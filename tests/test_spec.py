import pytest

from psrt import SetupError
from psrt.compression.spec import parse_spec


@pytest.mark.parametrize(
    "typed, canonical",
    [
        (" ROTATE : Bits = 1 , ", "rotate:bits=1"),
        ("rotate:bits=2", "rotate"),
        ("rotate:seed=3,bits=4", "rotate:bits=4,seed=3"),
        ("topk:ratio=5%", "topk:ratio=0.05"),
        ("topk:ratio=1e-3", "topk:ratio=0.001"),
        ("onebit:feedback=False", "onebit:feedback=0"),
        ("", "none"),
    ],
)
def test_spellings_of_one_codec_agree(typed, canonical):
    assert parse_spec(typed).spec == parse_spec(canonical).spec == canonical


@pytest.mark.parametrize(
    "typed, cause",
    [
        ("rotat", "unknown codec 'rotat'; the codecs are none, fp16, bf16, sparse, rotate"),
        ("rotate,bits=2", "settings follow a colon"),
        ("rotate:bit=2", "no setting 'bit'; its settings are bits, block"),
        ("rotate:bits=5", "bits is '5', but must be a whole number from 1 to 4"),
        ("rotate:bits", "bits needs a value"),
        ("rotate:bits=1,bits=2", "given twice"),
        ("rotate:block=100", "a power of two"),
        ("topk:ratio=nan", "a fraction"),
        ("topk:ratio=0.1,k=3", "not both"),
        ("topk:k=5000", "cannot exceed block=4096"),
    ],
)
def test_mistakes_are_named(typed, cause):
    with pytest.raises(SetupError, match=f"PSRT_COMPRESSION=.*{cause}"):
        parse_spec(typed, "PSRT_COMPRESSION")
