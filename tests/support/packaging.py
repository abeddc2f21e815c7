"""The project as its users get it."""

import shutil
import subprocess
import sys

from .deployment import TESTS

ROOT = TESTS.parent
NOT_SHIPPED = ("tests", "bench", "docs", "examples", "infra", "scripts", "build")


def copy_of_the_source(folder):
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", *NOT_SHIPPED)
    return shutil.copytree(ROOT, folder / "source", ignore=left_out)


def build_wheel(source):
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True)
    return next(source.glob("dist/*.whl"))
