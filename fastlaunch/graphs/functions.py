"""`FunctionGraph`: when to record a call, when to build its CUDA graph, and when to give up."""

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fastlaunch import _launch, counting, dropin, torch_private
from fastlaunch._launch import Executable, Replayer, Site
from fastlaunch.gpu import api, device
from fastlaunch.graphs import lifetimes, plain, watcher
from fastlaunch.graphs.executables import Executables
from fastlaunch.graphs.reasons import Refusal, at_caller, name_of_argument
from fastlaunch.graphs.recorder import Recorder, Recording
from fastlaunch.torch_private import internals

COST = 32
"""Of a recording, or of a second CUDA graph of one, in credit. A replay earns one, and a plain call far less."""
_RECORDINGS_PER_SITE = 8
_NEVER = 1 << 62
TOO_MANY = "its arguments or outside tensors keep changing"


@plain.Graph.register
class FunctionGraph(Replayer, plain.LikeItsFunction):
    # The dict is for the user's attributes, which recordings follow.
    __slots__ = ("__dict__", "__weakref__", "_executables", "_full_credit", "_of_instances", "_settings", "_sums_seen")
    _attempts = 3
    """Recordings in a row that no later call fits, before a site is given up."""
    _first_pause = 32
    """Calls before such a site is tried again. Each pause is eight times the last."""
    _belongs_to_module = False
    """If so, the collector can free a module along with the recordings that hold it."""

    def __init__(
        self,
        function: Callable[..., Any],
        strict: bool,
        max_recordings: int,
        *,
        name: str | None = None,
        warm_ups: int = 1,
        strangers: int | None = None,
        executables: Executables | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.stats_name = name or plain.stats_name_of(function)
        self._settings = function, strict, max_recordings
        self._executables = executables or Executables()
        self._of_instances: dict[int, FunctionGraph] = {}
        self._sums_seen: collections.deque[Any] = collections.deque(maxlen=_RECORDINGS_PER_SITE)
        counting.graph_names.add(self.stats_name)
        warm_ups = max(warm_ups, 3 * counting.is_timing)
        super().__init__(function, counting.counters_for(self), strict, warm_ups, strangers or max_recordings)
        self.credit = self._full_credit = 2.0 * COST * max_recordings

    def __reduce__(self) -> str | tuple[Any, ...]:
        return plain.global_name_of(self) or (FunctionGraph, self._settings)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, each instance gets a graph of its own, which does not keep it alive."""
        if internals.is_under_dynamo() and self._binds(instance):
            return functools.partial(self.__wrapped__, instance)
        key, graphs = id(instance), self._of_instances
        if key not in graphs and not self._binds(instance):
            return self
        if key not in graphs and type(instance).__weakrefoffset__:
            weakref.finalize(instance, graphs.pop, key, None).atexit = False
            graphs[key] = FunctionGraph(*self._settings, executables=self._executables)
            graphs[key].__dict__ = vars(self)
        return types.MethodType(graphs.get(key, self), instance)

    @property
    def recordings(self) -> int:
        """How many are kept."""
        return len(self._kept())

    def release(self) -> None:
        """Drop every recording, and give its memory back."""
        self._forget()
        self.credit = self._full_credit
        for graph in list(self._of_instances.values()):
            graph.release()
        self._executables.give_back()

    def _kept(self) -> list[tuple[Site, Any]]:
        return [(site, recording) for site in self._sites() for recording in site.recordings]

    def _refuse(self, reason: str) -> NoReturn:
        plain.refuse(self.stats_name, reason)

    def _describe_strangers(self, changing: list[int | str]) -> str:
        names = ", ".join(name_of_argument(self._settings[0], argument) for argument in changing)
        return at_caller("the shapes or values of its arguments keep changing" + f": {names}" * bool(names))

    def _suspend_modes(self) -> tuple[int, Callable[[], None]]:
        default = internals.default_device_of(internals.function_modes())
        suspension = contextlib.ExitStack()
        suspension.enter_context(internals.without_torch_function())
        return 1 + abs(hash(str(default))) // 2, suspension.close

    def _spend(self) -> bool:
        self.credit = min(self.credit, self._full_credit)
        affordable = self.credit >= COST
        self.credit -= COST * affordable
        return affordable

    def _pause(self, site: Site, reason: str, calls: int) -> None:
        site.reason, site.wait = reason, calls

    def _give_up(self, site: Site, reason: str) -> None:
        site.recordings = [recording for recording in site.recordings if recording.used_at]
        site.pauses += 1
        self._pause(site, reason, self._first_pause * 8 ** min(site.pauses - 1, 8))
        site.failures = self._attempts - 1

    def _record(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if reason := why_not_now():
            self._pause(site, reason, self._first_pause)
        elif site.failures >= self._attempts and site.recordings:
            self._give_up(site, site.recordings[0].what_changed())
        elif not self._spend():
            self._pause(site, at_caller(TOO_MANY), self._first_pause)
        else:
            with dropin.temporarily():
                if status := dropin.status():
                    return self._record_call(site, args, kwargs)
            self._pause(site, f"fastlaunch is {status}", _NEVER)
        return self._call_plainly(site, args, kwargs)

    def _record_call(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site.failures += 1
        site.reason, site.wait = None, _NEVER  # meanwhile, other threads call plainly
        try:
            with contextlib.closing(Recorder(self._settings[0], args, kwargs, self._sums_seen)) as recorder:
                result = recorder.call()
                outcome = recorder.recording(result)
        except BaseException:
            site.wait = self._first_pause * (site.failures >= self._attempts)
            self.counters.misses += 1
            raise
        site.wait = 0
        if isinstance(outcome, Recording):
            self.counters.misses += 1
            self._keep(site, outcome)
        elif outcome.may_pass and site.failures < self._attempts:
            self.counters.misses += 1
        else:
            self._give_up(site, str(outcome))
            self.counters.leave(str(outcome))
        return result

    def _keep(self, site: Site, recording: Recording) -> None:
        site.recordings = [other for other in site.recordings if not other.is_outdated()]
        kept = self._kept()
        if len(kept) >= self._settings[2]:
            other, oldest = min(kept, key=lambda pair: max(pair[1].used_at, pair[1].made_at))
            other.recordings = [each for each in other.recordings if each is not oldest]
        by_use = sorted(site.recordings, key=lambda each: -max(each.used_at, each.made_at))
        site.recordings = [recording, *by_use[: _RECORDINGS_PER_SITE - 1]]
        if recording.holds_module and not self._belongs_to_module:
            lifetimes.before_full_collection(self._let_go_of_modules)

    def _let_go_of_modules(self) -> None:
        """Only then can the collector tell whether they are garbage. A call with one that is not is recorded again."""
        for site in self._sites():
            site.recordings = [recording for recording in site.recordings if not recording.holds_module]

    def _build(
        self, site: Site, recording: Recording, inputs: tuple[Any, ...], addresses: Sequence[int], stream: int
    ) -> Executable | str:
        if any(executable.stream == stream for executable in recording.executables) and not self._spend():
            return at_caller(TOO_MANY)
        try:
            return self._executables.build(recording, inputs, addresses, stream, at_any_cost=self._settings[1])
        except Refusal as refusal:
            site.recordings = [other for other in site.recordings if other is not recording]
            self._give_up(site, str(refusal))
            return str(refusal)


def why_not_now() -> str | None:
    """Whether anything rules a recording out, whatever the call."""
    if reason := internals.why_not_now() or watcher.why_unsupported():
        return reason
    torch = torch_private.imported()
    if torch.version.hip is not None:
        return "torch is built for AMD GPUs"
    is_connected = _launch.connected_vendor() == _launch.Vendor.NVIDIA
    if not torch.cuda.is_initialized() and not (torch_private.with_cuda() is None and is_connected):
        return "torch has not used CUDA"
    api.start()
    device.current()
    if _launch.has_hooks():
        return "Triton has launch hooks"
    return "the stream is already capturing" if device.is_capturing(_launch.get_stream()) else None
