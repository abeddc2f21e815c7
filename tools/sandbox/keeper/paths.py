"""Reading and writing the file that a model names. No command runs meanwhile, so nothing can move."""

import os
import stat

from .wire import HOME, FileProblem

_MOST_LINKS = 40


def resolve(given: str) -> str:
    """The path within the folder, with every link followed, as long as none leads out."""
    if "\0" in given:
        raise FileProblem("a path cannot have a NUL character")
    found: list[str] = []
    left, links = _steps(given, found), 0
    while left:
        if (name := left.pop()) == "..":
            if not found:
                raise FileProblem(f"it is outside the working folder, {HOME}")
            found.pop()
        elif not os.path.islink(path := "/".join([*found, name])):
            found.append(name)
        elif (links := links + 1) > _MOST_LINKS:
            raise FileProblem("it has too many levels of links")
        else:
            left += _steps(os.readlink(path), found)
    return "/".join(found) or "."


def _steps(path: str, found: list[str]) -> list[str]:
    """Its names, with the first at the end. An absolute path starts again from the folder."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/"):
        if names[:1] != [HOME[1:]]:
            raise FileProblem(f"it is outside the working folder, {HOME}")
        found.clear()
        del names[0]
    return names[::-1]


def _require_file(path: str) -> int:
    """Its size. Opening a pipe would block."""
    found = os.lstat(path)
    if not stat.S_ISREG(found.st_mode):
        raise FileProblem("it is a folder" if stat.S_ISDIR(found.st_mode) else "it is not a file")
    return found.st_size


def locate(given: str) -> tuple[str, int]:
    """A file's resolved path and its size."""
    try:
        return (path := resolve(given)), _require_file(path)
    except OSError as error:
        raise FileProblem(error.strerror) from None


def write(given: str, data: bytes, replaces_link: bool) -> None:
    """A file that exists keeps its mode. Missing folders are made."""
    try:
        if replaces_link and os.path.islink(given):
            os.unlink(given)
        if os.path.lexists(path := resolve(given)):
            _require_file(path)
        for end, character in enumerate(path):
            if character == "/" and not os.path.lexists(path[:end]):
                os.mkdir(path[:end])
        with open(path, "wb") as file:
            file.write(data)
    except OSError as error:
        raise FileProblem(error.strerror) from None
