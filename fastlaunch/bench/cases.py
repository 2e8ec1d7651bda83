"""The calls that are timed. Each is source code, so that it is timed exactly as a user would write it.

The source defines `kernel` and `out`, an array that the kernel writes. It can use `array(size)` for a float32 array
of ones and `parameter(size)` for an `nn.Parameter`.
"""

import dataclasses
import random
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    title: str
    source: str
    call: str
    """The statement to time. `i` counts the calls of a burst."""
    target: float | None = None
    """As a multiple of the floor."""
    example: str | None = None
    """The arguments for `prepare`, if the case is also timed through a prepared kernel."""
    arguments: str = ""
    """The runtime arguments."""
    threads: int = 1
    context: str = "contextlib.nullcontext()"
    needs_hopper: bool = False
    needs_torch: bool = False
    is_fast: bool = True


def _kernel(parameters: Sequence[str], body: str, decorators: str = "") -> str:
    return f"{decorators}\n@triton.jit\ndef kernel({', '.join(parameters)}):\n    {body}\n"


def _names(tensors: int, ints: int) -> tuple[list[str], list[str], str]:
    """The names of the arrays and of the ints, and source that defines them."""
    arrays, numbers = ["out", *(f"x{i}" for i in range(1, tensors))], [f"n{i}" for i in range(ints)]
    values = [f"{name} = array()" for name in arrays]
    values += [f"{name} = {(1024, 37, 4096, 640, 7)[i % 5]}" for i, name in enumerate(numbers)]
    return arrays, numbers, "\n".join(values) + "\n"


def _store(arrays: Sequence[str], numbers: Sequence[str], more: str = "BLOCK") -> str:
    return f"tl.store(out, tl.load({arrays[-1]}) + {' + '.join([*numbers, more])})"


def _plain(tensors: int, ints: int, target: float | None = None) -> Case:
    arrays, numbers, values = _names(tensors, ints)
    arguments = ", ".join(arrays + numbers)
    return Case(
        f"args{tensors + ints}",
        f"{tensors} tensors, {ints} int{'s' * (ints != 1)}",
        values + _kernel([*arrays, *numbers, "BLOCK: tl.constexpr"], _store(arrays, numbers)),
        f"kernel[(1,)]({arguments}, BLOCK=128)",
        target,
        f"{arguments}, BLOCK=128",
        arguments,
    )


_CONFIGS = "[triton.Config({'BLOCK': 1024}, num_warps=4), triton.Config({'BLOCK': 2048}, num_warps=8)]"
# Timing the configs would pick at random between equals, and contenders must run the same binary.
_FIRST_WINS = "lambda call, quantiles: [1.0, 1.0, 1.0]"
_AUTOTUNE = f"@triton.autotune({_CONFIGS}, key=['n0'], do_bench={_FIRST_WINS})"
_GRID = "lambda meta: (triton.cdiv(n0, meta['BLOCK']),)"


def _autotuned() -> Case:
    arrays, numbers, values = _names(8, 12)
    source = values + _kernel([*arrays, *numbers, "BLOCK: tl.constexpr"], _store(arrays, numbers), _AUTOTUNE)
    arguments = ", ".join(arrays + numbers)
    title = "8 tensors, 12 ints; autotuned; grid lambda"
    return Case("autotuned", title, source, f"kernel[{_GRID}]({arguments})", 1.50)


def _heuristic(name: str, title: str, tensors: int, ints: int, nones: int, count: int, target: float | None) -> Case:
    arrays, numbers, values = _names(tensors, ints)
    absent = [f"z{i}" for i in range(nones)]
    tests = [f"args['{tested}'] is not None" for tested in absent + arrays[1:2]]
    tests += [f"args['{tested}'] % 16 == 0" for tested in numbers]
    heuristics = ", ".join(f"'H{i}': lambda args: {test}" for i, test in enumerate(tests[:count]))
    constexprs = [f"H{i}: tl.constexpr" for i in range(count)] + ["BLOCK: tl.constexpr"]
    decorators = f"@triton.heuristics({{{heuristics}}})\n{_AUTOTUNE}"
    source = values + _kernel([*arrays, *absent, *numbers, *constexprs], _store(arrays, numbers), decorators)
    keywords = [f"{key}={key}" for key in arrays + numbers] + [f"{key}=None" for key in absent]
    return Case(name, title, source, f"kernel[{_GRID}]({', '.join(keywords)})", target)


_DESCRIPTORS = """
out, x, y = array(4096), array(4096), array(4096)
def describe(base):
    return TensorDescriptor(base, [64, 64], [64, 1], [16, 16])
a, b, c = describe(x), describe(y), describe(out)
""" + _kernel(["a", "b", "c", "ROW: tl.constexpr"], "c.store([ROW, 0], a.load([ROW, 0]) + b.load([ROW, 0]))")

ROWS = [
    _plain(3, 1, 1.13),
    _plain(8, 12, 1.20),
    _plain(16, 32, 1.50),
    _autotuned(),
    _heuristic("heuristics", "6 tensors, 4 ints as keywords; 3 heuristics over autotune", 6, 4, 0, 3, 1.65),
    Case("tma", "3 host TMA descriptors", _DESCRIPTORS, "kernel[(1,)](a, b, c, ROW=0)", 1.35, needs_hopper=True),
]


def _typical() -> Case:
    arrays, numbers, values = _names(5, 6)
    values += "x1 = parameter()\nA, B, C = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)\n"
    parameters = [*arrays, *numbers, "eps", "BLOCK: tl.constexpr", "FLAG: tl.constexpr"]
    source = values + _kernel(parameters, _store(arrays, numbers, "eps + A + B + C"))
    call = f"kernel[(1,)]({', '.join(arrays + numbers)}, 1e-6, BLOCK=128, FLAG=True, num_warps=8)"
    return Case("typical", "14 parameters, an option, a Parameter, 3 globals", source, call, needs_torch=True)


def _widest() -> Case:
    arrays, numbers, values = _names(30, 60)
    constants = {f"C{i}": ("tl.float16", "'relu'", "(16, 32)", "True", "64")[i % 5] for i in range(10)}
    values += f"args = [{', '.join(arrays + numbers[:40])}]\n"
    keywords = {**{name: name for name in numbers[40:]}, "strides": "(64, 1, 7)", "pair": "(x1, x2)", **constants}
    values += f"kwargs = dict({', '.join(f'{key}={value}' for key, value in keywords.items())})\n"
    parameters = [*arrays, *numbers, "strides", "pair", *(f"{name}: tl.constexpr" for name in constants)]
    source = values + _kernel(parameters, _store(arrays, numbers, "strides[2]"))
    return Case("widest", "102 parameters by * and **", source, "kernel[(1,)](*args, **kwargs)")


def _variant(of: Case, name: str, title: str, more: str = "", **changes: object) -> Case:
    plain = dataclasses.replace(of, name=name, title=title, source=of.source + more, target=None, example=None)
    return dataclasses.replace(plain, **changes)  # type: ignore[arg-type]


_SMALL = ROWS[0]
_SUBCLASS = f"""
class Tuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)
kernel = Tuner(kernel.fn, kernel.arg_names, kernel.configs, ['n0'], None, None, do_bench={_FIRST_WINS})
"""
_DEVICE_DESCRIPTOR = """
out, x, scratch = array(4096), array(4096), array(4096)
triton.set_allocator(lambda size, alignment, stream: scratch)
""" + _kernel(
    ["out", "x", "n"],
    "tl.store(out, tl.sum(tl.make_tensor_descriptor(x, [n, 64], [64, 1], [16, 16]).load([0, 0])))",
)
_GLUON = """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
out, x = array(), array()
@gluon.jit
def kernel(out, x, n, LAYOUT: gl.constexpr):
    at = gl.arange(0, 128, layout=LAYOUT)
    gl.store(out + at, gl.load(x + at) + n)
layout = gl.BlockedLayout([1], [32], [4], [0])
"""
_HOOK = """
@contextlib.contextmanager
def profiled():
    hook = lambda metadata: None
    triton.knobs.runtime.launch_enter_hook.add(hook)
    yield
    triton.knobs.runtime.launch_enter_hook.remove(hook)
"""

_FOREIGN = """
import functools
@contextlib.contextmanager
def on_stock_driver():
    before = triton.runtime.driver.active
    triton.runtime.driver.set_active(stock_driver())
    yield
    triton.runtime.driver.set_active(before)
stock_driver = functools.cache(triton.backends.nvidia.driver.CudaDriver)
"""

SHAPES = [
    _typical(),
    _heuristic("keywords", "34 parameters as keywords, 8 heuristics, 5 None", 10, 10, 5, 8, None),
    _widest(),
    _variant(ROWS[3], "subclass", "an Autotuner subclass that overrides run", _SUBCLASS),
    _variant(
        _SMALL,
        "fresh",
        "another tensor and size on every call",
        "pool = [array() for _ in range(200)]\n",
        call="kernel[(1 + i % 3,)](out, pool[i], pool[199 - i], 1000 + i, BLOCK=128)",
    ),
    _variant(
        _SMALL, "alternating", "two specializations in turn", call="kernel[(1,)](out, x1, x2, 16 + i % 2, BLOCK=128)"
    ),
    _variant(_SMALL, "rotation", "200 specializations in rotation", call="kernel[(1,)](out, x1, x2, n0, BLOCK=i)"),
    _variant(
        ROWS[5],
        "rebuilt",
        "3 descriptors made on every call",
        call="kernel[(1,)](describe(x), describe(y), describe(out), ROW=0)",
    ),
    Case("scratch", "a device-side descriptor", _DEVICE_DESCRIPTOR, "kernel[(1,)](out, x, 64)", needs_hopper=True),
    _variant(_SMALL, "pdl", "launch_pdl", call=_SMALL.call[:-1] + ", launch_pdl=True)", needs_hopper=True),
    Case("gluon", "Gluon with a layout argument", _GLUON, "kernel[(1,)](out, x, 7, LAYOUT=layout)"),
    _variant(
        _SMALL,
        "compiled",
        "CompiledKernel[grid]",
        "compiled = kernel.warmup(out, x1, x2, n0, BLOCK=128, grid=(1,))\n",
        call="compiled[(1, 1, 1)](out, x1, x2, n0, 128)",
    ),
    _variant(_SMALL, "hook", "with a profiler hook", _HOOK, context="profiled()"),
    _variant(_SMALL, "threads", "four threads at once", threads=4),
    Case(
        "left",
        "a launch that is left to Triton",
        "out, x = array(), array()\n" + _kernel(["out", "x", "debug: tl.constexpr"], "tl.store(out, tl.load(x) + 1)"),
        "kernel[(1,)](out, x)",
        is_fast=False,
    ),
    _variant(
        _SMALL,
        "foreign",
        "under another driver",
        _FOREIGN,
        context="on_stock_driver()",
        is_fast=False,
        needs_torch=True,
    ),
]


def generated(seed: int, count: int) -> Case:
    """`count` parameters of mixed kinds, spelled at random."""
    choose = random.Random(seed)
    runtime = ["array()"] * 5 + ["1", "16", "37", "4096", "2**40", "0.5", "True", "None", "(array(), 3)", "(64, 1)"]
    constant = ["64", "True", "'silu'", "tl.bfloat16", "0.25", "None", "(2, 4)"]
    names = [f"p{i}" for i in range(count)]
    is_constant = [i > 0 and choose.random() < 0.2 for i in range(count)]
    values = ["out" if i == 0 else choose.choice(constant if is_constant[i] else runtime) for i in range(count)]
    source = "out = array()\n" + "".join(f"{name} = {value}\n" for name, value in zip(names, values, strict=True))
    parameters = [name + ": tl.constexpr" * fixed for name, fixed in zip(names, is_constant, strict=True)]
    source += _kernel(parameters, "tl.store(p0, 7.0)" if count else "pass")
    positional = choose.randint(0, count)
    keywords = choose.sample(names[positional:], count - positional)
    spelled = ", ".join([*names[:positional], *(f"{name}={name}" for name in keywords)])
    arguments = ", ".join(name for name, fixed in zip(names, is_constant, strict=True) if not fixed)
    title = f"{count} random parameter{'s' * (count != 1)} (seed {seed})"
    return Case(f"random{count}", title, source, f"kernel[(1,)]({spelled})", None, spelled, arguments)


GENERATED = [generated(seed, count) for seed, count in enumerate((0, 1, 5, 11, 27, 64, 128, 1000))]
ALL = ROWS + SHAPES + GENERATED
