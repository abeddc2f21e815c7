"""Pinned programs from conda-forge, installed once into a cache."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..contracts.errors import SetupError
from ..contracts.text import one_line

STACK = ("postgresql ==17.10", "temporalio-cli ==1.7.0", "seaweedfs ==4.18")
BUBBLEWRAP = ("bubblewrap ==0.11.1",)


def cache_dir() -> Path:
    if given := os.environ.get("TURNGATE_CACHE_DIR"):
        return Path(given).resolve()
    # Root runs Postgres as `nobody`, who cannot enter root's home.
    if os.geteuid() == 0:
        return Path("/var/cache/turngate")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "turngate"


def programs(specs: Sequence[str] = STACK) -> Path:
    """The `bin` folder that has these packages' programs."""
    cache = cache_dir()
    prefix = cache / hashlib.sha256(" ".join(specs).encode()).hexdigest()[:12]
    is_complete = prefix / ".complete"
    if is_complete.exists():
        return prefix / "bin"
    usual_mask = os.umask(0o022)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not is_complete.exists():
                print(
                    f"Installing {', '.join(specs)} from conda-forge into {prefix}", file=sys.stderr
                )
                shutil.rmtree(prefix, ignore_errors=True)
                # The caller may already be inside an event loop.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(asyncio.run, _install(specs, prefix, cache)).result()
                is_complete.touch()
    except Exception as error:
        raise SetupError(
            f"cannot install into {cache} (TURNGATE_CACHE_DIR): {one_line(str(error))}"
        ) from None
    finally:
        os.umask(usual_mask)
    return prefix / "bin"


async def _install(specs: Sequence[str], prefix: Path, cache: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=cache / "index")
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], specs, gateway, virtual_packages=machine)
    megabytes = sum(package.size or 0 for package in packages) // 10**6
    print(f"Fetching {len(packages)} packages, {megabytes} MB", file=sys.stderr)
    await rattler.install(packages, prefix, cache / "packages", show_progress=sys.stderr.isatty())
    print("Installed.", file=sys.stderr)
