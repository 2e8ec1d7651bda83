"""Whatever Python state a call reads or writes, a graph has the effects of the plain call."""

import collections
import contextlib
import contextvars
import copy
import functools
import itertools
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.autograd import forward_ad

import fastlaunch

from graphing import DEVICE, floats, mix, mixed, new, same_as_plain
from samples import tuned

SCALE, COUNT = 1.0, 0


@pytest.mark.parametrize("base", [object, nn.Module])
def test_state_that_the_step_carries(base):
    class Cell(base):
        def __init__(self):
            super().__init__()
            self.h, self.steps, self.last, self.pair = new(), 0, {}, [None, None]

        def step(self, x):
            self.h = mixed(x, self.h, 1.0)
            self.steps += 2 if x.dim() else 1
            self.last["x"], self.pair[1] = x, (self.h[1:], "kept")
            return self.h

    def program(wrap):
        cell, step = Cell(), wrap(Cell.step)
        for at in range(12):
            cell = Cell() if at == 7 else cell
            x = new()
            yield step(cell, x) is cell.h, cell.h, cell.steps, cell.last["x"] is x, cell.pair

    same_as_plain(program, replays=9)


def test_a_counter_that_is_also_read():
    def program(wrap):
        state = types.SimpleNamespace(position=0)

        def step(x):
            state.position += 1
            return x + state.position

        graphed = wrap(step)
        for _ in range(8):
            yield graphed(new()), state.position

    same_as_plain(program, replays="position keeps changing")


def test_counters_in_globals_and_cells():
    def program(wrap):
        global COUNT
        COUNT, flag = 0, False

        def step(x):
            global COUNT
            nonlocal flag
            COUNT += 3
            flag = not flag
            return x + flag

        graphed = wrap(step)
        for _ in range(9):
            yield graphed(new()), COUNT, flag

    same_as_plain(program, replays=6)


@pytest.mark.parametrize("size", [None, 4])
def test_an_lru_cache_that_the_call_fills_or_someone_clears(size):
    def program(wrap):
        made = []

        @functools.lru_cache(size)
        def table(n):
            made.append(n)
            return types.SimpleNamespace(weight=torch.full((n,), len(made), device=DEVICE[0]), scale=2)

        step = wrap(lambda x: x * table(len(x)).scale + table(len(x)).weight)
        for at in range(16):
            if at in (1, 7):
                table.cache_clear()
            if at == 12:
                table(64).scale = 5
            yield step(new()), list(made)

    same_as_plain(program)


class Slotted:
    __slots__ = ("scale",)


class Dynamic:
    def __getattr__(self, name):
        return self.__dict__["table"][name]


class Holder:
    scale = 1.0

    @property
    def doubled(self):
        return 2 * self.scale


def outside_values():
    """How to read a value, and how to change it."""
    holder, slotted, dynamic, rows, order = (
        Holder(),
        Slotted(),
        Dynamic(),
        [[1.0]],
        collections.OrderedDict(a=1.0, b=2.0),
    )
    variable, members, queue, module = (
        contextvars.ContextVar("v", default=1.0),
        {1},
        collections.deque([1.0]),
        sys.modules[__name__],
    )
    slotted.scale, dynamic.table, name, cell, kind = 1.0, {"scale": 1.0}, "sca", 1.0, type("Kind", (Holder,), {})
    of_kind, tensor, bound, constant = kind(), new(), functools.partial(max, 1.0, default_=0), tl.constexpr(1.0)
    tensor.scale, by_id = 1.0, {id(holder): 1.0}

    def defaulted(scale=1.0, *, more=0.0):
        return scale + more

    def set_cell():
        nonlocal cell
        cell = 2.0

    def setter(owner, attribute, value=2.0):
        return lambda: setattr(owner, attribute, value)

    return {
        "global": (lambda: SCALE, setter(module, "SCALE")),
        "sys.modules": (lambda: sys.modules[__name__].SCALE, setter(module, "SCALE")),
        "shadowed builtin": (lambda: abs(-1.0), setter(module, "abs", lambda _: 2.0)),
        "cell": (lambda: cell, set_cell),
        "new attribute": (lambda: holder.scale, setter(holder, "scale")),
        "absent attribute": (lambda: getattr(holder, "other", 1.0), setter(holder, "other")),
        "computed name": (lambda: getattr(holder, f"{name}le"), setter(holder, "scale")),
        "vars": (lambda: float(len(vars(holder))), setter(holder, "other")),
        "property": (lambda: holder.doubled, setter(holder, "scale")),
        "class attribute": (lambda: of_kind.scale, setter(kind, "scale")),
        "class": (lambda: holder.scale, setter(holder, "__class__", type("Other", (Holder,), {"scale": 2.0}))),
        "instance dict": (lambda: holder.scale, setter(holder, "__dict__", {"scale": 2.0})),
        "special method": (lambda: 1.0 + bool(of_kind), setter(kind, "__bool__", lambda _: False)),
        "slot": (lambda: slotted.scale, setter(slotted, "scale")),
        "__getattr__": (lambda: dynamic.scale, lambda: dynamic.table.update(scale=2.0)),
        "nested list": (lambda: rows[0][0], lambda: rows[0].insert(0, 2.0)),
        "zero's sign": (
            lambda: 1.0 + (str(rows[0][0] - 1) == "0.0") + (str(holder.scale) == "1"),
            setter(holder, "scale", 1),
        ),
        "order": (lambda: next(iter(order.values())), lambda: order.move_to_end("a")),
        "set": (lambda: 1.0 + (2 in members), lambda: members.add(2)),
        "deque": (lambda: queue[-1], lambda: queue.append(2.0)),
        "context variable": (variable.get, lambda: variable.set(2.0)),
        "default": (defaulted, setter(defaulted, "__defaults__", (2.0,))),
        "keyword default": (defaulted, lambda: defaulted.__kwdefaults__.update(more=1.0)),
        "code": (defaulted, setter(defaulted, "__code__", (lambda scale, *, more: 2.0).__code__)),
        "partial": (lambda: float(len(bound.keywords)), bound.keywords.clear),
        "environment": (lambda: float(os.environ.get("GRAPH_SCALE", 1)), lambda: os.environ.update(GRAPH_SCALE="2")),
        "tensor attribute": (lambda: tensor.scale, setter(tensor, "scale")),
        "id": (
            lambda: by_id.get(id(rows[0]), 3.0),
            lambda: rows.__setitem__(0, by_id.setdefault("k", [1.0]) and [1.0]),
        ),
        "constexpr": (lambda: constant.value, setter(constant, "value")),
        "torch's flag": (lambda: 1.0 + torch.backends.cudnn.benchmark, setter(torch.backends.cudnn, "benchmark", True)),
    }


@pytest.mark.parametrize("name", outside_values())
def test_a_value_from_outside_is_followed(name, monkeypatch):
    def program(wrap):
        with monkeypatch.context() as patch:
            patch.setattr(sys.modules[__name__], "SCALE", 1.0)
            patch.setattr(torch.backends.cudnn, "benchmark", False)
            read, change = contextvars.copy_context().run(outside_values)[name]
            step = wrap(lambda x: mixed(x, x, read()))
            for at in range(8):
                if at == 4:
                    change()
                yield step(new())
        globals().pop("abs", None)
        os.environ.pop("GRAPH_SCALE", None)

    same_as_plain(lambda wrap: contextvars.copy_context().run(list, program(wrap)), replays=5)


IMPURE = {
    "Random": lambda: functools.partial(random.Random(0).randrange, 9),
    "random": lambda: (random.seed(0), lambda: random.randrange(9))[1],
    "count": lambda: functools.partial(next, itertools.count()),
    "generator": lambda: functools.partial(next, (at % 5 for at in range(99))),
    "ndarray": lambda: functools.partial(lambda array: array.__iadd__(1)[0], np.zeros(1)),
    "numpy": lambda: (np.random.seed(0), lambda: np.random.randint(9))[1],
    "time": lambda: lambda: min(map(lambda clock: clock(), [time.time])) > 0,
    "print": lambda: lambda: print(end="") or 1,
    "_thread": lambda: lambda: threading.Thread().start() or 1,
    "local": lambda: functools.partial(getattr, threading.local(), "scale", 1),
}


@pytest.mark.parametrize("name", IMPURE)
def test_native_state_refuses_a_recording(name):
    def program(wrap):
        read = IMPURE[name]()
        step = wrap(lambda x: mixed(x, x, float(read())))
        for _ in range(6):
            yield step(new())

    same_as_plain(program, replays="native")


def small_model():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8)).to(DEVICE[0])


def swap_weights(model):
    with contextlib.ExitStack() as undo:
        torch.__future__.set_swap_module_params_on_conversion(True)
        undo.callback(torch.__future__.set_swap_module_params_on_conversion, False)
        model.load_state_dict(small_model().state_dict())


def swap_buffers(model):
    model[1].running_mean, model[1].running_var = model[1].running_var, model[1].running_mean.abs()


EDITS = {
    "eval": lambda model: model.eval(),
    "assign": lambda model: model.load_state_dict(small_model().state_dict(), assign=True),
    "swap_tensors": swap_weights,
    "buffers": swap_buffers,
    "data": lambda model: setattr(model[0].weight, "data", floats(8, 8).T),
    "layer": lambda model: model.__setitem__(2, nn.Tanh()),
    "hook": lambda model: model[0].register_forward_hook(lambda _, __, out: out * 2),
    "parametrization": lambda model: nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edit_to_a_model(edit):
    def program(wrap):
        model = small_model()
        step = wrap(lambda x: model(x))
        for at in range(9):
            if at == 4:
                EDITS[edit](model)
            yield step(floats(4, 8)), model[1].running_mean, model[1].num_batches_tracked

    same_as_plain(program)


@torch.no_grad()
def test_functional_call():
    def program(wrap):
        model = small_model().eval()
        graphed = wrap(model)
        for at in range(9):
            weights = {name: torch.rand_like(value) for name, value in model.named_parameters() if at % 3 == 2}
            yield torch.func.functional_call(graphed, weights, floats(4, 8))

    same_as_plain(program, replays=6)


QUESTIONS = {
    "grad": (lambda p: p.grad is not None, lambda p: setattr(p, "grad", torch.ones_like(p)) or p),
    "class": (lambda p: isinstance(p, nn.Parameter), nn.Parameter),
    "requires_grad": (lambda p: p.requires_grad, lambda p: p.requires_grad_()),
    "attribute": (lambda p: hasattr(p, "scale"), lambda p: setattr(p, "scale", 1) or p),
    "negative": (lambda p: False, torch._neg_view),
}


@pytest.mark.parametrize("question", QUESTIONS)
@torch.no_grad()
def test_what_the_call_asks_of_a_tensor(question):
    ask, change = QUESTIONS[question]

    def program(wrap):
        step = wrap(lambda p: p * (2 + ask(p)))
        for at in range(9):
            yield step(change(floats()) if at in (4, 5, 6) else floats())

    same_as_plain(program)


@torch.no_grad()
def test_an_optimizer_step_by_hand():
    def update(gradients, rates):
        for p, gradient in gradients.items():
            p.sub_(rates.get(p, 1.0) * (gradient + p.grad))

    def program(wrap):
        first, second = nn.Parameter(floats()), nn.Parameter(floats())
        step, rates = wrap(update), {first: 0.5}
        for p in [first] * 4 + [second, first] * 3:
            p.grad = floats()
            step({p: floats()}, rates)
            yield first, second, first._version, second._version

    same_as_plain(program)


@pytest.mark.parametrize("attribute", ["data", "grad", "note"])
@torch.no_grad()
def test_an_assignment_to_a_tensor(attribute):
    def step(p):
        setattr(p, attribute, p + 1)
        out = p * 2
        out.note = "new"
        return out

    def program(wrap):
        graphed, p = wrap(step), nn.Parameter(floats())
        for _ in range(7):
            yield (out := graphed(p)), out.note, getattr(p, attribute)

    same_as_plain(program, replays=True if attribute == "note" else f"sets a tensor's .{attribute}")


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


def test_conjugates_autocast_and_the_default_dtype():
    def program(wrap):
        z, x = torch.view_as_complex(floats(8, 2)), floats(8, 8)
        step = wrap(lambda z, x: (z * 2, x @ x, torch.ones(2, device=x.device)))
        modes = [lambda dtype=dtype: torch.autocast(DEVICE[0], dtype) for dtype in (torch.float16, torch.bfloat16)]
        for mode in [contextlib.nullcontext, *modes, lambda: default_dtype(torch.float64)]:
            with mode():
                yield [step(given, x) for given in [z] * 3 + [z.conj()] * 2]

    same_as_plain(program)


def test_modes_that_the_call_enters_itself():
    @torch.inference_mode()
    def step(x):
        with torch.autocast(DEVICE[0], torch.bfloat16), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            low = nn.functional.scaled_dot_product_attention(x, x, x) @ x
        return low, x @ x

    def program(wrap):
        graphed = wrap(step)
        for _ in range(5):
            out = graphed(floats(1, 2, 16, 16))
            yield out, out[0].is_inference()

    same_as_plain(program, replays=3)


def test_autograd_notices_a_replayed_write():
    buffer, weight = floats(), floats().requires_grad_()
    step = fastlaunch.graph(lambda x: buffer.copy_(x).detach(), strict=True)
    for _ in range(5):
        loss = (buffer * weight).sum()
        step(floats())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert fastlaunch.stats(step).fast == 3


def test_detached_results_and_dual_tensors():
    def program(wrap):
        detach, double = wrap(lambda x: x.detach()), wrap(lambda x: x * 2)
        for _ in range(4):
            x = floats().requires_grad_()
            yield detach(x).requires_grad, detach(x).data_ptr() == x.data_ptr(), double(floats())
        with forward_ad.dual_level():
            for _ in range(4):
                yield forward_ad.unpack_dual(double(forward_ad.make_dual(floats(), floats()))).tangent
        yield torch.vmap(double)(floats(3, 64))

    same_as_plain(program)


def test_torch_takes_the_same_ways_as_in_a_plain_call():
    """This layer has a fused path, which it leaves if there is a function mode."""

    def program(wrap):
        layer = wrap(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(DEVICE[0]).eval())
        with torch.no_grad():
            for _ in range(5):
                yield layer(floats(2, 4, 16))

    same_as_plain(program, replays=3)


def test_methods_behave_as_functions_do():
    def program(wrap):
        class Base:
            def __init__(self):
                self.weight = new()

            @wrap
            def forward(self, x):
                return mixed(x, self.weight)

            def other(self, x):
                return x + self.weight

        class Derived(Base):
            def forward(self, x):
                return super().forward(x) + 1

        Base.other = wrap(Base.other)
        layer = Derived()
        for at in range(8):
            if at == 4:
                layer = copy.copy(layer)
                layer.weight = new()
            yield layer.forward(new()), layer.other(new()), list(vars(layer))

    same_as_plain(program, replays=8)


def test_a_replay_holds_the_locks_that_the_call_takes():
    lock, pair = threading.Lock(), [new().zero_(), new().zero_()]

    def difference():
        with lock:
            return pair[0] - pair[1]

    step = fastlaunch.graph(difference, strict=True)
    assert not any(step().any() for _ in range(4)) and fastlaunch.stats(step).fast == 2
    seen = []
    with lock:
        pair[0].add_(1)
        thread = threading.Thread(target=lambda: seen.append(step()))
        thread.start()
        thread.join(0.2)
        pair[1].add_(1)
    thread.join()
    assert not seen[0].any()


def test_a_recording_call_holds_no_lock_of_ours():
    """The other thread records a graph of its own while this call waits for it."""
    inner = fastlaunch.graph(lambda x: mixed(x, x))

    def outer(x):
        thread = threading.Thread(target=inner, args=(x,), daemon=True)
        thread.start()
        thread.join(20)
        return thread.is_alive()

    graphed = fastlaunch.graph(outer)
    assert not any(graphed(new()) for _ in range(4)) and fastlaunch.stats(inner).fast == 2


def test_another_threads_change_is_not_taken_for_the_calls(monkeypatch):
    from fastlaunch.graphs.recorder import Recorder

    state, real = types.SimpleNamespace(scale=1.0), Recorder.recording

    def change_meanwhile(*args):
        requests.append(None)
        while state.scale == 1.0:
            time.sleep(0.001)
        return real(*args)

    def other():
        while not requests:
            time.sleep(0.001)
        state.scale = 2.0

    requests, thread = [], threading.Thread(target=other)
    thread.start()
    monkeypatch.setattr(Recorder, "recording", change_meanwhile)
    step = fastlaunch.graph(lambda x: mixed(x, x, state.scale))
    step(new()), step(new())
    thread.join()
    monkeypatch.undo()
    state.scale = 1.0
    for _ in range(3):
        step(new())
    assert state.scale == 1.0 and fastlaunch.stats(step).fast == 2


def test_a_tracer_and_a_profiler_are_put_back():
    def tracer(*_):
        return None

    step, before = fastlaunch.graph(lambda x: x + 1, strict=True), (sys.gettrace(), sys.getprofile())
    sys.settrace(tracer), sys.setprofile(tracer)
    try:
        for _ in range(4):
            step(new())
        assert sys.gettrace() is sys.getprofile() is tracer and fastlaunch.stats(step).fast == 2
    finally:
        sys.settrace(before[0]), sys.setprofile(before[1])
    assert getattr.__class__ is len.__class__


def test_a_compiled_callee_keeps_its_own_kernels():
    def program(wrap):
        torch._dynamo.reset()
        graphs = []
        compiled = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
        step = wrap(lambda x: compiled(x) * 2)
        for _ in range(5):
            yield step(floats()), len(graphs)

    same_as_plain(program, replays="")


@triton.jit
def scaled(out, x, n, BLOCK: tl.constexpr):
    tl.store(out, tl.load(x) * FACTOR + BLOCK)


FACTOR = tl.constexpr(2)


@pytest.mark.parametrize("edit", ["config", "cache", "heuristic", "kernels", "debug", "key"])
def test_an_edit_to_a_kernel_shows_in_the_next_call(driver, edit, monkeypatch):
    monkeypatch.setattr("fastlaunch.graphs.overlap._MOST_PTX", 0)  # so that binaries can be compared

    def program(wrap):
        extra, out = {"warps": 2}, new()
        tuner = tuned(triton.jit(scaled.fn), [triton.Config({"BLOCK": size}) for size in (8, 16)])
        kernel = triton.heuristics({"n": lambda args: extra["warps"]})(tuner)
        step = wrap(lambda x: kernel[lambda meta: (meta["BLOCK"],)](out, x) and None)
        edits = {
            "config": lambda: tuner.configs[0].kwargs.update(BLOCK=32),
            "cache": lambda: tuner.cache.update(dict.fromkeys(tuner.cache, tuner.configs[1])),
            "heuristic": lambda: extra.update(warps=16),
            "kernels": tuner.fn.device_caches.clear,
            "debug": lambda: setattr(tuner.fn, "debug", True),
            "key": lambda: setattr(tuner, "best_config", None),
        }
        for at in range(9):
            if at == 4:
                edits[edit]()
            driver.take()
            step(new())
            launches = [(launch.binary, launch.grid, launch.params[2]) for launch in driver.take()]
            yield launches, tuner.best_config.kwargs.copy(), len(tuner.fn.device_caches)

    same_as_plain(program)


def test_a_saved_launch_that_is_replaced(driver):
    def program(wrap):
        out, saved = new(), [mix[(1,)]]
        step = wrap(lambda x: saved[0](out, x, x, 4, 1.0) and None)
        for at in range(8):
            saved[0] = mix[(2,)] if at == 4 else saved[0]
            step(new())
            yield driver.take()[-1].grid

    same_as_plain(program, replays=5)


def test_a_kernels_global_that_changes_raises_tritons_error(monkeypatch):
    out, kernel = new(), triton.jit(scaled.fn)
    step = fastlaunch.graph(lambda x: kernel[(1,)](out, x, 1, 8) and None)
    for _ in range(4):
        step(new())
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(3))
    with pytest.raises(RuntimeError, match="Global variable FACTOR has changed"):
        step(new())
    assert fastlaunch.stats(step).fast == 2
