"""Holds the hook through which `jb.main()` transfers control to a worker."""

from collections.abc import Callable

# A worker sets this before it runs the bench file as a script. None in any other process.
on_main: Callable[[], None] | None = None
