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
    needs_nvidia: bool = False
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
layout = gl.BlockedLayout([1], [triton.runtime.driver.active.get_current_target().warp_size], [4], [0])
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
        target=1.9,
    ),
    Case("scratch", "a device-side descriptor", _DEVICE_DESCRIPTOR, "kernel[(1,)](out, x, 64)", needs_hopper=True),
    _variant(
        _SMALL, "pdl", "launch_pdl", call=_SMALL.call[:-1] + ", launch_pdl=True)", needs_hopper=True, needs_nvidia=True
    ),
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
        needs_nvidia=True,  # the floor is taken from fastlaunch's launcher, which only its own driver makes here
    ),
    _variant(
        _SMALL,
        "foreign",
        "under another driver",
        _FOREIGN,
        context="on_stock_driver()",
        is_fast=False,
        needs_nvidia=True,
        needs_torch=True,
    ),
]


_SUBCLASSES = """
import torch
class Sub(torch.Tensor):
    pass
class Weight(torch.nn.Parameter):
    pass
def weight(tensor):
    made = Weight(tensor)
    made.weight_loader = print
    return made
"""
_OTHER_ARRAYS = """
class Array:
    def __init__(self, array):
        self.array, self.address, self.dtype = array, array.data_ptr(), tl.float32
    def data_ptr(self):
        return self.address
"""
_ORDERS = """
import itertools, random
given = dict(KEYWORDS)
orders = [dict(random.Random(seed).sample(list(given.items()), len(given))) for seed in range(1000)]
orders = itertools.cycle(orders)
"""


def _converted(of: Case, name: str, title: str, source: str, convert: str, count: int, **changes: object) -> Case:
    """The case with each of its `count` arrays passed through the expression `convert`, which names it `x`."""
    arrays = ", ".join(_names(count, 0)[0])
    return _variant(of, name, title, f"{source}{arrays} = [{convert} for x in ({arrays})]\n", **changes)


def _reordered(of: Case, name: str, title: str, tensors: int, ints: int, more: str = "") -> Case:
    keywords = ", ".join(f"{key}={key}" for names in _names(tensors, ints)[:2] for key in names) + more
    call = f"{of.call.rpartition('](')[0]}](**next(orders))"
    return _variant(of, name, title, _ORDERS.replace("KEYWORDS", keywords), call=call)


def _spelled(name: str, title: str, parameters: str, arguments: str, more: str = "", needs_torch: bool = False) -> Case:
    """Three arrays, then the given parameters."""
    source = "out, x, y = array(), array(), array()\n" + more + _kernel(["out, x, y", parameters], "tl.store(out, 7.0)")
    return Case(name, title, source, f"kernel[(1,)](out, x, y, {arguments})", needs_torch=needs_torch)


def _gridded(name: str, title: str, grid: str, more: str = "") -> Case:
    return _variant(_SMALL, name, title, more, call=_SMALL.call.replace("(1,)", grid))


_ACTIVATION = "@triton.jit\ndef silu(x):\n    return x\n"
_OPTIONS = """
import dataclasses, enum
class Mode(enum.Enum):
    FAST = 1
@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int = 16
    swizzle: str = "none"
mode, tiling = Mode.FAST, Tiling()
"""
_FOUR = "a: tl.constexpr, b: tl.constexpr, c: tl.constexpr, d: tl.constexpr"
_KEYED_BY_DTYPE = _AUTOTUNE.replace("['n0']", "['n0', 'DTYPE']")
_PRE_HOOK = "for config in kernel.configs:\n    config.pre_hook = lambda args: args['out']\n"

_FROM_TENSOR = "TensorDescriptor.from_tensor({}, [16, 16])"
_JIT_OPTIONS = """
kernel = triton.jit(
    kernel.fn, do_not_specialize=["n0"], do_not_specialize_on_alignment=["x1"], launch_metadata=lambda *_: {}
)
"""
_WORN_CLASS = """
tuner = kernel.fn
tuner.__class__ = type("Worn", (type(tuner),), {})
for count in range(2000):  # from Python 3.13, more changes than a class has versions
    type(tuner).count = getattr(tuner, "count", 0) + 1
"""

# Other ways in which libraries spell a launch.
SPELLINGS = [
    _converted(_SMALL, "tensor-subclass", "a Tensor subclass", _SUBCLASSES, "x.as_subclass(Sub)", 3, needs_torch=True),
    _converted(
        ROWS[3],
        "tuned-subclass",
        "a Tensor subclass, autotuned",
        _SUBCLASSES,
        "x.as_subclass(Sub)",
        8,
        needs_torch=True,
    ),
    _converted(_SMALL, "weight", "a Parameter subclass", _SUBCLASSES, "weight(x)", 3, needs_torch=True),
    _converted(_SMALL, "reinterpret", "triton.reinterpret", "", "triton.reinterpret(x, tl.int32)", 3, needs_torch=True),
    _converted(_SMALL, "other-arrays", "arrays that are not torch's", _OTHER_ARRAYS, "Array(x)", 3),
    _converted(ROWS[3], "tuned-arrays", "arrays that are not torch's, autotuned", _OTHER_ARRAYS, "Array(x)", 8),
    _reordered(ROWS[1], "reordered", "keywords in a new order on every call", 8, 12, ", BLOCK=128"),
    _reordered(ROWS[3], "tuned-reordered", "keywords in a new order, autotuned", 8, 12),
    _reordered(ROWS[4], "heuristics-reordered", "keywords in a new order, under heuristics", 6, 4),
    _gridded("list-grid", "a list for a grid", "[1, 1]"),
    _gridded("numpy-grid", "a NumPy int in the grid", "(blocks,)", "import numpy\nblocks = numpy.int64(1)\n"),
    _gridded("get-grid", "a grid lambda that uses meta.get", "lambda meta: (meta.get('SPLIT', 1),)"),
    _variant(_SMALL, "run", "kernel.run", call="kernel.run(out, x1, x2, n0, BLOCK=128, grid=(1,), warmup=False)"),
    _variant(ROWS[3], "pre-hook", "configs with a pre_hook", _PRE_HOOK),
    _variant(SHAPES[1], "worn-class", "8 heuristics over an often-patched class", _WORN_CLASS),
    _variant(
        _SMALL,
        "unspecialized",
        "do_not_specialize and launch_metadata",
        _JIT_OPTIONS,
        call="kernel[(1,)](out, x1, x2, i, BLOCK=128)",
    ),
    _variant(
        _SMALL,
        "helpers",
        "cdiv and next_power_of_2 in the call; options by **",
        "extra = {'num_warps': 4, 'num_stages': 1}\n",
        call="kernel[(triton.cdiv(n0, 1024),)](out, x1, x2, n0, BLOCK=triton.next_power_of_2(n0), **extra)",
    ),
    _spelled("strides", "strides by *", "s0, s1", "*x.stride(), *y.stride()", needs_torch=True),
    _spelled("large", "ints over 2**30", "a, b, c, d", "2**31 - 1, 2**33, 2**40, -2**35"),
    _spelled("tuples", "tuples of tensors and strides", "pointers, strides", "(x, y, out), (4096, 64, 1)"),
    _spelled("dtypes", "constexpr dtypes and strings", _FOUR, "tl.bfloat16, tl.float32, 'silu', 0.5"),
    _spelled("function", "a constexpr function", "f: tl.constexpr, args", "silu, (1.0, 7.0)", _ACTIVATION),
    _spelled("enum", "a constexpr enum", "mode: tl.constexpr", "mode", _OPTIONS),
    _spelled("dataclass", "a constexpr dataclass", "tiling: tl.constexpr", "tiling", _OPTIONS),
    _spelled("torch-dtype", "a constexpr torch dtype", "DTYPE: tl.constexpr", "x.dtype", needs_torch=True),
    _spelled(
        "annotated", "annotated scalars", "a: tl.int64, b: tl.float32, c: tl.uint32, d: tl.int1", "7, 0.5, 3, True"
    ),
    dataclasses.replace(
        _spelled("options", "four options", "n", "7, num_warps=4, num_stages=3, maxnreg=None, enable_fp_fusion=False"),
        needs_nvidia=True,
    ),
    Case(
        "tuned-by-dtype",
        "autotuned with a torch dtype in the key",
        "out = array()\n"
        + _kernel(["out, n0, DTYPE: tl.constexpr, BLOCK: tl.constexpr"], "tl.store(out, 7.0)", _KEYED_BY_DTYPE),
        "kernel[(1,)](out, 1024, out.dtype)",
        needs_torch=True,
    ),
    _variant(
        ROWS[5],
        "from-tensor",
        "3 descriptors by from_tensor on every call",
        "x, y, tiles = (each.view(64, 64) for each in (x, y, out))\n",
        call="kernel[(1,)]({}, {}, {}, ROW=0)".format(*map(_FROM_TENSOR.format, ("x", "y", "tiles"))),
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
ALL = ROWS + SHAPES + SPELLINGS + GENERATED
