"""Each patch changes only what it says, refuses a torch that has changed under it, and can be undone."""

import functools
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import types

import pytest
import torch
import torch.distributed as dist

from psrt import SetupError
from psrt.torch import _patches
from psrt.torch._patches import callers, env_rendezvous, optimizer_state, patching

DDP, C10D = "torch.nn.parallel.distributed:DistributedDataParallel", "torch.distributed.distributed_c10d"
HELPERS, FSDP = "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp._fully_shard"
FSDP_STATE, FSDP_GROUP = f"{FSDP}._fsdp_state:FSDPState", f"{FSDP}._fsdp_param_group:FSDPParamGroup"
# An installer, and an owner with the functions of it that are replaced. Those in brackets are native, and have no
# signature to check.
PATCHES = [
    ("checkpoint_helpers.extend", HELPERS, "_get_optim_state_dict _load_optim_state_dict"),
    (
        "checkpoint_loader.before_loading",
        "torch.distributed.checkpoint.default_planner:DefaultLoadPlanner",
        "set_up_planner",
    ),
    ("compiled_backward.run_callbacks", "torch._dynamo.compiled_autograd:AutogradCompilerInstance", "end_capture"),
    ("ddp_active_ranks.count_for", DDP, "_check_global_requires_backward_grad_sync"),
    ("ddp_broadcast.leave_out", "torch.nn.parallel.distributed", "_sync_module_states"),
    ("ddp_comm_hooks.divert", DDP, "register_comm_hook _register_builtin_comm_hook"),
    ("ddp_forward.before_forward", DDP, "_pre_forward"),
    ("ddp_forward.when_training", DDP, "_pre_forward join_hook"),
    ("ddp_join.before_last_broadcast", DDP, "_sync_final_model"),
    ("default_group.after_start", C10D, "_update_default_pg"),
    ("default_group.before_end", "torch.distributed:ProcessGroup", "[shutdown]"),
    ("fsdp_backward.after_backward", FSDP_STATE, "_root_post_backward_final_callback"),
    ("fsdp_collectives.before_passes", FSDP_STATE, "_root_pre_forward"),
    ("fsdp_collectives.before_passes", FSDP_GROUP, "pre_forward"),
    ("fsdp_collectives.describe_scatters", f"{FSDP}._fsdp_param_group", "foreach_reduce"),
    ("fsdp_collectives.describe_scatters", f"{FSDP}._fsdp_collectives", "_get_gradient_divide_factors"),
    ("fsdp_forward.before_forward", FSDP_STATE, "_lazy_init"),
    ("fsdp_parameters.after_reset", f"{FSDP}._fsdp_param:FSDPParam", "reset_sharded_param"),
    ("fsdp_reduction.after_reducing", FSDP_GROUP, "post_backward"),
    ("fsdp_reduction.before_reducing", FSDP_GROUP, "post_backward"),
    ("future_callbacks.intercept", "torch._C:Future", "[then] [add_done_callback]"),
    ("grad_scaler.after_scaling", "torch.amp:GradScaler", "scale"),
    ("grad_scaler.after_scaling", "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler", "scale"),
    ("grad_scaler.around_steps", "torch.amp:GradScaler", "unscale_ step"),
    ("group_reductions.divert", "torch.distributed:ProcessGroup", "[allreduce] [reduce_scatter_single]"),
    ("module_mode.after_change", "torch.nn:Module", "train"),
    ("module_state.after_saving", "torch.nn:Module", "_save_to_state_dict"),
    ("module_state.before_loading", "torch.nn:Module", "_load_from_state_dict"),
    ("optimizer_construction.after_new_parameters", "torch.optim:Optimizer", "add_param_group"),
    ("reducer_work.make_native", "torch.distributed:Reducer", "[_set_forward_pass_work_handle]"),
    ("zero_steps.around_steps", "torch.distributed.optim:ZeroRedundancyOptimizer", "_local_step _sync_params"),
]
if not hasattr(dist, "set_timeout"):
    PATCHES += [
        ("group_methods.ask_psrt_groups", "torch.distributed", "monitored_barrier"),
        ("group_methods.ask_psrt_groups", C10D, "monitored_barrier _set_pg_timeout"),
    ]
if torch.__version__ >= "2.14":
    PATCHES += [("fsdp_backward.after_backward", FSDP_STATE, "finalize_backward")]
TARGETS = [(installer, owner, name) for installer, owner, names in PATCHES for name in names.split()]
INSTALLERS = sorted({installer for installer, _, _ in PATCHES})


@pytest.fixture(autouse=True)
def own_patches(monkeypatch):
    """Those that other tests rely on stay in place."""
    earlier = patching.undoers[:]
    patching.undoers.clear()
    monkeypatch.setattr(patching, "_installers", [])
    yield
    patching.undo_all()
    patching.undoers[:] = earlier


def find(path):
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name) if name else importlib.import_module(module)


def install(installer):
    """Whether or not another test has."""
    function = inspect.unwrap(find(f"{_patches.__name__}.{installer.replace('.', ':')}"))
    function(*[print] * len(inspect.signature(function).parameters))


def functions_of(owners):
    return {(owner, name): value for owner in owners for name, value in vars(find(owner)).items() if callable(value)}


def changed(before, after):
    return {key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)}


def refusal(owner, name):
    text = rf"psrt needs {re.escape(owner.__name__)}\b.*{name}.* torch {re.escape(torch.__version__)} has changed"
    return pytest.raises(SetupError, match=text)


def test_every_installer_is_tested_here():
    found = set()
    for file in pkgutil.iter_modules(_patches.__path__):
        members = vars(importlib.import_module(f"{_patches.__name__}.{file.name}")).items()
        found |= {f"{file.name}.{name}" for name, value in members if hasattr(value, "cache_clear") and name[0] != "_"}
    assert found == {*INSTALLERS, "env_rendezvous.install", "group_methods.ask_psrt_groups"}


@pytest.mark.parametrize("installer", INSTALLERS)
def test_a_patch_replaces_its_targets_only_and_is_undone(installer, monkeypatch):
    before = functions_of(owners := {owner for _, owner, _ in PATCHES})
    targets = {(owner, name.strip("[]")) for each, owner, name in TARGETS if each == installer}
    install(installer)
    assert changed(before, functions_of(owners)) == targets and len(patching.undoers) == len(targets)
    install(installer)
    patching.undo_all()
    after = functions_of(owners)
    for owner, name in targets:  # so that a failure spoils no other test
        setattr(find(owner), name, before[owner, name])
    assert changed(before, after) == set()


@pytest.mark.parametrize(("installer", "owner", "name"), [t for t in TARGETS if t[2] != "finalize_backward"])
def test_a_missing_target_is_named(installer, owner, name):
    owner, name = find(owner), name.strip("[]")
    with pytest.MonkeyPatch.context() as patch, refusal(owner, name):
        patch.setattr(owner, name, None)  # a base class may have one too
        install(installer)


@pytest.mark.parametrize(("installer", "owner", "name"), [t for t in TARGETS if t[2][0] != "["])
def test_a_target_with_another_signature_is_named(installer, owner, name):
    with pytest.MonkeyPatch.context() as patch, refusal(find(owner), name):
        patch.setattr(find(owner), name, lambda new_first, *rest: None)
        install(installer)


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b: None, True),
        (lambda a, b, new=None: None, True),
        (lambda a: None, False),
        (lambda b, a: None, False),
        (lambda a, new, b: None, False),
        (lambda *a, **k: None, False),
    ],
    ids=["the same", "one more", "one fewer", "swapped", "one between", "hidden"],
)
def test_a_signature_may_grow_only_at_its_end(function, fits):
    owner = types.SimpleNamespace(__name__="owner", function=function)
    if fits:
        assert patching.require(owner, "function", "a b") is function
    else:
        with refusal(owner, r"function\(a, b\)"):
            patching.require(owner, "function", "a b")


def test_a_patch_is_installed_once_and_again_after_it_was_undone():
    owner, calls = type("Owner", (), {"method": lambda self: 7}), []
    watch = patching.once(lambda: patching.after(owner, "method", "self", calls.append))
    for action, times in ((watch, 1), (watch, 1), (patching.undo_all, 0), (watch, 1)):
        calls.clear(), action()
        assert (instance := owner()).method() == 7 and calls == [instance] * times


def test_the_env_handler_gets_torchs_own_and_is_undone():
    handlers = find("torch.distributed.rendezvous:_rendezvous_handlers")
    before = dict(handlers)
    inspect.unwrap(env_rendezvous.install)(lambda *arguments: arguments)
    assert changed(before, handlers) == {"env"} and handlers["env"]("url") == (before["env"], "url")
    patching.undo_all()
    assert handlers == before


@pytest.mark.parametrize("handlers", [None, {}], ids=["no registry", "no handler"])
def test_a_missing_env_handler_is_named(handlers):
    module = find("torch.distributed.rendezvous")
    with pytest.MonkeyPatch.context() as patch, refusal(module, "_rendezvous_handlers"):
        patch.setattr(module, "_rendezvous_handlers", handlers)
        inspect.unwrap(env_rendezvous.install)(print)


@pytest.mark.parametrize(("watch", "name"), [("after_saving", "state_dict"), ("after_loading", "load_state_dict")])
def test_an_optimizers_state_is_watched_in_the_class_that_handles_it(watch, name):
    kind, before = type("Derived", (torch.optim.SGD,), {}), functions_of(owners := ["torch.optim:Optimizer"])
    getattr(optimizer_state, watch)(kind, lambda *_: None)
    assert changed(before, functions_of(owners)) == {(owners[0], name)} and name not in vars(kind)
    patching.undo_all()
    assert changed(before, functions_of(owners)) == set()
    with pytest.MonkeyPatch.context() as patch, refusal(kind, name):
        patch.delattr(torch.optim.Optimizer, name)
        getattr(optimizer_state, watch)(kind, lambda *_: None)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (HELPERS, "_init_optim_state"),
        (HELPERS, "_load_optim_state_dict"),
        ("torch.distributed.checkpoint.state_dict_saver", "save"),
        (C10D, "destroy_process_group"),
    ],
)
def test_a_caller_that_torch_has_renamed_is_named(module, name, monkeypatch):
    monkeypatch.setattr(callers, "_require_on_import", inspect.unwrap(callers._require_on_import))
    owner = find(module)
    assert callers.frame_of(module, name) is None
    monkeypatch.delattr(owner, name)
    with refusal(owner, name):
        callers.frame_of(module, name)


CHANGES_ON_IMPORT = """
import json, os, sys, types, torch, torch.distributed

def contents():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "torch" and type(module) is types.ModuleType:
            own = (v for v in vars(module).values() if issubclass(type(v), type) and v.__module__ == name)
            for prefix, owner in [(name, module), *((f"{name}.{kind.__name__}", kind) for kind in own)]:
                for key, value in vars(owner).items():
                    found[f"{prefix}.{key}"] = value
                    if key.endswith(("_hooks", "_handlers")) and isinstance(value, dict):
                        found.update({f"{prefix}.{key}[{entry}]": item for entry, item in value.items()})
    return found

def changes():
    def is_psrts(value):
        return type(value) is types.FunctionType and value.__globals__["__name__"].startswith("psrt")
    return sorted(
        key for key, value in contents().items()
        if is_psrts(value) or (key in before and callable(before[key]) and before[key] is not value)
    )

before = contents()
import psrt
by_psrt = changes()
import psrt.torch
from psrt.torch._patches import patching
from psrt_autoload.imports import _watcher
by_torch, undoers = changes(), len(patching.undoers)
patching.undo_all()
print(json.dumps([by_psrt, by_torch, undoers, list(_watcher.callbacks), changes()]), flush=True)
os._exit(0)
"""


@functools.cache
def changes_on_import():
    done = subprocess.run([sys.executable, "-c", CHANGES_ON_IMPORT], stdout=subprocess.PIPE, check=True)
    return types.SimpleNamespace(
        **dict(zip(("by_psrt", "by_torch", "undoers", "put_off", "undone"), json.loads(done.stdout), strict=True))
    )


@pytest.mark.slow
def test_importing_psrt_changes_nothing_in_torch():
    assert changes_on_import().by_psrt == []


@pytest.mark.slow
def test_importing_psrt_torch_only_handles_env_and_watches_for_checkpoints():
    assert changes_on_import().by_torch == [
        "torch.distributed.rendezvous._rendezvous_handlers[env]",
        "torch.nn.modules.module.Module._load_from_state_dict",
        "torch.optim.optimizer.Optimizer.load_state_dict",
    ]
    assert (changes_on_import().undoers, changes_on_import().put_off) == (3, [])


@pytest.mark.slow
def test_what_the_import_changed_can_be_undone():
    assert changes_on_import().undone == []
