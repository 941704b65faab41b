import sys

from psrt.launch.cli import main

sys.exit(main())
