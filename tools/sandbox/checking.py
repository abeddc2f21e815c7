"""Finding out whether a sandbox works, before any turn needs it."""

from contextlib import closing

from ...contracts.errors import SetupError
from ...contracts.text import one_line
from .folder import Backend, FolderLost

_NAMESPACES = (
    "it needs unprivileged user namespaces: on a host, raise user.max_user_namespaces and set "
    "kernel.apparmor_restrict_unprivileged_userns=0; in a container, see docs/sandbox.md"
)
_FILES = (
    "it needs bubblewrap 0.8 or later and a shell, and the worker's user, or `nobody` in place of root, "
    "must be able to read them and any `root`"
)


async def check(name: str, backend: Backend) -> str:
    """Raises SetupError, saying why commands cannot be isolated, and how to mend that."""
    try:
        with closing(await backend.open(0, 0)) as folder:
            finished = await folder.run("true")
        if not (finished.exit_code or finished.passed):
            return "a command runs in isolation"
        problem = finished.passed and f"its limit of {finished.passed} is too low"
        problem = problem or finished.output.decode(errors="replace")
    except FolderLost as error:
        problem = str(error)
    is_kernels = any(words in problem for words in ("namespace", "not permitted", "mount"))
    fix = _NAMESPACES if is_kernels else _FILES
    raise SetupError(f"sandboxes.{name}: no command can run ({one_line(problem, 300)}); {fix}")
