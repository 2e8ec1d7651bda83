"""What came with Python 3.14 and 3.15."""

import builtins
import math
import sys
import types

import pytest

from graphing import floats, same_as_plain
from nets import calls

needs_3_14 = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


def test_integer_functions_are_harmless():
    same_as_plain(lambda wrap: calls(wrap(lambda x: x * math.gcd(len(x), 6) * math.isqrt(len(x)))), replays=2)


@needs_3_15
@pytest.mark.parametrize("change", ["key", "value", "tensor"])
def test_a_frozendict_is_followed(change):
    def program(wrap):
        step, weight = wrap(lambda x, given: x * given.get("scale", 5) + given["weight"]), floats()
        other = {"key": {"other": 2}, "value": {"scale": 3}, "tensor": {"scale": 2}}[change]
        for entries in [{"scale": 2}] * 4 + [other] * 4:
            yield step(floats(), builtins.frozendict(entries, weight=floats() if change == "tensor" else weight))

    same_as_plain(program, replays=6 if change == "tensor" else 5)


@needs_3_15
def test_a_large_frozendict_that_the_function_keeps():
    def program(wrap):
        scales = builtins.frozendict(enumerate(range(30_000)))
        return calls(wrap(lambda x: x * scales[3]), 8)

    same_as_plain(program, replays=6)


@needs_3_15
def test_a_sentinel_is_guarded_by_identity_and_a_new_one_stays_new():
    first, second = builtins.sentinel("A"), builtins.sentinel("A")

    def program(wrap):
        step = wrap(lambda x, given: x * 2 if given is first else x + 1)
        yield [step(floats(), given) for given in [first] * 4 + [second] * 4]
        yield len(set(calls(wrap(lambda x: builtins.sentinel("B")))))

    same_as_plain(program, replays=5)


@needs_3_15
@pytest.mark.parametrize("use", ["settings.scale", "holder.settings.scale", "getattr(holder, 'settings').scale", "3"])
def test_what_is_imported_lazily_is_followed(use, monkeypatch):
    def program(wrap):
        settings, holder = types.ModuleType("graph_settings"), types.ModuleType("holder")
        monkeypatch.setitem(sys.modules, "graph_settings", settings)
        exec(f"def step(x, holder, uses): return x * ({use} if uses else holder.one + x.ndim)", vars(holder))
        exec("one = 1\nlazy import graph_settings as settings\nlazy import json as ndim", vars(holder))
        step, settings.scale = wrap(holder.step), 2
        for uses in [0] * 4 + [1] * 5:
            yield step(floats(), holder, uses)
            if uses:  # so the call that records has to resolve it too
                exec("lazy import graph_settings as settings", vars(holder))
        for settings.scale in [2] * 40 + [3] * 3:
            yield step(floats(), holder, 1)

    same_as_plain(program)


def test_a_call_that_imports_functools_is_replayed():
    def step(x):
        import functools

        return functools.reduce(lambda a, b: a + b, [x, x])

    same_as_plain(lambda wrap: calls(wrap(step)))


@needs_3_14
def test_a_context_aware_warning_filter_is_followed(python):
    source = """
        import warnings, pytest, torch, emulation, fastlaunch
        from fastlaunch import testing

        @fastlaunch.graph
        def step(x):
            warnings.warn("old", DeprecationWarning)
            return x + 1

        with emulation.computing(testing.start()):
            with warnings.catch_warnings(action="ignore"):
                for _ in range(5):
                    step(torch.ones(8))
            assert fastlaunch.stats(step).fast == 3
            with warnings.catch_warnings(action="error"), pytest.raises(DeprecationWarning):
                step(torch.ones(8))
    """
    python(source, before=("-X", "context_aware_warnings=1"))


@needs_3_14
def test_annotations_that_annotationlib_reads_are_followed():
    import annotationlib

    def program(wrap):
        class Fields:
            a: int

        step = wrap(lambda x: x * len(annotationlib.get_annotations(Fields)))
        assert Fields.__annotations__
        yield calls(step)
        Fields.__annotations__["b"] = int
        yield calls(step)

    same_as_plain(program, replays="__annotations__")


@needs_3_15
def test_the_module_of_a_sentinel_is_followed():
    def program(wrap):
        missing = builtins.sentinel("MISSING")
        step = wrap(lambda x: x * len(missing.__module__))
        yield calls(step)
        missing.__module__ = "other"
        yield calls(step)

    same_as_plain(program, replays=5)
