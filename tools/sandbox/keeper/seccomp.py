"""The system calls that a command may not make. They fail as if the kernel lacked them."""

import errno
import os
import struct

# Their numbers on x86-64 and on Arm.
_REFUSED = {
    # These hold memory that no process's figures show.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    # Few programs need these, and many attacks on the kernel do.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
# For each machine: its place in those pairs, and the kernel's code for its calling convention.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _CONVENTION = 0, 4
_ALLOW, _REFUSE = 0x7FFF0000, 0x50000 | errno.ENOSYS
# From here on are the calls of x32, which would be a second way to the refused ones.
_X32 = 0x40000000


def program() -> bytes:
    """In classic BPF: an operation, how far to jump if true and if false, and a value."""
    if (machine := os.uname().machine) not in _MACHINES:
        raise OSError(f"sandboxes need an x86-64 or Arm machine, and this is {machine}")
    place, convention = _MACHINES[machine]
    refuse = (_RETURN, 0, 0, _REFUSE)
    steps = [(_LOAD, 0, 0, _CONVENTION), (_IF_EQUAL, 1, 0, convention), refuse]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), refuse]
    for numbers in _REFUSED.values():
        steps += [(_IF_EQUAL, 0, 1, numbers[place]), refuse]
    return b"".join(struct.pack("=HBBI", *step) for step in [*steps, (_RETURN, 0, 0, _ALLOW)])
