"""A server whose I/O thread stands still once, at its first payload, for longer than a connection lasts."""

import ctypes
import subprocess
import sys
import threading
import time
from pathlib import Path

from psrt.launch import service
from psrt.server.service import _Server

PR_SET_PTRACER, ANY = 0x59616D61, ctypes.c_ulong(-1)
# A signal would stop the whole process, and its heartbeats.
HOLD_ONE_THREAD = """
import ctypes, time
SEIZE, INTERRUPT, ptrace, thread = 0x4206, 0x4207, ctypes.CDLL(None).ptrace, int(input())
assert ptrace(SEIZE, thread, None, None) == ptrace(INTERRUPT, thread, None, None) == 0
time.sleep(11)
"""
ctypes.CDLL(None).prctl(PR_SET_PTRACER, ANY, 0, 0, 0)
holder, run = subprocess.Popen([sys.executable, "-c", HOLD_ONE_THREAD], stdin=subprocess.PIPE, text=True), _Server.run


def hold(io):
    while not io.bytes_received:
        time.sleep(0.001)
    (thread,) = (task.name for task in Path("/proc/self/task").iterdir() if "psrt-io" in (task / "comm").read_text())
    holder.communicate(thread)


def run_and_hold(self):
    threading.Thread(target=hold, args=[self._io], daemon=True).start()
    run(self)


_Server.run = run_and_hold
sys.exit(service.main() or holder.wait(1))
