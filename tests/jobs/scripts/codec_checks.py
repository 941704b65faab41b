"""codec_checks.py FOLDER: trains through each spec, and saves every step's final gradients for test_codec_jobs.py."""

import sys
from pathlib import Path

import torch
from codec_cases import SHAPES, STEPS, WRAPPERS, Probe, cases

import psrt.torch as ps
from psrt.torch._runtime import sessions

ps.init()
core = sessions.current().engine._runner.loop.core.native
core.set_traces(True)
outcomes = {}
for spec in cases():
    for wrapper in WRAPPERS:
        probe, steps = Probe(wrapper, spec), []
        for step in range(STEPS):
            probe.backward(step, poisoned=True)
            overflow = not probe.finite
            core.take_trace()
            steps.append(probe.backward(step))
        payloads = [event[5] for event in core.take_trace() if event[0] == "encode"]
        exact = 4 * SHAPES["bias"][0] + 8 * (spec != "none")  # with the vote on loaded states
        outcomes[spec, wrapper] = {"steps": steps, "overflow": overflow, "sent": sum(payloads) - exact}
        ps.barrier()  # or the state that rank 0 collects would be weighed too
        if ps.rank() == 0:
            outcomes[spec, wrapper]["state"] = probe.control.compression_state_dict()
torch.save(outcomes, Path(sys.argv[1], f"{ps.rank()}.pt"))
