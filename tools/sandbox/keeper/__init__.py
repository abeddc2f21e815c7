"""The program that keeps one session's working folder, and runs its commands in bubblewrap.

A keeper is an unprivileged process with namespaces of its own. The folder is a file system in memory
that only the keeper has mounted, so the kernel bounds its size, and it vanishes with the keeper. The
keeper is also process 1 to its commands, so they cannot outlive it. It ends when the worker's pipe closes.

It starts for every folder, so it uses only the standard library and this package. It loads all of that
at once, because the user that it becomes may be unable to read Python's own files.
"""
