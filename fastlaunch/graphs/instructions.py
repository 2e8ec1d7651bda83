"""Has the interpreter report the instructions of the frames that are followed."""

import collections
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator

from fastlaunch import _launch

if sys.version_info >= (3, 12):
    _TOOLS = (4, 3)  # the ids that Python has given to no kind of tool
    _lock = threading.Lock()
    _followers: collections.Counter[int] = collections.Counter()  # by the id of each code object

    def _tool() -> int:
        for tool in _TOOLS:
            if sys.monitoring.get_tool(tool) is None:
                sys.monitoring.use_tool_id(tool, "fastlaunch")
                sys.monitoring.register_callback(tool, sys.monitoring.events.INSTRUCTION, _launch.on_instruction)
            if sys.monitoring.get_tool(tool) == "fastlaunch":
                return tool
        raise RuntimeError("sys.monitoring has no tool id left")

    def _count(code: types.CodeType, change: int) -> None:
        with _lock:
            _followers[id(code)] += change
            sys.monitoring.set_local_events(
                _tool(), code, sys.monitoring.events.INSTRUCTION * (_followers[id(code)] > 0)
            )
            if not _followers[id(code)]:
                del _followers[id(code)]

    @contextlib.contextmanager
    def reporting() -> Iterator[Callable[[types.FrameType], None]]:
        """Gives what to call with each frame as it begins."""
        followed: dict[int, types.CodeType] = {}

        def follow(frame: types.FrameType) -> None:
            if id(frame.f_code) not in followed:
                _count(followed.setdefault(id(frame.f_code), frame.f_code), 1)

        try:
            yield follow
        finally:
            for code in followed.values():
                _count(code, -1)

else:

    @contextlib.contextmanager
    def reporting() -> Iterator[Callable[[types.FrameType], None]]:
        yield lambda frame: setattr(frame, "f_trace_opcodes", True)
