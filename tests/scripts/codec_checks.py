"""codec_checks.py FOLDER: trains through each spec, and saves every step's final gradients for test_codec_jobs.py."""

import sys
from pathlib import Path

import torch
from codec_cases import STEPS, WRAPPERS, Probe, cases

import psrt.torch as ps

ps.init()
outcomes = {}
for spec in cases():
    for wrapper in WRAPPERS:
        probe, steps = Probe(wrapper, spec), []
        for step in range(STEPS):
            probe.backward(step, poisoned=True)
            overflow = not probe.finite
            before = ps.stats()
            steps.append(probe.backward(step))
        moved = ps.stats() - before
        outcomes[spec, wrapper] = {"steps": steps, "overflow": overflow, "sent": moved.bytes_sent}
        if ps.rank() == 0:
            outcomes[spec, wrapper]["state"] = probe.control.compression_state_dict()
torch.save(outcomes, Path(sys.argv[1], f"{ps.rank()}.pt"))
