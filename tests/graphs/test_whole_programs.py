"""Programs that lean on the corners of Python and torch. The oracle is the plain call."""

import abc
import collections
import copy
import dataclasses
import functools
import gc
import inspect
import os
import pickle
import types
import weakref
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fastlaunch

from graphing import DEVICE, floats, same_as_plain
from nets import Box, Net, calls, linear, needs_script


def check(program):
    same_as_plain(program, replays=None)


# Autograd


def residual(x, y):
    x += y
    return x


def test_in_place_relu_in_training():
    def program(wrap):
        layer, relu = linear(), wrap(nn.ReLU(inplace=True))
        for _ in range(6):
            layer.zero_grad()
            relu(layer(floats(2, 8))).sum().backward()
            yield layer.weight.grad

    check(program)


def test_in_place_residual_in_training():
    def program(wrap):
        a, b, add = linear(), linear(), wrap(residual)
        for _ in range(6):
            b.zero_grad()
            add(a(floats(2, 8)), b(floats(2, 8))).sum().backward()
            yield b.weight.grad is None

    check(program)


def test_input_gradient_of_a_frozen_model(monkeypatch):
    monkeypatch.setattr("fastlaunch.graphs.parts._WORTHWHILE", 1e9)  # emulated replays are slow

    def program(wrap):
        model = wrap(nn.Sequential(linear(), nn.ReLU(inplace=True), linear()).requires_grad_(False))
        for _ in range(20):
            model(x := floats(2, 8).requires_grad_()).sum().backward()
            yield x.grad

    check(program)


def test_returned_data_has_its_own_version():
    def program(wrap):
        step = wrap(lambda x: (x + 1, x.data))
        for _ in range(5):
            step(x := floats())[1].add_(1)
            yield x._version

    check(program)


# A module and its stand-in


def test_original_load_state_dict_pre_hook():
    def program(wrap):
        model = Net()
        model.register_load_state_dict_pre_hook(lambda *_: None)
        model = wrap(model)
        yield str(model.load_state_dict(Net().state_dict()))

    check(program)


def test_original_weak_reference_from_a_child():
    class Child(nn.Module):
        def forward(self, x):
            return x * self.parent().scale

    def program(wrap):
        model = nn.Sequential(Child())
        model.scale, model[0].parent = 2, weakref.ref(model)
        model = wrap(model)
        yield calls(model)

    check(program)


def test_the_original_is_not_finalized():
    class Hooked(Net):
        def __init__(self):
            super().__init__()
            self.handle = self.linear.register_forward_hook(lambda _, __, out: out * 2)

        def __del__(self):
            self.handle.remove()

    def program(wrap):
        model = wrap(Hooked())
        yield calls(model)

    check(program)


def test_original_as_a_hooks_key():
    def program(wrap):
        model, seen = Net(), []
        names = {module: name for name, module in model.named_modules()}
        model.register_forward_hook(lambda module, *_: seen.append(names[module]))
        yield calls(wrap(model)), seen

    check(program)


def test_class_lazy_module():
    check(
        lambda wrap: [(graphed := wrap(model := nn.LazyLinear(8, device=DEVICE[0]))) and calls(graphed), calls(model)]
    )


def test_class_lazy_module_keeps_its_graph():
    graphed = fastlaunch.graph(nn.LazyLinear(8, device=DEVICE[0]))
    calls(graphed)
    assert graphed.recordings


def test_class_parametrize_the_original():
    def program(wrap):
        graphed = wrap(model := linear())
        parametrizations.weight_norm(model)
        yield calls(graphed)

    check(program)


def test_class_remove_parametrizations():
    def program(wrap):
        graphed = wrap(parametrizations.weight_norm(linear()))
        parametrize.remove_parametrizations(graphed, "weight")
        yield calls(graphed)

    check(program)


def test_class_fx_recompile():
    def program(wrap):
        graphed = wrap(torch.fx.symbolic_trace(nn.Sequential(nn.ReLU())))
        yield calls(graphed)
        node = list(graphed.graph.nodes)[1]
        node.op, node.target = "call_function", torch.tanh
        graphed.recompile()
        yield calls(graphed)
        yield calls(copy.deepcopy(graphed))

    check(program)


def test_class_fx_pickle():
    check(lambda wrap: calls(pickle.loads(pickle.dumps(wrap(torch.fx.symbolic_trace(Net()))))))


@needs_script
def test_class_script_a_graphed_module():
    check(lambda wrap: calls(torch.jit.script(wrap(Net()))))


@needs_script
def test_class_graph_a_scripted_module():
    check(lambda wrap: calls(wrap(torch.jit.script(Net()))))


def test_class_init_subclass():
    class Base(Net):
        def __init_subclass__(cls, name):
            pass

    class Model(Base, name="model"):
        pass

    check(lambda wrap: calls(wrap(Model())))


def test_class_slots():
    class Model(nn.Module):
        __slots__ = ("scale",)

        def forward(self, x):
            return x * self.scale

    model = Model()
    model.scale = 2
    check(lambda wrap: calls(wrap(model)))


def test_class_static_forward():
    class Model(nn.Module):
        forward = staticmethod(lambda x: x + 1)

    check(lambda wrap: calls(wrap(Model())))


def test_class_type_of_self():
    class Model(nn.Module):
        def forward(self, x):
            return x * 2 if type(self) is Model else x + 1

    check(lambda wrap: calls(wrap(Model())))


def decorated(x):
    return x + 1


def test_pickle_a_decorated_function(monkeypatch):
    monkeypatch.setitem(globals(), "decorated", fastlaunch.graph(decorated))
    assert pickle.loads(pickle.dumps(decorated)) is decorated and isinstance(decorated, fastlaunch.Graph)


# Stale values


def passing(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


def stale_values(tmp_path):
    """How to read a value, and how to change it."""
    box, order = type("Box", (), {})(), collections.OrderedDict(a=1)
    box.mode, box.act, box.window, order.scale = "a", passing(torch.sin), collections.deque([1], maxlen=1), 1
    interface, first, second = abc.ABCMeta("I", (), {}), type("A", (), {"k": 1}), type("B", (), {"k": 2})
    derived, flag = type("D", (first,), {})(), str(tmp_path / "flag")

    def defaulted(scale=1):
        pass

    def imported():
        import os as module

        return 1 + any(map(module.access, [flag], [0]))

    if os.path.exists(flag):
        os.remove(flag)
    return {
        "function name": (lambda: 1 + (box.act.__name__ == "sin"), lambda: setattr(box, "act", passing(torch.cos))),
        "str.format": (lambda: len(f"{box.mode}"), lambda: setattr(box, "mode", "bb")),
        "OrderedDict attribute": (lambda: order.scale, lambda: setattr(order, "scale", 2)),
        "deque maxlen": (lambda: box.window.maxlen, lambda: setattr(box, "window", collections.deque([1], maxlen=2))),
        "ABC.register": (lambda: 1 + isinstance(box, interface), lambda: interface.register(type(box))),
        "__bases__": (lambda: derived.k, lambda: setattr(type(derived), "__bases__", (second,))),
        "signature": (
            lambda: inspect.signature(defaulted).parameters["scale"].default,
            lambda: setattr(defaulted, "__defaults__", (2,)),
        ),
        "native through map": (imported, lambda: Path(flag).touch()),
    }


NAMES = (
    "function name,str.format,OrderedDict attribute,deque maxlen,ABC.register,__bases__,signature,native through map"
)


@pytest.mark.parametrize("name", NAMES.split(","))
def test_stale(name, tmp_path):
    def program(wrap):
        read, change = stale_values(tmp_path)[name]
        step = wrap(lambda x: x * read())
        yield calls(step)
        change()
        yield calls(step)

    check(program)


@triton.jit
def fill(out, SETTINGS: tl.constexpr):
    tl.store(out + tl.arange(0, 8), SETTINGS.level)


@pytest.mark.parametrize("slots", [False, True])
def test_the_fields_of_a_constexpr_are_guarded(slots):
    settings = dataclasses.make_dataclass("Settings", ["level"], frozen=True, slots=slots)

    @fastlaunch.graph
    def step(out, given):
        fill[(1,)](out, given)

    out = floats(8)
    fastlaunch.reset_stats()
    for value in (1.0, 1.0, 1.0, 1.0, 1.0, 2.0):
        replays = fastlaunch.stats(step).fast
        step(out, settings(value))
    assert fastlaunch.stats(step).fast == replays > 0


def test_result_in_a_new_class():
    check(lambda wrap: [out.logits for out in calls(wrap(lambda x: type("Out", (), {"logits": x + 1})()))])


def test_result_in_a_slice():
    check(lambda wrap: [out.start for out in calls(wrap(lambda x: slice(x + 1, None)))])


def test_result_whose_dict_is_itself():
    class AttrDict(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    def program(wrap):
        for out in calls(wrap(lambda x: AttrDict(y=x + 1))):
            out.loss = 1
            yield list(out)

    check(program)


# Leaks


def parametrized_layer(wrap):
    model = wrap(nn.Sequential(parametrizations.weight_norm(linear())))
    calls(model)
    return weakref.ref(model[0].bias), None


def own_forward(wrap):
    model = wrap(Net())
    model.forward = functools.partial(Net.forward, model)  # as accelerate's hooks do
    calls(model)
    return weakref.ref(model.linear.bias), None


def cleared_cache(wrap):
    table = functools.lru_cache(lambda n: floats(n))
    step = wrap(lambda x: x + table(8))
    calls(step, 5)
    reference = weakref.ref(table(8))
    table.cache_clear()
    calls(step, 6)
    return reference, step


def removed_hook(wrap):
    model, vector = wrap(Net()), floats(8)
    with model.linear.register_forward_hook(lambda _, __, out, vector=vector: out + vector):
        calls(model)
    calls(model)
    return weakref.ref(vector), model


@pytest.mark.parametrize("program", [parametrized_layer, own_forward, cleared_cache, removed_hook])
def test_leak(program):
    for wrap in (lambda function: function, fastlaunch.graph):
        reference, _kept = program(wrap)
        gc.collect(), gc.collect()
        assert reference() is None, wrap


def test_a_call_that_disables_the_collector():
    def program(wrap):
        step = wrap(lambda x: gc.disable())
        for _ in range(3):
            step(floats())
            enabled = gc.isenabled()
            gc.enable()
            yield enabled

    check(program)


@pytest.mark.parametrize("name", ["format through map", "built template", "class name", "annotations"])
def test_a_value_is_followed(name):
    def program(wrap):
        box, cls, function = Box(), type("A", (), {}), lambda: None
        box.mode = "a"
        read, change = {
            "format through map": (lambda: len(*map("{0.mode}".format, [box])), lambda: setattr(box, "mode", "bb")),
            "built template": (
                lambda: len(*map(("{0." + "mode}" * bool(box)).format, [box])),
                lambda: setattr(box, "mode", "bb"),
            ),
            "class name": (lambda: len(cls.__name__), lambda: setattr(cls, "__name__", "BB")),
            "annotations": (lambda: len(function.__annotations__), lambda: function.__annotations__.update(a=int)),
        }[name]
        step = wrap(lambda x: x * read())
        yield calls(step)
        change()
        yield calls(step)

    same_as_plain(program, replays="__annotations__" if name == "annotations" else 5)


def test_a_built_in_that_the_call_returns_is_the_real_one():
    same_as_plain(lambda wrap: [found is getattr for found in calls(wrap(lambda x: getattr))], replays="getattr")


def test_a_built_in_that_is_called_with_conditional_arguments_is_followed():
    def program(wrap):
        box = types.SimpleNamespace(a=2, b=3)
        yield calls(wrap(lambda x: x * getattr(box, "a" if x.ndim else "b", x.ndim or None)))

    same_as_plain(program, replays=2)


def test_a_call_that_decorates_a_function_is_replayed():
    same_as_plain(lambda wrap: calls(wrap(lambda x: passing(lambda y: y + 1)(x))), replays=2)


def test_a_counter_that_starts_from_its_classes_value():
    def program(wrap):
        def advance(request):
            request.count += 1

        cls, step = type("Request", (), {}), wrap(advance)
        for cls.count in [0] * 4 + [5] * 4:
            step(request := cls())
            yield request.count

    same_as_plain(program, replays=5)
