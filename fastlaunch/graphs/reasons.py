"""Why a call cannot be replayed, and where in the user's code."""

import contextlib
import functools
import inspect
import os
import sys
import sysconfig
import types
from typing import Any

from fastlaunch import errors

Place = tuple[str, int]  # a file and a line

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Refusal(Exception):
    """`may_pass` says that the next call may not meet the same obstacle, as when a cache is filled."""

    def __init__(self, cause: str, place: Place | None = None, *, may_pass: bool = False) -> None:
        self.cause, self.place, self.may_pass = cause, place, may_pass

    def __str__(self) -> str:
        return self.cause if self.place is None else f"{self.cause} ({self.place[0]}:{self.place[1]})"

    def inside(self, function: str | None) -> "Refusal":
        """As it should be put if it arose in a library's function that the user's code called."""
        if function is None or function.startswith("torch.nn.modules.module.") or self.place is not None:
            return self
        return Refusal(f"{self.cause}, inside {function}", may_pass=self.may_pass)


class ReachesNativeClass(Refusal):
    def inside(self, function: str | None) -> Refusal:
        """The class is then some detail of that library's, whose name would not help."""
        return self if function is None else Refusal(f"it calls {function}, which can reach native code")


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


def at_caller(cause: str) -> str:
    return str(Refusal(cause, place_of(sys._getframe())))


def library_function_of(frame: types.FrameType | None, outermost: types.CodeType) -> str | None:
    """The function of torch, Triton or Python that the user's code has called, if the frame is inside of one."""
    name = None
    while frame is not None and frame.f_code is not outermost and (package := package_of(frame.f_code.co_filename)):
        if package != "fastlaunch":
            function = getattr(frame.f_code, "co_qualname", frame.f_code.co_name).partition(".<locals>")[0]
            name = f"{frame.f_globals.get('__name__')}.{function}"
        frame = frame.f_back
    return name


def name_of_argument(function: Any, argument: int | str) -> str:
    """`argument` is its position or its keyword."""
    if isinstance(argument, str):
        return argument
    with contextlib.suppress(TypeError, ValueError, IndexError):
        parameter = list(inspect.signature(function).parameters.values())[argument]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            return parameter.name
    return f"args[{argument}]"


def describe_error(error: BaseException) -> str:
    return errors.summary(error, 200)
