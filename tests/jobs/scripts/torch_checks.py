"""Runs several check scripts in one job: `torch_checks.py FOLDER SCRIPT...`."""

import importlib
import sys

import torch.distributed as dist
from checks import run_checks

checks = {}
while len(sys.argv) > 2:
    checks |= vars(importlib.import_module(sys.argv.pop(2).removesuffix(".py")))
run_checks(checks, dist.get_rank())
