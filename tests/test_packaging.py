"""The wheel, and the API's contract."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

from support.deployment import TESTS, clean_environ
from turngate.testing import Simulator
from turngate.testing.install import programs
from turngate.testing.processes import Process
from turngate.testing.stack import read_env

ROOT = TESTS.parent
NOT_SHIPPED = ("tests", "bench", "docs", "examples", "infra", "scripts", "build")


def test_the_api_is_lint_free_and_breaks_nothing_in_its_baseline():
    """To move the baseline at a release: `buf build contracts/proto -o tests/api_baseline.binpb`."""
    buf, protos = programs(["buf ==1.66.0"]) / "buf", ROOT / "contracts" / "proto"
    subprocess.run([buf, "lint", protos], check=True)
    subprocess.run([buf, "breaking", protos, "--against", TESTS / "api_baseline.binpb"], check=True)


def test_the_wheel_has_every_module_and_runs_a_turn_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", *NOT_SHIPPED)
    )
    wanted = {
        f"turngate/{p.relative_to(source)}"
        for kind in ("py", "pyi", "sql", "proto")
        for p in source.rglob(f"*.{kind}")
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wanted <= set(wheel.namelist())
        wheel.extractall(tmp_path / "installed")
    # Without `site`, the checkout's editable install is out of reach, and only its dependencies are not.
    env = clean_environ() | {
        "PYTHONPATH": f"{tmp_path / 'installed'}:{sysconfig.get_path('purelib')}"
    }
    turngate, ready = [sys.executable, "-S", "-m", "turngate"], tmp_path / ".turngate" / "env"
    with Simulator("From the wheel") as simulator:
        (tmp_path / "my.toml").write_text(simulator.config())
        listen = {"TURNGATE_LISTEN": "127.0.0.1:0"}
        dev = Process(
            "dev",
            [*turngate, "dev", "--config", "my.toml"],
            tmp_path / "log",
            ready.exists,
            env | listen,
            options={"cwd": tmp_path},
        )
        try:
            dev.start()
            said = subprocess.check_output(
                [*turngate, "run", "hi"], env=env | read_env(ready), cwd=tmp_path
            )
        finally:
            status = dev.stop()
    assert (said, status) == (b"From the wheel\n", 0)
