"""Giving up privileges, and making the keeper's own users, mounts and processes."""

import ctypes
import os
import signal

from .wire import BASE, FOLDER, GROUPS, HOME, HOSTS, USER_ID, USERS

_libc = ctypes.CDLL(None, use_errno=True)
_NOBODY = 65534
_NEW_MOUNTS, _NEW_USERS, _NEW_PROCESSES = 0x20000, 0x10000000, 0x20000000
_NO_SETUID, _NO_DEVICES, _NO_EXEC, _STRICT_ATIME = 2, 4, 8, 1 << 24
_RECURSIVE, _PRIVATE = 1 << 14, 1 << 18
_SET_PARENT_DEATH_SIGNAL, _SET_DUMPABLE = 1, 4
_DETACH = 2
_PIDFD_OPEN = 434


def _check(result: int, doing: str) -> None:
    if result:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {doing}: {os.strerror(number)}")


def _mount(kind: str, path: str, flags: int, options: str = "") -> None:
    source = kind.encode()
    result = _libc.mount(source, path.encode(), source, ctypes.c_ulong(flags), options.encode())
    _check(result, f"mount {kind or path}")


def _write(path: str, text: str) -> None:
    with open(path, "wb") as file:
        file.write(text.encode())


def mount_memory(path: str, size_bytes: int, files: int) -> None:
    """Access times are kept, because a write through a memory map may change no other."""
    options = f"size={size_bytes},nr_inodes={files},mode=755"
    _mount("tmpfs", path, _NO_SETUID | _NO_DEVICES | _STRICT_ATIME, options)


def unmount(path: str) -> None:
    _check(_libc.umount2(path.encode(), _DETACH), "unmount tmpfs")


def descriptor_of(process: int) -> int:
    """It becomes readable when the process ends. Conda's builds of Python lack `os.pidfd_open`."""
    descriptor: int = _libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, process, 0)))
    _check(descriptor < 0, "watch a process")
    return descriptor


def enter() -> None:
    """Returns in a child, which is process 1. It can read and write its files whatever their modes."""
    os.chdir("/")
    # When the machine runs out of memory, the kernel should end a sandbox and not the worker.
    _write("/proc/self/oom_score_adj", "1000")
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
        # A change of user leaves the files under /proc/self to root.
        _libc.prctl(_SET_DUMPABLE, 1, 0, 0, 0)
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(_NEW_USERS | _NEW_MOUNTS | _NEW_PROCESSES), "make a user namespace")
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{USER_ID} {user} 1")
    _write("/proc/self/gid_map", f"{USER_ID} {group} 1")
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)
    _mount("", "/", _RECURSIVE | _PRIVATE)
    _mount("proc", "/proc", _NO_SETUID | _NO_DEVICES | _NO_EXEC)
    mount_memory(BASE, 2**24, 16)
    os.umask(0o022)
    os.mkdir(FOLDER)
    _write(USERS, f"agent:x:{USER_ID}:{USER_ID}::{HOME}:/bin/sh\n")
    _write(GROUPS, f"agent:x:{USER_ID}:\n")
    _write(HOSTS, "127.0.0.1 localhost sandbox\n::1 localhost\n")
