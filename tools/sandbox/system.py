"""What a command sees of the machine, as bubblewrap's arguments."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...contracts.config import SandboxConfig
from ...contracts.errors import SetupError
from ...isolation.programs import cache_dir, programs
from .keeper.wire import BASE, FOLDER, GROUPS, HOME, HOSTS, SCRATCH, SCRIPT, USERS

# Programs and their data. Applications are often put in /usr/src or /usr/local/etc, which are left out.
_PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
_SYSTEM = [f"{home}{part}" for home in ("", "usr/", "usr/local/") for part in _PARTS]
_SYSTEM += ["etc/alternatives", "etc/fonts", "etc/ld.so.cache", "etc/mime.types", "etc/os-release"]
_CERTIFICATES = ["etc/ssl/certs", "etc/ssl/cert.pem", "etc/pki/tls/certs", "etc/pki/ca-trust"]
_NAME_LOOKUP = ["/etc/resolv.conf", "/etc/hosts"]
# A root folder's own are not used.
_REPLACED = ("dev", "proc", "run", "sys", "tmp", "etc", HOME[1:])
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ISOLATION = "--unshare-all --unshare-user --disable-userns --new-session --die-with-parent"
_COMMAND = "/run/command"


def arguments(name: str, config: SandboxConfig, config_folder: Path) -> list[str]:
    """This may install packages. Raises SetupError."""
    root = (config_folder / config.root).resolve() if config.root else Path("/")
    if not root.is_dir():
        raise SetupError(f"sandboxes.{name}.root: {root} is not a folder")
    # Debian keeps a part of Java itself there.
    java = [f"etc/{path.name}" for path in root.glob("etc/java-*")]
    shown = _all_of(root) if config.root else _SYSTEM + java + _CERTIFICATES * config.network
    words = [*_ISOLATION.split(), "--hostname", "sandbox", *_read_only(root, shown)]
    if any(config_folder.is_relative_to(root / path) for path in shown):
        hidden = str("/" / config_folder.relative_to(root))
        words += ["--tmpfs", hidden, "--remount-ro", hidden]
    if config.network:
        words += [
            "--share-net",
            *(w for file in _NAME_LOOKUP for w in ("--ro-bind-try", file, file)),
        ]
    else:
        words += ["--ro-bind", HOSTS, "/etc/hosts"]
    words += ["--proc", "/proc", "--dev", "/dev", "--bind", f"{SCRATCH}/shm", "/dev/shm"]
    words += ["--bind", f"{SCRATCH}/tmp", "/tmp"]
    path = _PATH
    if config.packages:
        if any(cache_dir().is_relative_to(place) for place in (HOME, BASE)):
            raise SetupError(
                f"sandboxes.{name}.packages: a sandbox has its own {HOME} and {BASE}, "
                "so set TURNGATE_CACHE_DIR to a folder outside them"
            )
        packages = programs(config.packages)
        # This follows the mount of /tmp, which would hide packages that are there.
        words += ["--ro-bind", str(packages.parent), str(packages.parent)]
        path = f"{packages}:{path}"
    words += ["--bind", FOLDER, HOME, "--chdir", HOME]
    for source, place in ((SCRIPT, _COMMAND), (USERS, "/etc/passwd"), (GROUPS, "/etc/group")):
        words += ["--ro-bind", source, place]
    usual = {"PATH": path, "HOME": HOME, "LANG": "C.UTF-8", "XDG_CACHE_HOME": "/tmp/cache"}
    for variable, value in (usual | config.env).items():
        words += ["--setenv", variable, value]
    shell = "/bin/bash" if os.path.lexists(root / "bin/bash") else "/bin/sh"
    # Otherwise these two would be file systems in memory, of any size.
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", shell, _COMMAND]


def _all_of(root: Path) -> list[str]:
    own = ("passwd", "group", *(Path(file).name for file in _NAME_LOOKUP))
    settings = [f"etc/{path.name}" for path in root.glob("etc/*") if path.name not in own]
    return [path.name for path in root.iterdir() if path.name not in _REPLACED] + settings


def _read_only(root: Path, paths: list[str]) -> Iterator[str]:
    """A link stays a link, so that one in a root folder cannot bring in a folder of the host."""
    for path in paths:
        if (source := root / path).is_symlink():
            yield from ("--symlink", os.readlink(source), f"/{path}")
        elif source.exists():
            yield from ("--ro-bind", str(source), f"/{path}")
