"""Run a command with the pinned Node.js on its path, as in `python scripts/node.py npm install`."""

import os
import sys

from turngate.isolation.programs import programs

os.environ["PATH"] = f"{programs(['nodejs ==24.16.0'])}{os.pathsep}{os.environ['PATH']}"
os.execvp(sys.argv[1], sys.argv[1:])
