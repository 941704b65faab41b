"""Every registered codec, and their compositions, through a real job under both wrappers."""

import math
import sys

import numpy as np
import pytest
import reference
import torch
from processes import BIN, SCRIPTS, Cluster, psrt_run, run, script
from simulation import Simulation
from verdicts import checks_in, shared_job, verdicts_at_the_end

from psrt.compression.registry import BUILT_IN
from psrt.compression.spec import parse_spec
from psrt.protocol.messages import TensorSpec
from psrt.worker.operation import Operation

sys.path.append(str(SCRIPTS))
from codec_cases import COMPOSED, SHAPES, STEPS, UNUSED_ROWS, WRAPPERS, gradient

WORKERS = 3
SPECS = [*BUILT_IN, *COMPOSED]
# Per element of the two matrices, by the formulas in docs/compression.md.
BITS = {
    "none": 32, "fp16": 16, "bf16": 16, "rotate": 2 + 32 / 256, "quant": 4 + 32 / 256, "thc": 4, "qsgd": 8 + 32 / 128,
    "dithering": 8 + 32 / 128, "terngrad": 2, "natural": 8, "u8bit": 8, "sketch": 6 + 64 * 32 / 16384,
    "onebit": 1 + 64 / 256, "efsignsgd": 1 + 32 / 256, "signsgd": 1, "signum": 1, "topk": 0.01 * 48,
    "dgc": 0.25 * 48, "adaq": 0.03 * 16, "randomk": 0.1 * 32, "topk:values=8": 0.01 * 24 + 32 / 4096,
    "sparseloco": 18 / 64 + 32 / 4096, "powersgd": 32 * 4 * (400 + 384 + 210 + 100) / (400 * 384 + 210 * 100),
}  # fmt: skip


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    psrt_run(script("codec_checks.py", folder), WORKERS, servers=2)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(WORKERS)]


def inputs(name, step):
    return [gradient(name, rank, step) for rank in range(WORKERS)]


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS)
def test_the_final_gradient_is_the_reference_though_every_other_step_overflows(job, spec):
    for name in ("matrix", "bias"):
        exact = reference.Job(spec, name, exact=name == "bias")
        for step in range(STEPS):
            expected = exact.mean(inputs(name, step))
            for wrapper in WRAPPERS:
                assert reference.agrees(job[0][spec, wrapper]["steps"][step][name], expected), (name, step, wrapper)


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS)
def test_replicas_are_identical_and_all_see_an_overflow(job, spec):
    for rank in job:
        for wrapper in WRAPPERS:
            assert rank[spec, wrapper]["overflow"]
            for mine, first in zip(rank[spec, wrapper]["steps"], job[0][spec, "ddp"]["steps"], strict=True):
                assert all(torch.equal(mine[name], first[name]) for name in SHAPES)


@pytest.mark.slow
@pytest.mark.parametrize("spec", BITS)
def test_payloads_weigh_what_the_table_says(job, spec):
    elements = math.prod(SHAPES["matrix"]) + math.prod(SHAPES["table"])
    assert 8 * job[1][spec, "ddp"]["sent"] / elements == pytest.approx(BITS[spec], rel=0.05)


@pytest.mark.slow
def test_variable_payloads_weigh_what_their_content_needs(job):
    def weight(spec):
        return job[1][spec, "ddp"]["sent"]

    x = np.concatenate([gradient(name, 1, STEPS - 1).ravel() for name in ("matrix", "table")])
    steps = np.abs(np.rint(x / (2 * parse_spec("inceptionn").values["error_bound"])))
    assert weight("threshold:feedback=0") == pytest.approx(6 * (np.abs(x) > 0.01).sum(), rel=0.05)
    assert weight("threshold:threshold=1000.0") == 4 * (38 + 6) + 2 * 16  # a count for each block, and two ballots
    assert weight("inceptionn") == pytest.approx(len(x) / 4 + (steps > 0).sum() + (steps > 127).sum(), rel=0.05)
    assert weight("sparse:block=8") == pytest.approx(4 * np.count_nonzero(x), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec != "sketch"])
def test_unused_rows_come_back_zero(job, spec):
    for wrapper in WRAPPERS:
        assert not any(step["table"][UNUSED_ROWS].any() for step in job[0][spec, wrapper]["steps"])


def owes_everything(spec):
    codec = parse_spec(spec)
    loses_nothing_else = codec.server_feedback or not codec.downlink.drops_values(downlink=True)
    return codec.worker_feedback and loses_nothing_else and codec.exact_spec == "none"


@pytest.mark.slow
@pytest.mark.parametrize("spec", list(filter(owes_everything, SPECS)))
def test_what_arrived_and_what_is_owed_add_up_to_the_input(job, spec):
    outcome = job[0][spec, "ddp"]
    for name in ("matrix", "table"):
        state = outcome["state"]["tensors"][name]
        total = (
            sum(step[name] for step in outcome["steps"]).ravel()
            + state["residual"].mean(0)
            + state.get("server_residual", 0)
        )
        assert state["residual"].any() and len(state["residual"]) == WORKERS
        np.testing.assert_allclose(
            total, sum(np.mean(inputs(name, step), 0) for step in range(STEPS)).ravel(), atol=1e-7
        )


@pytest.mark.parametrize("spec", [spec for spec in SPECS if parse_spec(spec).unbiased and "downlink" not in spec])
def test_codecs_that_claim_it_are_unbiased(spec):
    x, rounds = np.random.default_rng(0).standard_normal((2, 700), np.float32), 400
    results = np.tile(x[:, None], (1, rounds, 1))

    def rank(rows):
        for memory in (row.view(np.uint8).data for row in rows):
            yield from (
                operation := Operation(TensorSpec("x", "float32", (700,), "mean", spec), memory, memory),
                [operation],
            )

    Simulation([1, 1], [1.0], lambda _: (1 << 20, 64)).run(map(rank, results))
    errors = results[0] - x.mean(0)
    assert np.mean(errors.mean(0) ** 2) < 1.3 * np.mean(errors**2) / rounds


@pytest.fixture(scope="module")
def control(request):
    def start(folder):
        with Cluster(folder, servers=2, PSRT_TIMEOUT=60) as cluster:
            command = script("compression_checks.py", folder)
            cluster.worker(0, command, BYTEPS_LOCAL_SIZE=2), cluster.worker(1, command)
            cluster.start("server"), cluster.start("server"), cluster.start("scheduler")
            return verdicts_at_the_end(cluster, 3)

    return shared_job(request, start)


@pytest.fixture
def saved(control):
    """The folder where machines of two ranks and one saved their state."""
    return control.verdicts_of("check_a_state_resumes_bit_for_bit_under_either_wrapper").folder


@pytest.mark.slow
@pytest.mark.parametrize("check", checks_in("compression_checks.py"))
def test_control(control, check):
    control.assert_passed(check)


@pytest.mark.slow
def test_a_new_job_with_other_servers_resumes_bit_for_bit(saved, tmp_path):
    with Cluster(tmp_path, servers=3, BYTEPS_PARTITION_BYTES=9000) as cluster:
        command = script("resume.py", saved, "same")
        cluster.worker(0, command, BYTEPS_LOCAL_SIZE=2), cluster.worker(1, command)
        [cluster.start(role) for role in ("server", "server", "server", "scheduler")]
        assert [role.wait() for role in cluster.roles] == [0] * 6, "".join(role.output for role in cluster.roles)


@pytest.mark.slow
def test_a_job_of_another_size_resumes_and_says_what_it_did(saved):
    done = run(script("resume.py", saved, "other"))
    assert "machines with [2, 1] ranks, and this job's have [1]; every machine starts from the mean" in done.stderr


@pytest.mark.slow
def test_a_plug_in_is_found_by_its_entry_point_on_workers_and_servers(tmp_path):
    example = SCRIPTS.parents[2] / "examples/codec_plugin"
    (tmp_path / "source").mkdir()
    for name in ("pyproject.toml", "median_codec.py"):
        (tmp_path / "source" / name).write_text((example / name).read_text())
    run(
        [
            BIN / "pip",
            "install",
            "--no-build-isolation",
            "--no-deps",
            "--target",
            tmp_path / "site",
            tmp_path / "source",
        ]
    )
    assert "median" in run([BIN / "psrt", "codecs"], PYTHONPATH=tmp_path / "site").stdout
    psrt_run(script("plug_in.py"), PYTHONPATH=tmp_path / "site")
    with Cluster(tmp_path, workers=1, BYTEPS_FORCE_DISTRIBUTED=1) as cluster:
        worker = cluster.worker(0, script("plug_in.py"), PYTHONPATH=tmp_path / "site")
        cluster.start("server"), cluster.start("scheduler")
        assert worker.wait() == 1 and "server 0 refused" in worker.output and "unknown codec 'median'" in worker.output


def test_the_listing_has_every_codec():
    lines = run([BIN / "psrt", "codecs"]).stdout.splitlines()
    assert {line.split()[0] for line in lines if line} >= set(BUILT_IN)
    assert "rotate        2.12  start here" in "\n".join(lines)
    assert "bits per element: 2.40" in run([BIN / "psrt", "codecs", "TopK: ratio=5%"]).stdout
