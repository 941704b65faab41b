import logging
import re
from pathlib import Path

import pytest

from psrt import SetupError, config
from psrt.launch import devices

CLUSTER = {
    "DMLC_ROLE": "worker", "DMLC_NUM_WORKER": "2", "DMLC_WORKER_ID": "1", "DMLC_NUM_SERVER": "1",
    "DMLC_PS_ROOT_URI": "head", "DMLC_PS_ROOT_PORT": "9000",
}  # fmt: skip


def test_no_variables_make_a_job_of_one():
    settings = config.for_worker({})
    assert (settings.machines, settings.local_size, settings.uses_servers) == (1, 1, False)


def test_ordinary_variations_are_read():
    typed = {
        "DMLC_ROLE": " Worker\r", "DMLC_PS_ROOT_URI": "[::1]", "DMLC_PS_ROOT_PORT": '"9000"',
        "BYTEPS_SCHEDULING_CREDIT": "", "BYTEPS_LOG_LEVEL": "info", "BYTEPS_ENABLE_IPC": "False", "PSRT_TIMEOUT": "90s",
    }  # fmt: skip
    settings = config.for_launcher({**CLUSTER, **typed})
    assert (settings.role, settings.scheduler_host, settings.scheduler_port) == ("worker", "::1", 9000)
    assert (settings.credit, settings.log_level, settings.shared_memory, settings.timeout) == (
        None,
        logging.INFO,
        False,
        90,
    )


@pytest.mark.parametrize("name", CLUSTER)
def test_a_missing_variable_is_named(name):
    with pytest.raises(SetupError, match=f"^{name} is not set"):
        config.for_launcher({**CLUSTER, name: ""})


@pytest.mark.parametrize(
    "name, value",
    [
        ("DMLC_ROLE", "boss"), ("DMLC_NUM_WORKER", "two"), ("DMLC_NUM_WORKER", "0"), ("DMLC_WORKER_ID", "2"),
        ("DMLC_NUM_SERVER", "0"), ("DMLC_PS_ROOT_PORT", "70000"), ("DMLC_PS_ROOT_URI", "head:9000"),
        ("PSRT_START_TIMEOUT", "nan"), ("BYTEPS_PARTITION_BYTES", "-4"),
    ],
)  # fmt: skip
def test_a_malformed_variable_is_named_with_its_value(name, value):
    with pytest.raises(SetupError, match=f"^{name} is '?{value}"):
        config.for_launcher({**CLUSTER, name: value})


@pytest.mark.parametrize(
    "variables, size",
    [
        ({"NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 3),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": "2, 3,"}, 2),
        ({"NVIDIA_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": ""}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "0,1", "BYTEPS_LOCAL_SIZE": "5"}, 5),
    ],
)
def test_processes_for_a_machine(variables, size):
    assert devices.local_size(config.parse(variables), variables) == size


@pytest.mark.parametrize(
    "visible, size",
    [
        ("/var/run/nvidia-container-devices", 8),
        ("nvidia.com/gpu=all", 8),
        ("nvidia.com/gpu=0,nvidia.com/gpu=3", 2),
        ("GPU-fef8089b-4820,MIG-GPU-5c89852c/1/0, 0:1", 3),
        ("void", 8),
    ],
)
def test_a_variable_that_lists_no_gpus_leaves_the_count_to_the_driver(visible, size, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "echo GPU 0: H100\n" * 8)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.local_size(config.parse({}), {"NVIDIA_VISIBLE_DEVICES": visible}) == size


def test_the_manual_lists_every_variable():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE))
    assert sorted(re.findall(r"`(.*?)`", first_cells)) == sorted([*config.VARIABLES, *config.WITHOUT_EFFECT])


def test_no_module_reads_a_variable_that_the_table_lacks():
    sources = " ".join(path.read_text() for path in Path(config.__file__).parent.rglob("*.py"))
    named = re.findall(r"\b(?:DMLC|BYTEPS|PSRT|PS)_[A-Z_]*[A-Z]\b", sources)
    assert set(config.unknown_variables(dict.fromkeys(named, "1"))) <= {"PS_HEARTBEAT"}  # a prefix in config.py
