"""Traces, `psrt status` and the metrics, of real jobs."""

import json
import re
import shutil
import socket
import subprocess
import urllib.request
from types import SimpleNamespace

import psutil
import pytest
from processes import BIN, Cluster, environment, eventually, free_port, psrt_run, run, script
from prometheus_client.parser import text_string_to_metric_families

from psrt import SetupError, config
from psrt.launch.cli import main
from psrt.observe import status_views, traces
from psrt.observe.advice import Advice
from psrt.observe.breakdown import PARTS, Breakdown
from psrt.observe.metrics import Exporter
from psrt.observe.recorder import ANOTHER_LAUNCHER, ONE_HOST, ROLES, Recorder
from psrt.protocol.messages import Register
from psrt.protocol.progress import Progress
from psrt.scheduler.status_table import StatusTable
from psrt.transport import beacon


def status_of(port, *flags):
    return run([BIN / "psrt", "status", f"127.0.0.1:{port}", *flags]).stdout


def scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        samples = [s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples]
    return {(s.name, s.labels.get("role"), s.labels.get("rank")): s.value for s in samples}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """What could be seen of a job with a slow rank 1, while it ran and afterwards."""
    folder, port = tmp_path_factory.mktemp("job"), free_port()
    seen = SimpleNamespace(traces=folder / "trace")
    with Cluster(folder, BYTEPS_TRACE_ON=1, BYTEPS_TRACE_DIR=seen.traces, PSRT_METRICS_PORT=port) as cluster:
        scheduler, _ = cluster.start("scheduler"), cluster.start("server")
        cluster.worker(0, script("stepping.py", folder / "stop"))
        eventually(lambda: len(json.loads(status_of(cluster.port, "--json"))["members"]) == 2)
        seen.while_starting = status_of(cluster.port)
        cluster.worker(1, script("stepping.py", folder / "stop"))
        eventually(lambda: scrape(port).get(("psrt_steps_total", "worker", "1"), 0) > 25)
        seen.metrics, seen.json, seen.text = scrape(port), status_of(cluster.port, "--json"), status_of(cluster.port)
        listeners = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port == port]
        seen.metrics_addresses = [address.ip for address in listeners]
        watch = [BIN / "psrt", "status", str(cluster.port), "--watch", "--json"]
        with subprocess.Popen(watch, env=environment(), stdout=subprocess.PIPE, text=True) as watcher:
            seen.watched = [json.loads(watcher.stdout.readline())["steps"] for _ in range(2)]
            (folder / "stop").touch()
            seen.watch_code = watcher.wait(60)
        assert not any(role.wait() for role in cluster.roles), scheduler.output
    return seen


def test_status_says_who_is_missing(job):
    assert "Waiting for worker 1" in job.while_starting


def test_status_shows_the_job_and_its_straggler(job):
    status = json.loads(job.json)
    assert [(m["role"], m["rank"]) for m in status["members"]] == [("worker", 0), ("worker", 1), ("server", 0)]
    assert status["steps"] > 20 and status["step_seconds"] >= 0.08 and 12 < status["compression_ratio"] < 16
    assert status["bytes_sent_per_second"] > 0 and status["members"][2]["bytes_received"] > 40 * 2**16
    assert [straggler["rank"] for straggler in status["stragglers"]] == [1]
    assert re.search(r"^server 0 .*/s", job.text, re.MULTILINE) and "Straggler: rank 1 computes" in job.text


def test_watching_ends_with_the_job(job):
    assert job.watched[0] < job.watched[1] and job.watch_code == 0


def test_a_job_on_this_machine_needs_no_address_and_no_token(tmp_path, monkeypatch, capsys):
    command = [BIN / "psrt", "run", "--", *script("stepping.py", tmp_path / "stop")]
    with subprocess.Popen(command, env=environment()) as launcher:
        find_all = beacon.jobs

        def only_ours():
            ours = {child.pid for child in psutil.Process(launcher.pid).children(recursive=True)}
            return {endpoint: pid for endpoint, pid in find_all().items() if pid in ours}

        try:
            eventually(only_ours)
            monkeypatch.setattr(beacon, "jobs", only_ours)
            assert main(["status"]) == 0 and "rank 1" in capsys.readouterr().out
        finally:
            (tmp_path / "stop").touch()
    monkeypatch.setattr(beacon, "jobs", dict)
    assert main(["status"]) == 1 and "no running job" in capsys.readouterr().err


def test_metrics_cover_the_job_and_stay_on_loopback(job):
    metrics = job.metrics
    assert (metrics["psrt_members", "worker", None], metrics["psrt_members", "server", None]) == (2, 1)
    assert [metrics["psrt_straggler", "worker", rank] for rank in "01"] == [0, 1]
    assert (
        metrics["psrt_dense_sent_bytes_total", "worker", "0"] > 12 * metrics["psrt_sent_bytes_total", "worker", "0"] > 0
    )
    assert job.metrics_addresses == ["127.0.0.1"]


def test_a_metrics_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="PSRT_METRICS_PORT"):
        Exporter(config.parse({"PSRT_METRICS_PORT": str(taken.getsockname()[1])}))


def test_the_trace_blames_the_slow_rank_and_merges_every_stage(job, capsys):
    assert main(["trace", str(job.traces)]) == 0
    report = capsys.readouterr().out
    assert "Steps 10 to 19" in report and "The others wait for rank 1" in report
    events = json.loads((job.traces / "merged.json").read_text())["traceEvents"]
    stages = {"step", "wait", "round", "engine", "encode", "wire", "receive", "fold", "decode"}
    assert {event["cat"] for event in events if "cat" in event} == stages
    assert sum(event["name"] == "step" for event in events) == 2 * 20


def test_clocks_are_aligned_by_the_messages(job, tmp_path):
    shutil.copytree(job.traces, tmp_path / "trace")
    for index, path in enumerate(sorted(tmp_path.rglob("comm.json"))):
        trace = json.loads(path.read_text())
        trace["psrt"] |= {"clock": f"host {index}", "started_unix": trace["psrt"]["started_unix"] + 7 * index}
        trace["traceEvents"] = [{**e, "ts": e.get("ts", 0) - 1e9 * index} for e in trace["traceEvents"]]
        path.write_text(json.dumps(trace))
    (true, _), (aligned, _) = traces.load([str(job.traces)]), traces.load([str(tmp_path)])
    for one, other in zip(true, aligned, strict=True):
        assert other.spans("encode", "fold")[0] == pytest.approx(one.spans("encode", "fold")[0], abs=0.005)


def test_a_job_that_dies_early_leaves_its_trace(tmp_path, capsys):
    variables = {"BYTEPS_TRACE_ON": 1, "BYTEPS_TRACE_DIR": tmp_path, "DIE_AFTER": 4}
    assert psrt_run(script("stepping.py", tmp_path / "stop"), check=False, **variables).returncode
    assert main(["trace", str(tmp_path)]) == 0
    assert "Steps 1 to 3" in capsys.readouterr().out
    assert traces.load([str(tmp_path)])[0][-1].events["fold"]

    path = tmp_path / "0" / "comm.json"
    path.write_bytes(path.read_bytes()[:-30])  # as if it had died while writing
    shutil.rmtree(tmp_path / "server-0")
    Recorder(str(tmp_path / "old"), "another", "server", 0, started_unix=0).close()
    assert main(["trace", str(tmp_path)]) == 0
    report = capsys.readouterr().out
    assert "Steps 1 to" in report and "No trace of server 0" in report and "Left out 1 file" in report


def test_what_is_no_trace_is_named(tmp_path, capsys):
    assert main(["trace", str(tmp_path)]) == 1
    assert "BYTEPS_TRACE_ON=1" in capsys.readouterr().err
    (tmp_path / "comm.json").write_text('{"traceEvents": []}')
    assert main(["trace", str(tmp_path)]) == 1
    assert "comm.json is not a trace" in capsys.readouterr().err


def test_a_trace_that_cannot_be_written_costs_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("psrt.log.logger.propagate", True)
    (tmp_path / "file").touch()
    recorder = Recorder(str(tmp_path / "file"), "job", "worker", 0)
    recorder.record("wait", 0, 1)
    recorder.close()
    assert caplog.text.count("cannot write the trace") == 1


@pytest.mark.parametrize(
    "encode, fold, remedy",
    [
        (1, 1, 'network is the limit: set compression="rotate:bits=1"'),
        (6, 1, "Codec work"),
        (1, 6, "Servers are the limit"),
    ],
)
def test_a_step_splits_into_its_parts(tmp_path, encode, fold, remedy):
    worker = Recorder(str(tmp_path), "job", "worker", 0, local_sizes=[1], servers=1)
    server, chunk = Recorder(str(tmp_path), "job", "server", 0), {"tensor": "w", "round": 0, "chunk": 0}
    worker.record("step", 0, 14, step=0)
    worker.record("wait", 4, 14)
    worker.record("round", 2, 14, tensor="w", round=0, codec="rotate", bytes=8)
    worker.record("encode", 2, 4 + encode, server=0, push=1, bytes=1)
    server.record("fold", 12 - fold, 12, **chunk)
    worker.record("decode", 13, 14, server=0, bytes=1, **chunk)
    worker.close(), server.close()
    breakdown = Breakdown(traces.load([str(tmp_path)])[0])
    assert [breakdown.mean(part) for part in PARTS] == pytest.approx([4, encode, 9 - encode - fold, fold, 1, 0, 0])
    assert breakdown.splits[0].busy["encode"] == pytest.approx(2 + encode) and remedy in breakdown.remedy()


@pytest.mark.parametrize(
    "launcher, setting, codec, is_auto, part, said, unsaid",
    [
        (ANOTHER_LAUNCHER, "--compression", "none", False, "wire", "pass --compression auto", "server"),
        (ANOTHER_LAUNCHER, "--compression", "rotate", True, "wire", "pass --compression rotate:bits=1", "auto"),
        (ANOTHER_LAUNCHER, "--compression", "rotate", True, "server", "first rank more cores", "add some"),
        (ANOTHER_LAUNCHER, "compression=", "rotate", True, "encode", "BYTEPS_THREADPOOL_SIZE", "auto"),
        (ROLES, "PSRT_COMPRESSION", "none", False, "wire", "PSRT_COMPRESSION=auto, or add spare servers", "--"),
        (ROLES, "compression=", "rotate:bits=1", False, "wire", "less often", "bits"),
        (ONE_HOST, "compression=", "none", False, "wire", "on one host", "spare"),
    ],
)
def test_advice_names_only_what_this_user_can_change(tmp_path, launcher, setting, codec, is_auto, part, said, unsaid):
    worker = Recorder(str(tmp_path), "job", "worker", 0, local_sizes=[1, 1], servers=2, launcher=launcher)
    worker.record("compression", 0, 0, setting=setting, auto=is_auto)
    worker.record("round", 0, 1, tensor="w", round=0, codec=codec, bytes=8)
    worker.close()
    advice = Advice(traces.load([str(tmp_path)])[0]).on(part)
    assert said in advice and unsaid not in advice


def test_status_names_who_has_not_submitted_and_keeps_names_as_text():
    table, members = (
        StatusTable("job", 0),
        {bytes([r]): Register("worker", 3, 1, "host\x1b[2J", 1, "") for r in range(3)},
    )
    table.report(b"\0", Progress(pending=2, oldest="w", oldest_seconds=40.0, step_seconds=float("nan")), 50)
    table.report(b"\1", Progress(), 50)
    table.report(b"\2", Progress(pending=2), 20)
    status = table.status(members, {peer: peer[0] for peer in members}, 0, "", 50)
    text = "\n".join(status_views.as_lines(status))
    assert "rank 1 has not submitted 'w'" in text and "rank 2 has not reported for 30 s" in text and "\x1b" not in text
    assert json.dumps(status_views.as_json(status), allow_nan=False)
