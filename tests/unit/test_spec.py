import pytest

from psrt import SetupError
from psrt.compression.foreign import translate
from psrt.compression.rules import parse_rules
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


@pytest.mark.parametrize(
    "typed, cause",
    [
        ("qsgd:levels=7,block=4096,feedback=1", "error can be 3 times the input"),
        ("randomk:rescale=1,feedback=1", "rescaling makes its error larger"),
        ("signsgd:feedback=worker", "efsignsgd scales it"),
        ("topk:feedback=1,downlink=terngrad", "on the servers is unsound with terngrad"),
        ("thc:feedback=1", "leave the range"),
        ("powersgd:downlink=fp16", "without decoding them"),
        ("rotate:downlink=randomk", "cannot be a downlink"),
        ("rotate:downlink.bits=4", "name the downlink"),
        ("rotate:downlink=quant,downlink.momentum=0.5", "the downlink quant has no setting 'momentum'"),
        ("rotate:beta=0.5", "needs feedback"),
    ],
)
def test_unsound_combinations_are_refused_with_the_reason(typed, cause):
    with pytest.raises(SetupError, match=cause):
        parse_spec(typed)


@pytest.mark.parametrize(
    "params, spec",
    [
        ({"compressor": "onebit"}, "signsgd"),
        ({"compressor": "onebit", "scaling": True, "ef": "vanilla"}, "efsignsgd"),
        ({"compressor": "OneBit", "scaling": "true", "momentum": "nesterov"}, "efsignsgd:feedback=0,momentum=0.9"),
        ({"compressor": "topk", "k": 0.05, "ef": "vanilla"}, "topk:ratio=0.05,block=65536"),
        (
            {"compressor": "randomk", "k": 300, "seed": 7, "fp16": True},
            "randomk:total=300,block=65536,values=16,feedback=0,seed=7",
        ),
        (
            {"compressor": "dithering", "k": "4", "partition": "natural", "normalize": "l2"},
            "dithering:levels=4,norm=l2,partition=natural",
        ),
        ({"fp16": True, "compressor": None}, "fp16"),
        ({"compressor": "onebit", "memory": "none"}, "onebit:feedback=0"),
        ({"compressor": "topk", "memory": "residual", "communicator": "allgather"}, "topk:ratio=0.3,downlink=union"),
        (
            {"compressor": "dgc", "memory": "dgc", "gradient_clipping": True, "world_size": 2},
            "dgc:ratio=0.3,warmup=0,momentum=0.9,clip=rms,downlink=union",
        ),
        ({"compressor": "qsgd", "quantum_num": 64, "bucket_size": 512}, "qsgd:levels=64,block=512"),
        ({"compressor": "efsignsgd", "memory": "efsignsgd", "lr": 0.1}, "efsignsgd"),
        ({"compressor": "powersgd", "memory": "powersgd", "compress_rank": 2}, "powersgd:rank=2"),
        ({"compressor": "signum", "momentum": 0.5}, "signum:momentum=0.5"),
    ],
)
def test_other_systems_parameters_mean_what_they_mean_there(params, spec):
    assert parse_spec(translate(params).spec).spec == spec


@pytest.mark.parametrize(
    "params, cause",
    [
        ({"compressor": "topk", "compress_ration": 0.1, "memory": "none"}, "GRACE has no parameter 'compress_ration'"),
        ({"compressor": "topk", "ef": "vanilla"}, "needs a number k"),
        ({"compressor": "qsgd", "memory": "dgc"}, "cannot serve qsgd"),
        ({"compressor": "topk", "communicator": "ring"}, "must be one of allreduce"),
    ],
)
def test_mistakes_in_them_are_named(params, cause):
    with pytest.raises(SetupError, match=cause):
        translate(params)


@pytest.mark.parametrize(
    "typed, cause",
    [
        ("rotate; *.bias -> none", "can never apply"),
        ("size>big -> topk", "a number of elements"),
        ("dim=2 -> topk", "neither a name"),
    ],
)
def test_mistakes_in_rules_are_named(typed, cause):
    with pytest.raises(SetupError, match=cause):
        parse_rules(typed)


def test_a_state_fits_its_codec_with_any_number_of_passes():
    others = "rotate:feedback=1", "rotate:feedback=1,passes=2", "rotate:feedback=1,bits=3", "quant:feedback=1"
    fits = [parse_spec("rotate:feedback=1,passes=1").takes_state_of(parse_spec(spec)) for spec in others]
    assert fits == [True, True, False, False]
