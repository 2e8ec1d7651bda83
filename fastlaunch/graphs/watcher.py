"""Follows one real call: its Python goes to the State, and its GPU work to the Trace. The call is not changed."""

import builtins
import collections
import functools
import gc
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fastlaunch import _launch
from fastlaunch._launch import ABSENT, EventSource, Packed
from fastlaunch.graphs import bytecode, instructions, modules, natives
from fastlaunch.graphs.bytecode import Access, Kind, Use
from fastlaunch.graphs.reasons import (
    Refusal,
    describe_error,
    library_function_of,
    package_of,
    place_of,
)
from fastlaunch.graphs.state import State
from fastlaunch.graphs.trace import Trace
from fastlaunch.torch_private import flags as torch_flags
from fastlaunch.torch_private import internals

FOLLOWED: set[types.CodeType] = set(modules.FOLLOWED_CODE)
"""Code of fastlaunch's that is followed like the user's."""
_REAL_BUILTINS = {name: getattr(builtins, name) for name in bytecode.SPIED_BUILTINS}
# The core calls these to launch what cannot be replayed.
_COLD_PATHS = {
    "run": "a kernel is being tuned",
    "launch_foreign": "a kernel has a launcher that is not fastlaunch's",
    "call_pre_run_hooks": "a kernel has pre-run hooks",
}
# These change or read what no guard covers. The rest of fastlaunch serves a launch, and need not be followed.
_PUBLIC_FILES = ("dropin.py", "counting.py", "gate.py")
_PUBLIC_FUNCTIONS = ("prepare", "load_module", "close", "__exit__", "release", "read", "write", "graph")


class _Mode(TorchFunctionMode):
    def __init__(self, watcher: "Watcher") -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        watcher, kwargs = self._watcher, kwargs or {}
        call = _launch.call_untraced(watcher.guarded, watcher.before_operator, function, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException:
            watcher.refuse(Refusal("one of torch's functions raises"))
            raise
        replaced = _launch.call_untraced(
            watcher.guarded, watcher.after_operator, call, function, args, kwargs, result, sys._getframe(1)
        )
        return result if replaced is None else replaced


def _spy(watcher: "Watcher", name: str) -> Callable[..., Any]:
    def spy(*args: Any) -> Any:
        if get_ident() == thread:  # another thread can load it too, in the moment that it is in place
            _launch.call_untraced(watcher.guarded, watcher.spied, name, args, sys._getframe(1).f_code)
        return real(*args) if args or name != "vars" else sys._getframe(1).f_locals

    real, thread = _REAL_BUILTINS[name], get_ident()
    return spy


class Watcher(EventSource):
    def __init__(self, state: State, trace: Trace, on_refusal: Callable[[], None] = lambda: None) -> None:
        self.state, self.trace, self._on_refusal = state, trace, on_refusal
        self.refusal: Refusal | None = None
        self.flag_groups: set[str] = set()
        """The groups of torch's flags that the call has read."""
        self.asks_abstract_classes = self.warns = False
        self._mode, self._mode_depth = _Mode(self), 0
        self._to_do: dict[tuple[int, int], dict[int, Use]] = {}  # by the ids of the code and its globals
        self._known_code: dict[int, types.CodeType] = {}  # that has run, or is defined by code that has
        self._spies = {name: _spy(self, name) for name in _REAL_BUILTINS}
        self._spy_in_place: tuple[dict[str, Any], str] | None = None
        self._trusted = internals.trusted_code()
        # What the frames in progress are inside of, innermost last: "call", "trusted", "operator" or "custom".
        self._contexts = ["call"]
        self._unreported: Any = None  # an operator that has been called, and has not reached the mode yet
        self._custom_ran_python: list[bool] = []

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer_observer = _launch.observe(self._observe)
        self._push_mode()
        try:
            with instructions.reporting() as self._report_instructions:
                return self.run(function, args, kwargs)
        finally:
            self._remove_spy()
            while self._mode_depth:
                self._pop_mode()
            _launch.observe(outer_observer)
            if self.refusal is None and not self.is_complete:
                self.refusal = Refusal("the interpreter did not report all of the call", may_pass=True)
            del self._mode, self._spies  # which refer back to this

    def refuse(self, refusal: Refusal) -> None:
        if self.refusal is None:
            may_pass = refusal.may_pass or self.warns  # most warnings are shown only once
            self.refusal = Refusal(refusal.cause, refusal.place or place_of(sys._getframe()), may_pass=may_pass)
            _launch.observe(None)
            _launch.call_untraced(self._on_refusal)

    def guarded(self, method: Callable[..., Any], *args: Any) -> Any:
        """Nothing that goes wrong in the recording may reach the call."""
        if self.refusal is not None:
            return None
        try:
            with internals.without_torch_function():
                return method(*args)
        except Refusal as refusal:
            self.refuse(refusal.inside(library_function_of(sys._getframe(), Watcher.call.__code__)))
        except Exception as error:
            self.refuse(Refusal(f"recording it failed with {describe_error(error)}"))
        return None

    def _push_mode(self) -> None:
        internals.push_mode(self._mode)
        self._mode_depth += 1

    def _pop_mode(self) -> None:
        internals.pop_mode()
        self._mode_depth -= 1

    def _leave_if_refused(self) -> None:
        """Torch puts the mode back when an operator ends, so it can be taken away only outside of one."""
        if self.refusal is not None and self._contexts == ["call"] and not self.is_muted:
            self.stop()
            self._remove_spy()
            while self._mode_depth:
                self._pop_mode()

    # Frames

    def entered(self, frame: types.FrameType) -> Any:
        code = frame.f_code
        if code is _Mode.__torch_function__.__code__:
            self._contexts.append("operator")
            return None, self._contexts.pop
        if self._contexts[-1] == "operator" and internals.implements_operator(code):
            return False
        if self._contexts[-1] != "call" and package_of(code.co_filename) is not None:
            return None
        state = self.guarded(self._enter, frame)
        self._leave_if_refused()
        return state

    def _enter(self, frame: types.FrameType) -> Any:
        code, context = frame.f_code, self._contexts[-1]
        if context == "custom":
            return self._enter_custom_operator(frame)
        if context != "call":
            raise Refusal(f"torch calls back into {code.co_name}", (code.co_filename, frame.f_lineno))
        if code is inspect.signature.__code__:
            self.state.use_signature(frame.f_locals["obj"])
        if code in self._trusted or code is inspect.signature.__code__ or internals.tags_new_module(code):
            self._contexts.append("trusted")
            return None, self._contexts.pop
        package = package_of(code.co_filename)
        if code.co_filename == "<fastlaunch>" or code is self._spies["id"].__code__:
            return None
        if code in modules.PASSING_CODE:
            for name in ("_graph_original", "_graph_function", "forward"):
                self.state.use_attribute(name, None)
            return None
        if package == "fastlaunch" and code not in FOLLOWED:
            return _enter_own_code(code)
        if cause := internals.why_not_follow(code):
            raise Refusal(cause)
        is_reached = self.state.runs(code) or id(code) in self._known_code
        if not is_reached and (package is None or code.co_freevars not in ((), ("__class__",))):
            raise Refusal(f"{code.co_name} runs, which it was not seen to reach", may_pass=True)
        return self._follow(frame)

    def _follow(self, frame: types.FrameType) -> dict[int, Use]:
        code = frame.f_code
        key = id(code), id(frame.f_globals)
        if key not in self._to_do:
            self._to_do[key] = dict(bytecode.uses(code))
            self._known_code |= {id(found): found for found in (code, *code.co_consts) if type(found) is types.CodeType}
        self._report_instructions(frame)
        return self._to_do[key]

    def _enter_custom_operator(self, frame: types.FrameType) -> Any:
        """An operator that is written in Python is followed like any function. Its kernels become the steps."""
        if not self.state.runs(frame.f_code):
            for function in gc.get_referrers(frame.f_code):
                if type(function) is types.FunctionType:
                    self.state.add_root(function)
        self._custom_ran_python[-1] = True
        self._contexts.append("call")
        self._push_mode()

        def leave() -> None:
            self._contexts.pop()
            self._pop_mode()

        return self._follow(frame), leave

    # Instructions

    def reached(self, frame: types.FrameType, use: Use) -> None:
        self._remove_spy()
        to_do = self._to_do[id(frame.f_code), id(frame.f_globals)]
        if not any(map(_is_looked_at_each_time, use.accesses)):
            for offset in use.offsets:
                del to_do[offset]
        self.guarded(self._use, frame, use, to_do)
        self._leave_if_refused()

    def _use(self, frame: types.FrameType, use: Use, to_do: dict[int, Use]) -> None:
        state = self.state
        for access in use.accesses:
            if access.kind in (Kind.ATTRIBUTE, Kind.ADDITION):
                state.use_attribute(access.name, place_of(frame), only_adds=access.kind is Kind.ADDITION)
            elif access.kind in (Kind.GLOBAL, Kind.GLOBAL_ADDITION):
                self._use_global(frame, access, to_do)
            elif access.kind is Kind.STRING:
                state.use_string(access.name)
            elif access.kind is Kind.IMPORT:
                name = importlib.util.resolve_name("." * access.level + access.name, frame.f_globals.get("__package__"))
                state.reach(*(state.use_global(sys.modules, module, None) for module in (name, name.partition(".")[0])))
            elif access.kind is Kind.ALL_ATTRIBUTES:
                state.use_attribute(access.name, None)
                for variable in access.variables:
                    state.open(frame.f_locals.get(variable))
                if not access.variables:
                    state.open_everything()

    def _use_global(self, frame: types.FrameType, access: Access, to_do: dict[int, Use]) -> None:
        state, name, place = self.state, access.name, place_of(frame)
        value = state.use_global(frame.f_globals, name, place, only_adds=access.kind is Kind.GLOBAL_ADDITION)
        if value is ABSENT and bytecode.is_spied(access) and frame.f_builtins.get(name) is _REAL_BUILTINS[name]:
            if not access.is_called:  # the spy could get anywhere
                raise Refusal(f"it uses {name} other than by calling it")
            # Only this load sees the spy: it is taken away before the next instruction.
            frame.f_builtins[name], self._spy_in_place = self._spies[name], (frame.f_builtins, name)
        elif value is ABSENT:
            value = state.use_global(frame.f_builtins, name, place)
        # The attributes of a module that is named outright are known exactly, and concern no other object.
        for load in access.path:
            (attribute,) = load.accesses
            if (
                type(value) is not types.ModuleType
                or attribute.kind is not Kind.ATTRIBUTE
                or attribute.name not in vars(value)
            ):
                break
            value = state.use_global(vars(value), attribute.name, place)
            for offset in load.offsets:
                to_do.pop(offset, None)
        if type(value) is types.ModuleType:
            state.reach(value)

    def _remove_spy(self) -> None:
        if self._spy_in_place is not None:
            (namespace, name), self._spy_in_place = self._spy_in_place, None
            namespace[name] = _REAL_BUILTINS[name]

    def spied(self, function: str, args: tuple[Any, ...], caller: types.CodeType) -> None:
        subject = args[0] if args else None
        if function in ("getattr", "hasattr", "setattr", "delattr"):
            name = args[1] if len(args) > 1 else None
            if type(subject) is collections.OrderedDict and not hasattr(collections.OrderedDict, str(name)):
                raise Refusal(f"it calls {function}() on an OrderedDict")
            if caller is functools.update_wrapper.__code__ and str(name).startswith("__annotat"):
                return  # they are only copied, and reading the copy refuses the recording
            if name == "__dict__":
                self.state.open(subject)
            elif type(subject) is types.ModuleType and name in vars(subject):
                self.state.reach(self.state.use_global(vars(subject), name, place_of(sys._getframe())))
            elif isinstance(name, str) and not (name in self.state.names and name in self.state.read_names):
                self.state.use_attribute(name, place_of(sys._getframe()))
        elif function == "vars":
            self.state.open(subject)
        else:
            uses_address = function == "id" or type(subject).__hash__ in (object.__hash__, torch.Tensor.__hash__)
            if uses_address and not self.state.pin(subject):
                raise Refusal(f"it calls {function}() on an object that it has made")

    # Native calls

    def calling(self, frame: types.FrameType, function: Any) -> Callable[[], object] | None:
        if function.__name__ in torch_flags.MODE_QUERIES and self.refusal is None:
            # Torch's Python code takes other ways under a mode. It must take those of a plain call.
            self._pop_mode()
            return self._push_mode
        callback = self.guarded(self._check_native, function)
        self._leave_if_refused()
        return callback

    def _check_native(self, function: Any) -> Callable[[], None] | None:
        if natives.is_harmless_function(function):
            self.flag_groups |= torch_flags.flag_groups(function.__name__)
            self.asks_abstract_classes |= function.__module__ == "_abc"
            self.warns |= function.__module__ == "_warnings"
            if function.__name__ in ("format", "format_map") and isinstance(function.__self__, str):
                self.state.use_template(function.__self__)
            return None
        if not internals.is_operator(function):
            raise Refusal(f"it calls {natives.name_of(function)}, which is native code")
        self._unreported = function
        return self._check_reported

    def _check_reported(self) -> None:
        if self._unreported is not None:
            self.refuse(Refusal(f"it calls {natives.name_of(self._unreported)}, which torch does not report"))

    # GPU work

    def before_operator(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._unreported = None
        call = self.trace.begin(function, args, kwargs)
        if call.namespace != "aten":
            self._contexts[-1] = "custom"
            self._custom_ran_python.append(False)
        return call

    def after_operator(
        self, call: Any, function: Any, args: Any, kwargs: Any, result: Any, frame: types.FrameType
    ) -> Any:
        """None, or what to return in place of the result."""
        if call.namespace != "aten" and self._custom_ran_python.pop():
            return None
        if call.name == "data_ptr" and not self.is_muted and not _launch.is_reading():
            return self.trace.address(args[0], result, frame, self.refuse)
        self.trace.end(call, function, args, kwargs, result, frame)
        return None

    def _observe(self, packed: Packed) -> None:
        if self._contexts[-1] != "operator":  # which makes its launches again when it is captured
            _launch.call_untraced(self.guarded, self.trace.add_launch, packed)


def _is_looked_at_each_time(access: Access) -> bool:
    return bytecode.is_spied(access) or access.kind in (Kind.AFTER_SPIED_LOAD, Kind.ALL_ATTRIBUTES)


def _enter_own_code(code: types.CodeType) -> bool:
    if code.co_name in _COLD_PATHS and "triton_backend" in code.co_filename:
        raise Refusal(_COLD_PATHS[code.co_name], may_pass=code.co_name == "run")
    if (
        code.co_filename.endswith(_PUBLIC_FILES)
        or code.co_name in _PUBLIC_FUNCTIONS
        or (code.co_name == "load" and code.co_filename.endswith("loaded.py"))
    ):
        name = "a wait for the whole device" if code.co_filename.endswith("gate.py") else f"fastlaunch's {code.co_name}"
        raise Refusal(f"it calls {name}", may_pass=True)
    return False


@functools.cache
def why_unsupported() -> str | None:
    """Tries the interpreter's events and opcodes out on a function whose accesses are known."""
    source = "def probe(box):\n box.count += 1\n return getattr(box, 'SPIED'.lower(), abs(box.value)) or box.unused"
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    state, box = State(), type("Box", (), {"count": 0, "value": 1})()
    watcher = Watcher(state, Trace(torch.device("cpu"), 0, 0))
    state.reach(namespace["probe"], box)
    watcher.call(namespace["probe"], (box,), {})
    seen = [
        name in names for names in (state.names, state.read_names) for name in ("count", "value", "spied", "unused")
    ]
    if watcher.refusal is None and seen == [True, True, True, False, False, True, True, False]:
        return None
    return f"this Python does not report what a call does in the way that fastlaunch expects ({watcher.refusal})"
