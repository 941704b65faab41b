"""The manual's links, its quoted messages, and the commands of the pages that a new user follows."""

import os
import re
import shutil
from pathlib import Path

import daemons
import pytest
from processes import BIN, Role, run

from benchmarks import network, unchanged

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PATH = f"{BIN}{os.pathsep}{os.environ['PATH']}"
on_test_hosts = pytest.mark.skipif(not network.available(), reason="needs root and iproute2")


def blocks_of(page, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def losses_in(output):
    return unchanged.Outcome(output, 0, []).losses


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    linked = set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked.add(target := (page.parent / path).resolve() if path else page)
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"
    assert linked >= set(PAGES)


def test_the_messages_under_troubleshooting_are_psrts():
    sources = [*(ROOT / "psrt").rglob("*.py"), *(ROOT / "csrc").rglob("*.cpp")]
    text = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in sources))
    rows = (ROOT / "docs/troubleshooting.md").read_text().partition("## By message")[2]
    quoted = [part for cell in re.findall(r"^\| (`.*?) \|", rows, re.MULTILINE) for part in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 15 and [part for part in quoted if part not in text] == []


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


def on_two_machines(commands, folder, gpus=1, rate=None, **variables):
    """The output of both, and their bytes."""
    variables |= {"PATH": PATH, "GPUS": gpus, "GLOO_SOCKET_IFNAME": network.INTERFACE, "HF_HUB_OFFLINE": 1}
    with network.shaped_hosts(2, rate) as hosts:
        shell, variables["HEAD"] = ["env", "-C", str(folder), "bash", "-ec", commands], hosts[0].address
        roles = [
            Role(h.command(*shell), variables | {"NODE_RANK": n}, folder / f"{n}.log") for n, h in enumerate(hosts)
        ]
        try:
            assert [role.wait(200) for role in roles] == [0, 0], [role.output for role in roles]
        finally:
            for role in roles:
                for process in [*role.descendants(), role.process]:
                    process.kill()
        return "".join(role.output for role in roles), sum(host.bytes_sent() for host in hosts)


@pytest.mark.long
@on_test_hosts
def test_getting_started(clone):
    doctor, one_machine, plain, through_psrt = blocks_of("getting-started.md")
    done = run(["bash", "-ec", doctor + one_machine], cwd=clone, PATH=PATH)
    for line in "".join(blocks_of("getting-started.md", "text")).splitlines():
        assert line.removesuffix("...") in done.stdout + done.stderr
    exact, _, compressed, _ = losses_in(done.stdout)
    assert compressed == pytest.approx(exact, rel=0.03) and compressed != exact
    output, gloos_bytes = on_two_machines(plain, clone)
    assert losses_in(output) == pytest.approx([exact] * 2, rel=1e-5)
    output, sent = on_two_machines(through_psrt, clone, PSRT_COMPRESSION="rotate")
    assert losses_in(output) == [compressed] * 2 and gloos_bytes >= 8 * sent


@pytest.mark.long
@on_test_hosts
def test_the_recipe_for_fine_tuning_resumes_bit_for_bit(clone):
    unchanged.fetch_pretrained_model()
    first, resumed = (on_two_machines(commands, clone)[0] for commands in blocks_of("recipes/fine-tuning.md"))
    assert "compressing 48 of 48 gradients with topk" in first
    assert len(losses := losses_in(first + resumed)) == 4 and len(set(losses)) == 1


@pytest.mark.long
@on_test_hosts
def test_the_recipe_for_a_sharded_model(clone):
    output, _ = on_two_machines(*blocks_of("recipes/sharded-model.md"), clone)
    assert "gradients with rotate" in output and losses_in(output) == [pytest.approx(2.7, abs=0.2)] * 2


@pytest.mark.long
@on_test_hosts
@pytest.mark.parametrize(("block", "backend"), [(0, "gloo"), (1, "psrt")], ids=["with a VPN", "without one"])
def test_the_recipe_for_two_sites(tmp_path, block, backend):
    (script,), commands = blocks_of("recipes/two-sites.md", "python"), blocks_of("recipes/two-sites.md")[block]
    assert "psrt" not in script
    (tmp_path / "train.py").write_text(script.replace('"gloo"', f'"{backend}"'))
    output, _ = on_two_machines(commands, tmp_path, rate=20e6, **({"PSRT_TOKEN": "secret"} if block else {}))
    one, other = losses_in(output)
    assert "auto chose LocalSteps" in output and one == other < 0.5  # it starts at 1


@pytest.mark.long
@on_test_hosts
@pytest.mark.skipif(not daemons.program("slurmd"), reason="needs Slurm")
def test_the_recipe_for_slurm(clone):
    (clone / "job.sbatch").write_text(*blocks_of("recipes/slurm.md"))
    with network.shaped_hosts(2, None) as hosts, daemons.slurm(clone, hosts) as variables:
        submit = ["sbatch", "--wait", "--nodes=2", "--output=log", "job.sbatch", "examples/unchanged/ddp.py", "5"]
        run(hosts[0].command(*submit), cwd=clone, PATH=PATH, GLOO_SOCKET_IFNAME=network.INTERFACE, **variables)
    output = (clone / "log").read_text()
    assert "on 2 ranks" in output and len(losses_in(output)) == 2
