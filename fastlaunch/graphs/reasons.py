"""Why a call cannot be replayed, and where in the user's code."""

import functools
import os
import sys
import sysconfig
import types

from fastlaunch import errors

Place = tuple[str, int]  # a file and a line

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Refusal(Exception):
    """`may_pass` says that the next call may not meet the same obstacle, as when a cache is filled."""

    def __init__(self, cause: str, place: Place | None = None, *, may_pass: bool = False) -> None:
        self.cause, self.place, self.may_pass = cause, place, may_pass

    def __str__(self) -> str:
        return self.cause if self.place is None else f"{self.cause} ({self.place[0]}:{self.place[1]})"


@functools.cache
def package_of(filename: str) -> str | None:
    """ "torch", "triton", "fastlaunch" or "python" for the code of those; else None."""
    for name in ("torch", "triton", "fastlaunch"):
        if filename.startswith(os.path.dirname(sys.modules[name].__file__ or "") + os.sep):
            return name
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return "python" if is_standard or filename.startswith("<frozen ") else None


def place_of(frame: types.FrameType | None) -> Place | None:
    """The nearest frame that is the user's, or a library's that they chose."""
    while frame is not None and package_of(frame.f_code.co_filename) is not None:
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def describe_error(error: BaseException) -> str:
    return errors.summary(error, 200)
