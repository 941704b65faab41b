"""codec_checks.py FOLDER: trains through each spec, and saves every step's final gradients for test_codec_jobs.py."""

import sys
from pathlib import Path

import torch
from codec_cases import SHAPES, STEPS, WRAPPERS, Probe, cases

import psrt.torch as ps
from psrt.protocol.messages import Push
from psrt.transport.bulk import Channel

payloads, send = [], Channel.send


def weighing(self, message, payload=None):
    payloads.append(len(payload.data) if payload and isinstance(message, Push) else 0)
    return send(self, message, payload)


Channel.send = weighing
ps.init()
outcomes = {}
for spec in cases():
    for wrapper in WRAPPERS:
        probe, steps = Probe(wrapper, spec), []
        for step in range(STEPS):
            probe.backward(step, poisoned=True)
            overflow = not probe.finite
            payloads.clear()
            steps.append(probe.backward(step))
        outcomes[spec, wrapper] = {"steps": steps, "overflow": overflow, "sent": sum(payloads) - 4 * SHAPES["bias"][0]}
        ps.barrier()  # or the state that rank 0 collects would be weighed too
        if ps.rank() == 0:
            outcomes[spec, wrapper]["state"] = probe.control.compression_state_dict()
torch.save(outcomes, Path(sys.argv[1], f"{ps.rank()}.pt"))
