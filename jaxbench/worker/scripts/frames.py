"""Finds the line of the user's code that caused an event."""

from collections.abc import Iterator
from functools import cache
from types import FrameType

from jaxbench.worker.load.redirect import is_user_file

Site = tuple[str, int]  # a file and a line number


@cache
def is_user_source(file: str) -> bool:
    """Return whether `file` is user code, and not generated code such as "<timeit-src>"."""
    return not file.startswith("<") and is_user_file(file)


def iter_library_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, up to but excluding the first frame of user code."""
    while frame and not is_user_source(frame.f_code.co_filename):
        yield frame
        frame = frame.f_back


def find_user_frame(frame: FrameType | None) -> FrameType | None:
    library_frames = list(iter_library_frames(frame))
    return library_frames[-1].f_back if library_frames else frame


def find_user_site(frame: FrameType | None) -> Site:
    frame = find_user_frame(frame)
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
