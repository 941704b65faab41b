"""The script's process stays its own, however it was started."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
from agents import ending, torchrun
from processes import BIN, SCRIPTS, Cluster, free_port, psrt_run, run

from benchmarks import network

EXEC = [BIN / "psrt", "exec"]
EXAMPLES = Path(__file__).parents[2] / "examples/unchanged"
STEP = "(model := torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))(torch.ones(1)).backward()"


def written(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return folder / "train.py"


def assert_as_without_psrt(folder, *words):
    stock, attached = (run([*head, *words], False, folder) for head in ([sys.executable], EXEC))
    assert (attached.returncode, attached.stdout) == (stock.returncode, stock.stdout), attached.stderr
    assert stock.stdout, stock.stderr
    return attached.stderr


@pytest.mark.parametrize("way", [["train.py"], ["-m", "train"], ["."]], ids=str)
def test_main_is_the_scripts_until_the_process_ends(tmp_path, way):
    script = """
        import atexit, pickle, sys, threading, time
        class Own: pass
        def save():
            time.sleep(0.2)
            print(pickle.dumps(Own()))
        threading.Thread(target=save).start(), atexit.register(save)
        print(sorted(globals()), __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path)
        print({"numpy", "zmq", "logging", "argparse", "psrt"} & set(sys.modules))
    """
    (tmp_path / "__main__.py").write_text(written(tmp_path, script).read_text())
    assert_as_without_psrt(tmp_path, *way, "an argument")


def test_the_interpreters_flags_carry_over(tmp_path):
    script = written(tmp_path, "import sys; print(__debug__, sys.stdout.write_through, sys._xoptions)")
    done = run([sys.executable, "-uO", "-Xdev", "-m", "psrt", "exec", script])
    assert done.stdout == "False True {'dev': True}\n" and "ResourceWarning" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("autoload", "01")
def test_variables_count_that_are_set_after_importing_torch(tmp_path, autoload):
    script = f"""
        import os, sys
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "{autoload}"
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1), dist.destroy_process_group()
        print([name for name in ("torch._dynamo", "torch.distributed.fsdp") if name in sys.modules])
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        import torch._dynamo
        print(torch._dynamo.config.disable)
    """
    assert_as_without_psrt(tmp_path, written(tmp_path, script))


@pytest.mark.slow
def test_a_fake_backend_is_left_alone(tmp_path):
    script = """
        import torch, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), init_sync=False)(torch.ones(1)).backward()
        print("trained")
    """
    assert "not attached to DistributedDataParallel" in assert_as_without_psrt(tmp_path, written(tmp_path, script))


@pytest.mark.slow
def test_ranks_that_are_forks_attach_by_a_call_and_exit_quietly(tmp_path):
    script = f"""
        import os, torch, torch.distributed as dist
        import psrt
        psrt.attach("rotate")
        def train(rank):
            os.environ["GROUP_RANK"] = str(rank)
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=3)
            {STEP}
            __import__("time").sleep(rank)
        torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
    """
    said = run([sys.executable, written(tmp_path, script)], GLOO_SOCKET_IFNAME="lo").stderr
    assert "with rotate" in said and "summary: " in said and "died" not in said and "error" not in said, said


@pytest.mark.slow
def test_the_summary_counts_the_models_that_it_does_not_list(tmp_path):
    script = f"import torch\ntorch.distributed.init_process_group('gloo')\nfor _ in range(5): {STEP}"
    log = psrt_run([*EXEC, written(tmp_path, script)]).stderr
    assert len(re.findall(r"summary: model \d exchanged gradients in 1 backward pass\b", log)) == 3
    assert "summary: 2 more models exchanged gradients in 2 backward passes" in log


@pytest.mark.long
def test_ranks_may_meet_twice_and_in_any_store_and_one_may_have_no_model(tmp_path):
    script = f"""
        import os, sys, torch, torch.distributed as dist
        class OwnStore(dist.Store):
            def set(self, key, value): shared.set(key, value)
            def get(self, key): return shared.get(key)
            def add(self, key, value): return shared.add(key, value)
            def wait(self, keys, timeout=None): shared.wait(keys)
        def train(rank, way):
            global shared
            os.environ["GROUP_RANK"], place = str(rank), dict(rank=rank, world_size=3)
            if way == "twice":
                dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", **place), dist.destroy_process_group()
            shared = dist.FileStore(way, 3)
            dist.init_process_group("gloo", store=(own := OwnStore()) if way == "own" else shared, **place)
            group = dist.new_group([0, 1])
            if rank < 2:
                model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
                model(torch.ones(1)).backward()
                print(oct(os.stat(way).st_mode & 0o77))
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, (sys.argv[1],), 3)
    """
    for way, words in {"file": ": attached to", "twice": ": attached to", "own": "psrt could not start"}.items():
        done = run([*EXEC, written(tmp_path, script), way], cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
        assert words in done.stderr and "Traceback" not in done.stderr, done.stderr
        assert way != "file" or done.stdout.count("0o0") == 2  # it has held the token


@pytest.mark.slow
def test_accelerates_notebook_launcher_exits_quietly(tmp_path):
    script = f"""
        import accelerate, os, torch, torch.distributed as dist
        def train():
            os.environ["GROUP_RANK"] = os.environ["RANK"]  # so that each is a machine, with a server
            dist.init_process_group("gloo")
            {STEP}
            __import__("time").sleep(dist.get_rank())
        accelerate.notebook_launcher(train, num_processes=3, use_port="{free_port()}")
    """
    said = run([*EXEC, written(tmp_path, script)], GLOO_SOCKET_IFNAME="lo").stderr
    assert "on 3 ranks" in said and "died" not in said and "found nothing" not in said, said


@pytest.mark.slow
def test_what_psrt_cannot_attach_to_is_named(tmp_path):
    script = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.Linear(4, 4)
        if os.environ["WAY"] == "fsdp1":
            from torch.distributed.fsdp import FullyShardedDataParallel
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        model(torch.ones(4)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    """
    for way, words in {"fsdp1": "uses FSDP1", "by hand": "collectives of its own"}.items():
        with torchrun(tmp_path / way, [[written(tmp_path, script)]], 2, WAY=way, PSRT_EXEC=1) as roles:
            codes, output = ending(roles)
        assert codes == [0] and len(re.findall(f"found nothing to attach to.*{words}", output)) == 1, output


@pytest.mark.parametrize(("module", "words"), [("ray", "'PSRT_EXEC': '1'"), ("deepspeed.runtime.engine", "DeepSpeed")])
def test_a_framework_that_keeps_the_gradients_from_psrt_is_named(tmp_path, module, words):
    assert words in run([*EXEC, written(tmp_path, f"import sys; sys.modules[{module!r}] = sys")]).stderr


@pytest.mark.slow
def test_lightning_trains_under_psrt_run():
    done = psrt_run([*map(str, EXEC), "--compression=rotate", str(EXAMPLES / "lightning_fit.py")])
    first, second = re.findall(r"held-out loss (\S+)", done.stdout)
    assert first == second and float(first) < 2.7 and "with rotate" in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.skipif(not network.available(), reason="needs root and iproute2")
def test_accelerate_finds_rank_0_away_from_the_scheduler(tmp_path):
    script = f"import accelerate, torch; accelerate.Accelerator(cpu=True); {STEP}"
    with network.shaped_hosts(2, None) as hosts:
        variables = {"DMLC_PS_ROOT_URI": hosts[1].address, "GLOO_SOCKET_IFNAME": network.INTERFACE}
        with Cluster(tmp_path, **variables) as cluster:
            for machine, host in enumerate(hosts):
                cluster.worker(machine, [*map(str, EXEC), str(written(tmp_path, script))], host=host)
            cluster.start("server", host=hosts[1]), cluster.start("scheduler", host=hosts[1])
            codes, output = ending(cluster.roles, 60)
    assert codes == [0] * 4 and "on 2 ranks" in output, output


@pytest.mark.slow
def test_the_strategy_fits_pytorch_lightning_whose_asynchronous_checkpoints_resume_bit_for_bit(tmp_path):
    with torchrun(tmp_path, [[SCRIPTS / "async_lightning.py"]] * 2) as roles:
        codes, output = ending(roles)
    digests = re.findall(r"ended with (\w+)", output)
    assert codes == [0, 0] and len(digests) == 4 and len(set(digests)) == 1 and "with topk" in output, output


def test_a_clone_does_not_hide_the_installed_package(tmp_path):
    """`python -m psrt` looks in the working directory first, where the source has no native module."""
    from psrt import _native

    source, installed = Path(__file__).parents[2], tmp_path / "site"
    run(["cp", "-rs", source / "psrt", source / "psrt_autoload", (installed.mkdir(), installed)[1]])
    (installed / "psrt" / Path(_native.__file__).name).symlink_to(_native.__file__)
    script = written(tmp_path, "import json, sys; print(json.dumps(sys.argv[1:]))")
    packages = f"{installed}:{Path(_native.__file__).parents[1]}"
    done = run([sys.executable, "-S", "-m", "psrt", "exec", script, "a b"], cwd=source, PYTHONPATH=packages)
    assert json.loads(done.stdout) == ["a b"]
