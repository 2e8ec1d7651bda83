"""Generated signatures, values, spellings and state changes, compared with stock Triton."""

import collections
import copy
import itertools
import struct
from unittest import mock

import pytest
import triton
import triton.language as tl
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from triton import knobs

import fastlaunch
from fastlaunch.testing import Buffer
from fastlaunch.triton_backend import versions

from features import ON_HIP
from oracle import total
from samples import Ranged, X, made_from

EDGES = [
    base + step for base in (0, 16, 2**30, 2**31, -(2**31), 2**32, 2**63 - 2, 2**63, 2**64 - 2) for step in (-1, 0, 1)
]
arrays = st.builds(
    Buffer, st.sampled_from([tl.float32, tl.float16, tl.int8]), st.sampled_from([0, 16, 4096, 4100, 4097])
)
if ON_HIP:
    arrays |= st.builds(Ranged, st.sampled_from([0, 2**31 - 1, 2**31]), st.sampled_from([4096, 4100]))
floats = st.sampled_from([0.0, -0.0, 0.1, 1.0, -2.5, 1e-40, 6e4, float("inf")])
leaves = st.one_of(st.sampled_from(EDGES), arrays, floats, st.booleans(), st.none())
# Triton mixes up constexprs that are equal, which is tested apart, so no two of these are.
constants = st.sampled_from([2, 3, True, False, None, 0.5, "a", "b", tl.float16, tl.int32, (2, 3), (2, (3,)), 2**40])
KINDS = {
    "": leaves | st.lists(leaves, max_size=3).map(tuple) | st.tuples(st.tuples(leaves), leaves),
    ": tl.constexpr": constants,
    ": tl.int16": st.sampled_from([-32768, -16, 0, 1, 7, 32767]),
    ": tl.int64": st.sampled_from([edge for edge in EDGES if edge < 2**63]),
    ": tl.uint32": st.sampled_from([0, 1, 16, 2**31, 2**32 - 1]),
    ": tl.float16": floats,
    ": tl.bfloat16": floats | st.just(3),
    ": tl.float64": floats,
    ": tl.const": arrays,
}
CHANGES = ["clear", "forget", "hook", "pre-run", "debug", "global", "device", "stream", "toggle"]
CHANGES += ["buffer ops"] * ON_HIP
OPTIONS = [{}, {}, {"num_warps": 2}, {"num_stages": 2}]
OPTIONS += (
    [{"launch_cooperative_grid": True}, {"waves_per_eu": 2}] if ON_HIP else [{"launch_pdl": True}, {"num_ctas": 2}]
)
ATTRIBUTES = ("launch_cooperative_grid",) if ON_HIP else ("num_ctas", "launch_pdl")


@st.composite
def programs(draw):
    # Triton 3.6 runs a C compiler for each signature.
    kinds = draw(st.lists(st.sampled_from(["", "", *KINDS]), max_size=8 if versions.HAS_GENERIC_LAUNCH else 3))
    names = [f"p{index}" for index in range(len(kinds))]
    subsets = st.sets(st.sampled_from(names)) if names else st.just(set())
    options = {"do_not_specialize": sorted(draw(subsets)), "do_not_specialize_on_alignment": sorted(draw(subsets))}
    values, calls = [draw(KINDS[kind]) for kind in kinds], []
    for _ in range(draw(st.integers(2, 8))):
        # Each call differs from the last in one value, so that a key that misses a difference shows.
        if kinds:
            index = draw(st.integers(0, len(kinds) - 1))
            values[index] = draw(KINDS[kinds[index]])
        if not calls or draw(st.integers(0, 3)) == 0:
            positional, option = draw(st.integers(0, len(kinds))), draw(st.sampled_from(OPTIONS))
            order = draw(st.permutations(range(positional, len(kinds))))
        calls.append((values[:positional], {names[at]: values[at] for at in order} | option))
    steps = draw(st.lists(st.sampled_from(calls) | st.sampled_from(calls) | st.sampled_from(CHANGES), max_size=30))
    return ", ".join(name + kind for name, kind in zip(names, kinds, strict=True)), options, calls + steps


def sizes_of(declared):
    if isinstance(declared, tuple):
        return [size for part in declared for size in sizes_of(part)]
    return [] if declared == "constexpr" else [8 if declared[0] == "*" else max(int(declared.lstrip("iufpb")) // 8, 1)]


class World:
    """One run of a program.

    Compiling is what takes the time, so the compiler here gives every signature one binary. What is compared is the
    kernel that each call is specialized to, and the bytes that are packed for it.
    """

    def __init__(self, driver, template, parameters, options, installed):
        self.driver, self.template, self.installed, self.log = driver, template, installed, []
        self.scope = {"G": tl.constexpr(1)}
        self.kernel = made_from(parameters, "tl.static_assert(G > 0)", self.scope, **options)
        self.hook = lambda *args, **kwargs: self.log.append(("hook", list(kwargs)))

    def compile(self, src, target, options, **_):
        compiled = copy.copy(self.template)
        compiled.src, compiled.options = src, {name: options[name] for name in ("num_warps", "num_stages", "debug")}
        compiled.metadata = compiled.metadata._replace(**{name: options[name] for name in ATTRIBUTES})
        compiled.packed_metadata = options["num_warps"], options["num_ctas"], 0
        load = compiled._init_handles

        def load_with_these_parameters():
            load()
            self.driver.functions[compiled.function].sizes = [*sizes_of(tuple(src.signature.values())), 8, 8]

        compiled._init_handles = load_with_these_parameters
        src.hash()  # as compiling does, which notes the globals
        return compiled

    def change(self, what):
        toggled = {"hook": knobs.runtime.launch_enter_hook.calls, "pre-run": self.kernel.pre_run_hooks}
        if what in toggled:
            toggled[what][:] = [] if toggled[what] else [self.hook]
        elif what == "clear":
            self.kernel.device_caches.clear()
        elif what == "forget":
            self.kernel.device_caches[self.driver.device][0].clear()
        elif what == "debug":
            knobs.runtime.debug = not knobs.runtime.debug
        elif what == "buffer ops":
            knobs.amd.use_buffer_ops = not knobs.amd.use_buffer_ops
        elif what == "global":
            self.scope["G"] = tl.constexpr(3 - self.scope["G"].value)
        elif what == "device":
            self.driver.set_device(1 - self.driver.device)
        elif what == "stream":
            self.driver.set_stream(len(self.log))
        elif self.installed:
            (fastlaunch.uninstall if fastlaunch.status() else fastlaunch.install)()

    def run(self, steps, repeats):
        (fastlaunch.install if self.installed else fastlaunch.uninstall)()
        self.driver.reset()
        with knobs.runtime.scope(), knobs.amd.scope(), mock.patch("triton.compiler.compile", self.compile):
            knobs.runtime.launch_enter_hook = knobs.HookChain()
            for step in steps * repeats:
                if isinstance(step, str):
                    self.change(step)
                    continue
                try:
                    found = self.kernel[(2,)](*step[0], **step[1])
                    self.log.append((found.src.signature, found.src.constants, found.src.attrs, found.options))
                except RuntimeError as error:
                    assert "Global variable" in str(error)
                    self.log.append("global changed")
        return self.log, self.driver.take()


def test_generated_programs_launch_as_in_triton(driver, each_target, long, capsys):
    template = made_from("").warmup(grid=(1,))
    counts = collections.Counter()

    @seed(2027)
    @settings(max_examples=4000 if long else 150 if versions.HAS_GENERIC_LAUNCH else 25, deadline=None, database=None,
              suppress_health_check=list(HealthCheck))  # fmt: skip
    @given(programs())
    def compare(program):
        parameters, options, steps = program
        expected, got = (
            World(driver, template, parameters, options, on).run(steps, 42 if long else 2) for on in (0, 1)
        )
        assert got == expected
        counts.update(programs=1, launches=len(got[1]))

    compare()
    assert total("fast") > counts["launches"] / 4 and counts["launches"] >= (10**6 if long else 200)
    with capsys.disabled():
        print(f"\n{dict(counts)}, {total('fast')} on the fast path" * long, end="")


def spelled(draw, names, values):
    """Positional arguments and keywords that give each of `values` to its parameter among `names`."""
    leading = list(itertools.takewhile(values.__contains__, names))
    leading = leading[: draw(st.integers(0, len(leading)))]
    keywords = draw(st.permutations([name for name in values if name not in leading]))
    return [values[name] for name in leading], {name: values[name] for name in keywords}


@pytest.mark.nvidia
def test_generated_prepared_kernels_launch_as_in_triton(driver, long):
    @seed(2027)
    @settings(max_examples=1000 if long else 40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def compare(data):
        draw = data.draw
        roles = dict(zip("abcd", draw(st.lists(st.sampled_from(["runtime", "fixed", "supplied"]))), strict=False))
        optional = list(roles)[draw(st.integers(0, len(roles))) :]
        parameters = [
            name + ": tl.constexpr" * (roles[name] != "runtime") + "=5" * (name in optional) for name in roles
        ]
        kernel = made_from(", ".join(parameters))
        for name in [name for name in roles if roles[name] == "supplied"]:
            wrappers = [triton.heuristics({name: lambda _: 6}), triton.autotune([triton.Config({name: 7})], [])]
            kernel = draw(st.sampled_from(wrappers if isinstance(kernel, triton.JITFunction) else wrappers[:1]))(kernel)

        def pick(role, values):
            names = [name for name in roles if roles[name] == role and (name not in optional or draw(st.booleans()))]
            return {name: draw(st.sampled_from(values)) for name in names}

        fixed, values = pick("fixed", [2, 3]), [1, 16, 17, X]
        args, keywords = spelled(draw, roles, fixed | pick("runtime", values))
        handle = fastlaunch.prepare(kernel, *args, **keywords)
        for _ in range(3):
            given = pick("runtime", values)
            args, keywords = spelled(draw, [name for name in roles if roles[name] == "runtime"], given)
            kernel[(1,)](**given, **fixed)
            for _ in range(2):
                handle[(1,)](*args, **keywords)
            handle.bind((1,), *args, **keywords)()
            assert len(driver.launches) == 4 and len(set(driver.take())) == 1

    compare()
    assert total("fast") > 100


@pytest.mark.parametrize("annotation", ["tl.float16", "tl.bfloat16", "tl.float32", "tl.float64"])
def test_any_float_is_packed_as_in_triton(driver, annotation):
    kernels = [made_from(f"value: {annotation}") for _ in range(2)]

    @seed(2027)
    @settings(max_examples=200, deadline=None, database=None)
    @given(st.floats(-65519, 65519) if annotation == "tl.float16" else st.floats())
    def compare(value):
        for kernel, switch in zip(kernels, (fastlaunch.uninstall, fastlaunch.install), strict=True):
            switch()
            kernel[(1,)](value)
        expected, got = driver.take()
        assert got == expected, struct.pack("d", value)

    compare()
    assert total("fast") > 100
