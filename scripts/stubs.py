"""Generate contracts/v1 from the .proto files. With --check, fail if it is out of date."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CONTRACTS = Path(__file__).parent.parent / "contracts"


def generate() -> dict[str, str]:
    protos = sorted((CONTRACTS / "proto").rglob("*.proto"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as out:
        plugins = [f"--{name}_out={out}" for name in ("python", "grpc_python")]
        plugins += [f"--{name}_out=quiet:{out}" for name in ("mypy", "mypy_grpc")]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{CONTRACTS}/proto", *plugins, *protos],
            check=True,
            env={**os.environ, "PATH": path},
        )
        # The protobuf package is turngate.v1, but the modules live in turngate.contracts.v1.
        return {
            file.name: re.sub(
                r"\bturngate\.v1(?= import |\.\w+_pb2\b)", "turngate.contracts.v1", file.read_text()
            )
            for file in Path(out, "turngate", "v1").iterdir()
            if "_grpc" not in file.name or "_service" in file.name
        }


def main() -> None:
    wanted = generate()
    present = {file.name: file.read_text() for file in (CONTRACTS / "v1").glob("*_pb2*")}
    if "--check" in sys.argv:
        if wanted != present:
            sys.exit("contracts/v1 is out of date: run `make stubs`")
        return
    for name in present.keys() - wanted.keys():
        (CONTRACTS / "v1" / name).unlink()
    for name, text in wanted.items():
        (CONTRACTS / "v1" / name).write_text(text)


if __name__ == "__main__":
    main()
