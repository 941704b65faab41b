"""What the native core promises, without torch. Any layout and any transport will do."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
import psutil
from checks import run_checks

from psrt import config
from psrt.compression.arrays import bytes_of
from psrt.protocol.messages import TensorSpec
from psrt.worker import engine
from psrt.worker.operation import Bucket, Operation, TensorList

ENGINE = engine.start(config.for_worker())
MEAN = (ENGINE.size + 1) / 2


def filled(length):
    return np.full(length, ENGINE.rank + 1, np.float32)


def check_an_exchange_finishes_while_the_training_thread_holds_the_gil():
    for codec in ("none", "rotate", "onebit", "thc"):
        values = filled(1 << 22)
        operation = Operation(TensorSpec(codec, "float32", values.shape, "mean", codec), *[bytes_of(values)] * 2)
        ENGINE.barrier()
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1000)  # nothing below lets go of the GIL, and now nothing takes it away
        ENGINE.submit([operation])
        done = any(operation.done or ctypes.PyDLL(None).usleep(1000) for _ in range(20_000))
        sys.setswitchinterval(interval)
        assert done and abs(values.mean() - MEAN) < 0.1, codec


def check_a_bucket_of_many_tensors_costs_python_what_one_of_few_does():
    def calls_for(count):
        tensors = TensorList([TensorSpec(f"{count}/{index}", "float32", (3,), "mean") for index in range(count)])
        values, calls = filled(3 * count), []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        bucket = Bucket(tensors, bytes_of(values), 0, np.zeros(count, np.int64), 1.0, False)
        ENGINE.submit([bucket])
        ENGINE.wait([bucket])
        sys.setprofile(None)
        assert (values == MEAN).all()
        return calls

    assert calls_for(10_000) == calls_for(2)


def check_tensors_are_declared_once_and_then_go_by_number():
    def bytes_for_a_round():
        values, before = filled(ENGINE.config.local_size << 16), ENGINE.stats
        operation = Operation(TensorSpec("long" * 100, "float32", values.shape, "mean"), *[bytes_of(values)] * 2)
        ENGINE.submit([operation])
        ENGINE.wait([operation])
        sent = ENGINE.stats - before
        return sent.bytes_sent - sent.dense_bytes_sent

    assert bytes_for_a_round() > 800 > bytes_for_a_round()


def check_the_connections_and_threads_that_were_asked_for_exist():
    servers = [p for p in psutil.Process(os.getppid()).children() if p.environ().get("DMLC_ROLE") == "server"]
    ports = {c.laddr.port for server in servers for c in server.net_connections() if c.status == "LISTEN"}
    own = [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port in ports]
    assert len(own) == ENGINE.config.servers * ENGINE.config.connections > 0
    names = [name.read_text() for name in Path(f"/proc/{servers[0].pid}/task").glob("*/comm")]
    assert names.count("psrt-io\n") == ENGINE.config.server_io_threads


if __name__ == "__main__":
    run_checks(globals(), ENGINE.rank)
    ENGINE.close()
