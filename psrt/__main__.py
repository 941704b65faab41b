import importlib.util
import os
import sys

from psrt.launch.cli import main

# In a clone, `python -m psrt` finds the source, which has no native module, before the installed package.
if not importlib.util.find_spec("psrt._native") and os.path.dirname(os.path.dirname(__file__)) == sys.path[0]:
    program = "import sys; del sys.path[0]; from psrt.launch.cli import main; sys.exit(main())"
    flags = sys.orig_argv[1 : -len(sys.argv) - 1]
    os.execv(sys.executable, [sys.executable, *flags, "-c", program, *sys.argv[1:]])
sys.exit(main())
