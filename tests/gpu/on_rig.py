"""on_rig.py SCRIPT [ARGUMENTS]: runs a script that does not mention psrt on the simulated device."""

import os
import runpy
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
from rig import rig_for

rig_for(int(os.environ["RANK"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
