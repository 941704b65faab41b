"""torchrun on each of two machines, with psrt in the command or without."""

import contextlib

from processes import BIN, Role, free_port

from benchmarks import network


def through(compression):
    """What goes before the script. None is for stock torch, and "" for psrt's default."""
    return [] if compression is None else ["-m", "psrt", "exec", *["--compression", compression] * bool(compression)]


@contextlib.contextmanager
def torchrun(folder, commands, ranks_on_each=1, hosts=(), each=({}, {}), **variables):
    """One of `commands` for each machine. Without `hosts`, they share this one."""
    folder.mkdir(exist_ok=True)
    master = f"--master-addr={hosts[0].address if hosts else '127.0.0.1'}", f"--master-port={free_port()}"
    variables = {"GLOO_SOCKET_IFNAME": network.INTERFACE if hosts else "lo", "PYTHONUNBUFFERED": 1, **variables}
    roles = []
    for index, command in enumerate(commands):
        counts = f"--nnodes={len(commands)}", f"--node-rank={index}", f"--nproc-per-node={ranks_on_each}"
        words = ["env", "-C", str(folder), str(BIN / "torchrun"), *counts, *master, *map(str, command)]
        roles.append(
            Role(hosts[index].command(*words) if hosts else words, variables | each[index], folder / f"{index}.log")
        )
    try:
        yield roles
    finally:
        for role in roles:
            for process in [*role.descendants(), role.process]:
                process.kill()
            role.wait()


def ending(roles, seconds=200):
    """Their exit codes and their output."""
    return [role.wait(seconds) for role in roles], "".join(role.output for role in roles)
