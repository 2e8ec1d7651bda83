"""Makes one real call, and a recording of it if it can be replayed."""

import abc
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from fastlaunch import _launch, python_private, torch_private
from fastlaunch.graphs import autocast, changes, guards, kernels, lifetimes, natives, operators
from fastlaunch.graphs.finish import Finisher
from fastlaunch.graphs.memory import Memory, Region
from fastlaunch.graphs.reasons import Refusal, describe_error
from fastlaunch.graphs.state import LRU_CACHE, State
from fastlaunch.graphs.trace import Launch, Operator, Step, Trace, tensors_in
from fastlaunch.graphs.watcher import Watcher
from fastlaunch.torch_private import flags as torch_flags
from fastlaunch.torch_private import internals


class Recording(_launch.Replay):
    """What one call read and did. It holds none of the call's tensors."""

    steps: list[Step]
    memory: Memory
    device: Any
    is_random: bool
    moving: set[Region]
    """The inputs that are expected, or have been seen, to be elsewhere from call to call."""
    registers: list[guards.Register]
    places: dict[str, Any]
    cache_names: set[str]
    holds_module: bool
    """A class or a cached function that it holds leads to a module or an argument, as a parametrized class does."""

    def is_outdated(self) -> bool:
        """After a call that it did not fit: whether a cache has lost entries, which the recording keeps alive."""
        return self.failed >= 0 and self.registers[self.failed].path in self.cache_names

    def what_changed(self) -> str:
        """After a call that it did not fit."""
        if self.failed < 0:
            return "the device, or a flag of torch's or Triton's, keeps changing"
        register = self.registers[self.failed]
        return str(Refusal(f"{register.path or 'a global'} keeps changing", guards.place_of(register, self.places)))


def _time_of_other_threads() -> dict[int | None, float | None]:
    def spent(thread: threading.Thread) -> float | None:
        with contextlib.suppress(OSError):
            return time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))
        return None

    started = (thread for thread in threading.enumerate() if thread.ident and thread.is_alive())
    return {
        thread.ident: spent(thread)
        for thread in started
        if thread is not threading.current_thread() and type(thread).__name__ != "_DummyThread"
    }


class Recorder:
    """`sums_seen` is kept from one recording of a function to the next: what each added to which counters."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], sums_seen: deque[Any]
    ) -> None:
        self._sums_seen = sums_seen
        self._function, self._args, self._kwargs = function, args, kwargs
        self._index = _launch.get_device()
        # Without CUDA in torch, only the recording driver can launch, and it takes CPU tensors for device memory.
        self._device = torch.device("cuda", self._index) if torch_private.with_cuda() else torch.device("cpu")
        self._state, self._trace = State(), Trace(self._device, self._index, _launch.get_stream())
        self._pause = contextlib.ExitStack()
        self._watcher = Watcher(self._state, self._trace, self._stand_back)
        self._flags, self._modes = torch_flags.read_flags(), internals.read_modes()
        self._nesting = internals.autocast_nesting()
        self._random_state, self._other_threads = self._read_random_state(), _time_of_other_threads()

    def _read_random_state(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.default_generators[self._index].get_offset()
        return torch.default_generator.get_state().tolist()

    def call(self) -> Any:
        watcher = self._watcher
        watcher.guarded(self._state.reach, self._function, torch.Tensor, *self._args, *self._kwargs.values())
        if watcher.refusal is not None:
            return self._function(*self._args, **self._kwargs)
        with self._pause:
            self._pause.enter_context(lifetimes.collector_paused())
            return watcher.call(self._function, self._args, self._kwargs)

    def _stand_back(self) -> None:
        """The rest of a refused call frees objects as a plain call does."""
        self._state.forget()
        self._pause.close()

    def recording(self, result: Any) -> Recording | Refusal:
        """Directly after `call`."""
        with lifetimes.collector_paused():
            try:
                with internals.without_torch_function():
                    outcome = self._watcher.refusal or self._assemble(result)
            except Refusal as refusal:
                return Refusal(refusal.cause, refusal.place, may_pass=refusal.may_pass)  # without the traceback
            except Exception as error:
                return Refusal(f"recording it failed with {describe_error(error)}")
            return lifetimes.check_finalizers(self._state.forget) or outcome

    def close(self) -> None:
        """Let go of the user's objects now. A recorder's parts form cycles, which would wait for the collector."""
        self._state.forget()
        vars(self).clear()
        natives.forget_classes()

    def _assemble(self, result: Any) -> Recording:
        state, trace = self._state, self._trace
        if (
            self._flags != torch_flags.read_flags()
            or self._modes != internals.read_modes()
            or self._nesting != internals.autocast_nesting()
            or self._index != _launch.get_device()
        ):
            raise Refusal("it leaves one of torch's modes or flags changed", may_pass=True)
        state.check_natives()
        found = changes.find(state)
        compiler = self._compile_guards(found)
        found = [change for change in found if not isinstance(change, changes.Addition) or change.amount]
        self._check_origin(found, compiler)

        touched = [tensor for tensor, _, _ in state.tensors.values() if id(tensor) in trace.touched]
        memory = Memory(trace, touched)
        finisher = Finisher(state, compiler.register_of, memory)
        finisher.bump_versions(self._written_inputs(memory))
        launched = {id(kernel) for kernel in self._launched_kernels()}
        for tuner in state.tuners:
            if id(kernels.innermost(tuner)) in launched and id(tuner) in compiler.register_of:
                finisher.set_best_config(tuner)
        for change in found:
            finisher.repeat(change)
        finish = finisher.finish(result)

        checks, registers = compiler.finish()
        recording = Recording(
            checks,
            self._index,
            self._guarded_flags(),
            self._describe_inputs(memory, touched, compiler),
            [(region.size, region.is_written) for region in memory.inputs],
            finisher.allocations,
            [register.number for register in finisher.operands],
            finish,
            len(trace.steps),
            state.locks,
        )
        recording.moving = {
            region
            for region in memory.inputs
            if any(compiler.register_of[id(given.tensor)].is_passed for given in region.inputs)
        }
        memory.forget_tensors()
        recording.steps, recording.memory, recording.device, recording.registers = (
            trace.steps,
            memory,
            self._device,
            registers,
        )
        recording.cache_names = {cache.name for cache in state.caches}
        recording.is_random = self._random_state != self._read_random_state()
        recording.places = self._places()
        recording.holds_module = self._holds_module()
        return recording

    def _holds_module(self) -> bool:
        nodes = self._state.nodes.values()
        given = {id(value) for value in (*self._args, *self._kwargs.values())}
        owners = (node.value for node in nodes if node.attributes is not None and not node.is_constant)
        held = (node.value for node in nodes if node.is_constant and isinstance(node.value, type | LRU_CACHE))
        return lifetimes.leads_to(
            (value for value in held if not lifetimes.is_global(value)),
            {id(value) for value in owners if id(value) in given or isinstance(value, torch.nn.Module)},
        )

    def _launched_kernels(self) -> list[Any]:
        """The JITFunctions."""
        owners = (step.packed.owner for step in self._trace.steps if isinstance(step, Launch) and step.packed)
        found = (getattr(getattr(owner, "src", None), "fn", None) for owner in owners)
        return list({id(kernel): kernel for kernel in found if kernel is not None}.values())

    def _compile_guards(self, found: list[changes.Change]) -> guards.Compiler:
        state = self._state
        counters = {(id(change.node.value), change.key) for change in found if isinstance(change, changes.Addition)}
        replaced = {
            (id(change.node.value), getattr(change, "key", None)) for change in found if getattr(change, "amount", True)
        }
        compiler = guards.Compiler(state, replaced, counters)
        compiler.add_arguments(
            [*((f"args[{at}]", value) for at, value in enumerate(self._args)), *self._kwargs.items()]
        )
        compiler.add_root(self._function, getattr(self._function, "__name__", ""))
        for root in (torch.Tensor, *state.roots.values(), *[kernels.SCRATCH_ALLOCATOR] * self._trace.uses_scratch):
            compiler.add_root(root)
        for cache in state.caches:
            if used := cache.used():
                compiler.add_prefix(cache.mapping, cache.values, cache.name)
                for value in used:
                    compiler.add_root(value, f"an entry of {cache.name}")
        for node in list(state.nodes.values()):
            if node.keys or (node.is_constant and node.has_run):
                compiler.add_root(node.value, "" if node.keys else node.value.__name__)
        for kernel in self._launched_kernels():
            compiled = kernel.device_caches[self._index][0]
            compiler.add_prefix(compiled, tuple(compiled.values()), f"the cache of {kernel.__name__}")
            for mapping, key in kernels.launched_state(kernel, self._index):
                compiler.add_entry(mapping, key, f"{key} of {kernel.__name__}")
        return compiler

    def _check_origin(self, found: list[changes.Change], compiler: guards.Compiler) -> None:
        """A change is known only by its outcome, so it must not be another thread's.

        If others have run, an argument may still be given the call's own tensors. Such an argument is the call's to
        change, so it may also be given sums that it was given before.
        """
        for change in found:
            if id(change.node.value) not in compiler.register_of:
                raise Refusal("it changes an object that it came by in a way that cannot be checked", may_pass=True)
        sums = [
            (compiler.register_of[id(change.node.value)].path, change.key, change.amount)
            for change in found
            if isinstance(change, changes.Addition)
        ]
        sums_recur = sums in self._sums_seen
        self._sums_seen.append(sums)
        if not found or self._other_threads == _time_of_other_threads():
            return
        registers = [compiler.register_of[id(change.node.value)] for change in found]
        stores = [not isinstance(change, changes.Addition) and self._stores_its_work(change) for change in found]
        given_work = {register.root for register in itertools.compress(registers, stores)}
        for change, register, stores_work in zip(found, registers, stores, strict=True):
            is_sum = isinstance(change, changes.Addition)
            is_its_own = stores_work or (is_sum and sums_recur and register.root in given_work)
            if register.lasts or not is_its_own:
                cause = f"{register.path or 'a global'} changes while other threads run"
                raise Refusal(cause, guards.place_of(register, self._places()), may_pass=True)

    def _stores_its_work(self, change: changes.Store | changes.Splice | changes.Assignment) -> bool:
        tensors = tensors_in(change.values if isinstance(change, changes.Splice) else change.value)
        return any(map(self._trace.has_written, tensors))

    def _places(self) -> dict[str, Any]:
        return {**self._state.global_places, **{name: place for name, place in self._state.names.items() if place}}

    def _written_inputs(self, memory: Memory) -> list[Any]:
        """A tensor for each time that a version has gone up.

        Views of one base share theirs. On another call they may be separate tensors, so each is given the writes to
        its own region. What torch adds outside of operators goes to any one of them that was written.
        """
        for tensor, signature, version in self._state.tensors.values():
            if version != internals.version_of(tensor) and not tensor.is_leaf:
                raise Refusal("autograd is recording")
            if signature != _launch.tensor_signature(tensor, 1):
                raise Refusal("it changes a tensor's shape, storage or requires_grad in place")
        written = {region: [given.tensor for given in region.inputs] for region in memory.inputs if region.is_written}
        members = {internals.family_of(tensor): tensor for tensors in written.values() for tensor in tensors}
        left = {
            family: internals.version_of(tensor) - self._state.tensors[id(tensor)][2]
            for family, tensor in members.items()
        }
        bumps = []
        for region in memory.regions_of(self._trace.version_bumps):
            for tensor in written.get(region, ()):
                if left[family := internals.family_of(tensor)] > 0:
                    left[family] -= 1
                    bumps.append(tensor)
                    break
        return bumps + [members[family] for family, count in left.items() for _ in range(count)]

    def _guarded_flags(self) -> list[tuple[Any, Any]]:
        groups = set(self._watcher.flag_groups)
        for step in self._trace.steps:
            if isinstance(step, Operator):
                groups |= operators.flag_groups(step.namespace, step.name)
        groups |= {"autocast"} if internals.is_any_autocast_enabled() else set()
        registrations = [(abc.get_cache_token, abc.get_cache_token())] * self._watcher.asks_abstract_classes
        flags = [flag for group in sorted(groups) for flag in self._flags[group]]
        filters = [(python_private.warning_filters, list(python_private.warning_filters()))] * self._watcher.warns
        return flags + registrations + filters + autocast.flags_for(self._trace.steps, self._nesting)

    def _describe_inputs(self, memory: Memory, touched: list[Any], compiler: guards.Compiler) -> list[tuple[Any, ...]]:
        """What `Replay` takes as `inputs`."""

        def describe(tensor: Any, region: int, offset: int, alignment: int, pin_storage: bool) -> tuple[Any, ...]:
            if id(tensor) not in compiler.register_of:
                raise Refusal("it uses a tensor that it came by in a way that cannot be checked")
            storage = tensor.storage_offset(), tensor.untyped_storage().nbytes() if pin_storage else -1
            number = compiler.register_of[id(tensor)].number
            return number, region, offset, alignment, *storage, _launch.tensor_signature(tensor, alignment)

        inputs: list[tuple[Any, ...]] = []
        others = {id(tensor): tensor for tensor in touched}
        for region in memory.inputs:
            pin_storage = region.storage.offsets_matter or (region.is_whole and bool(region.launches))
            for given in region.inputs:
                given.index = len(inputs)
                inputs.append(
                    describe(others.pop(id(given.tensor)), region.index, given.offset, region.alignment, pin_storage)
                )
        return inputs + [describe(tensor, -1, 0, 1, False) for tensor in others.values()]
