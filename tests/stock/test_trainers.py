"""Other projects' trainers on two hosts: as on Gloo with exact gradients, and on an eighth of the bytes with rotate."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from agents import ending, through, torchrun
from processes import BIN, Role, eventually, run

from benchmarks import network

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not network.available(), reason="needs root and iproute2"),
]
SCRIPTS = Path(__file__).parent / "trainers"


def compare(train, folder, hosts, ranks):
    """`train` gets a codec or None, and a folder to leave each rank's weights in. It returns the output."""
    weights, sent, outputs = {}, {}, {}
    for compression in (None, "none", "rotate"):
        (own := folder / str(compression)).mkdir()
        before = sum(host.bytes_sent() for host in hosts)
        outputs[compression] = train(compression, own)
        sent[compression] = sum(host.bytes_sent() for host in hosts) - before
        weights[compression], *others = (torch.load(own / f"weights.{rank}").detach() for rank in range(ranks))
        assert all(torch.equal(weights[compression], other) for other in others)
    gap, fewer = (weights["none"] - weights[None]).abs().max(), sent[None] / sent["rotate"]
    print(f"none is within {gap:.2g} of Gloo; rotate sent {fewer:.1f}x fewer bytes\n{outputs['rotate']}")
    assert ": attached to" in outputs["none"] and "psrt: error" not in outputs["none"] + outputs["rotate"]
    assert gap < 1e-5 and fewer >= 8 and weights["rotate"].isfinite().all()


def compare_under_torchrun(command, folder, ranks_on_each):
    def train(compression, own):
        commands = [[*through(compression), *command]] * 2
        with torchrun(own, commands, ranks_on_each, hosts, HF_HUB_OFFLINE=1, PSRT_REPLICA_CHECK="error") as roles:
            codes, output = ending(roles, 280)
        assert codes == [0, 0], output
        return output

    with network.shaped_hosts(2, None) as hosts:
        compare(train, folder, hosts, 2 * ranks_on_each)


LAYOUTS = pytest.mark.parametrize("replicas", [2, 1], ids=["hsdp", "over all ranks"])


@LAYOUTS
def test_torchtitan(tmp_path, replicas):
    import tokenizers
    from trainers.language import TEXT

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], 2000, special_tokens=["<s>", "</s>"], show_progress=False)
    (assets := tmp_path / "assets").mkdir(), (data := tmp_path / "data").mkdir()
    tokenizer.save(str(assets / "tokenizer.json"))
    (assets / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (data / "text.json").write_text("\n".join(json.dumps({"text": TEXT[n : n + 999]}) for n in range(0, 200_000, 999)))
    settings = {
        "model": f"name=llama3 flavor=debugmodel hf_assets_path={assets}",
        "training": f"dataset_path={data} steps=12 seq_len=32 local_batch_size=2 mixed_precision_param=float32",
        "parallelism": f"data_parallel_replicate_degree={replicas} data_parallel_shard_degree={4 // replicas}",
        "optimizer": "implementation=foreach eps=1e-3",  # a smaller one makes a step of the rounding in a gradient
        "checkpoint": "enable interval=6",
        "debug": "seed=0",
    }
    options = [f"--{section}.{item}" for section, items in settings.items() for item in items.split()]
    compare_under_torchrun(command := [SCRIPTS / "titan.py", *options], tmp_path, 2)
    if replicas == 1:
        whole = torch.load((folder := tmp_path / "rotate") / "weights.0")
        shutil.rmtree(folder / "outputs/checkpoint/step-12")
        with torchrun(folder, [[*through("rotate"), *command]] * 2, 2, HF_HUB_OFFLINE=1) as roles:
            codes, output = ending(roles, 280)
        assert codes == [0, 0] and "Training starts at step 7" in output, output
        assert torch.equal(torch.load(folder / "weights.0"), whole), output


@LAYOUTS
def test_accelerates_fsdp2(tmp_path, replicas):
    compare_under_torchrun([SCRIPTS / "accelerate_fsdp2.py", replicas], tmp_path, 2)


def test_trls_fine_tuning_with_accumulation(tmp_path):
    compare_under_torchrun([SCRIPTS / "trl_sft.py"], tmp_path, 1)


def test_ray_train_on_a_running_cluster(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": network.INTERFACE, "RAY_USAGE_STATS_ENABLED": 0, "RAY_AUTH_MODE": "disabled"}

    def train(compression, own):
        of_workers = {"PSRT_EXEC": "1", "PSRT_COMPRESSION": compression} if compression else {}
        driver = hosts[0].command(sys.executable, SCRIPTS / "ray_train.py", json.dumps(of_workers))
        done = run(driver, cwd=own, RAY_ADDRESS=head, **variables)
        return done.stdout + done.stderr

    with network.shaped_hosts(2, None) as hosts, tempfile.TemporaryDirectory() as short:  # it holds Unix sockets
        head, nodes = f"{hosts[0].address}:6379", []
        ways = ["--head", "--include-dashboard=false", f"--temp-dir={short}"], [f"--address={head}"]
        try:
            for index, (host, way) in enumerate(zip(hosts, ways, strict=True)):
                start = [BIN / "ray", "start", "--block", "--num-cpus=2", "--object-store-memory=100000000", *way]
                command = host.command(*start, f"--node-ip-address={host.address}")
                nodes.append(Role(command, variables, tmp_path / f"node{index}.log"))
                eventually(lambda: "Ray runtime started" in nodes[-1].output, 120)
            compare(train, tmp_path, hosts, 2)
        finally:
            processes = [process for node in nodes for process in (*node.descendants(), node.process)]
            for process in processes:
                if psutil.pid_exists(process.pid):
                    process.kill()
