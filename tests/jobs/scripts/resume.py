"""resume.py FOLDER same|other: goes on from what compression_checks.py saved, with the same machines or alone."""

import sys
from pathlib import Path

import torch
from codec_cases import Probe, gradient

import psrt.torch as ps

ps.init()
for spec, (state, results) in torch.load(Path(sys.argv[1], "saved.pt"), weights_only=True).items():
    probe = Probe("ddp", spec)
    probe.control.load_compression_state_dict(state)
    if sys.argv[2] == "same":
        for step, expected in enumerate(results, 2):
            assert all(torch.equal(value, expected[name]) for name, value in probe.backward(step).items()), spec
    elif spec == "topk":
        entry = state["tensors"]["matrix"]
        owed = torch.tensor([2 / 3, 1 / 3]) @ entry["residual"] + entry["server_residual"]
        paid = probe.backward(2)["matrix"] - torch.from_numpy(gradient("matrix", 0, 2))
        torch.testing.assert_close(paid.ravel(), owed, atol=1e-7, rtol=0)
