"""The wheel, and the API's contract."""

import subprocess
import zipfile

from support.deployment import TESTS
from support.packaging import ROOT, build_wheel, copy_of_the_source
from turngate.isolation.programs import programs


def test_the_api_is_lint_free_and_breaks_nothing_in_its_baseline():
    """To move the baseline at a release: `buf build contracts/proto -o tests/api_baseline.binpb`."""
    buf, protos = programs(["buf ==1.66.0"]) / "buf", ROOT / "contracts" / "proto"
    subprocess.run([buf, "lint", protos], check=True)
    subprocess.run([buf, "breaking", protos, "--against", TESTS / "api_baseline.binpb"], check=True)


def test_the_wheel_has_every_module(tmp_path):
    """`make installs` goes on to use it."""
    source = copy_of_the_source(tmp_path)
    wanted = {
        f"turngate/{path.relative_to(source)}"
        for kind in ("py", "pyi", "sql", "proto")
        for path in source.rglob(f"*.{kind}")
    }
    with zipfile.ZipFile(build_wheel(source)) as wheel:
        assert wanted <= set(wheel.namelist())
