"""Plain functions, so that each test can make kernels of them that have never been launched."""

import sys

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fastlaunch.bench.comparison import run_source
from fastlaunch.testing import Buffer

X, Y, OUT = (Buffer(tl.float32) for _ in range(3))


class Ranged(Buffer):
    """An array that tells Triton's AMD back end how many bytes it spans."""

    def __init__(self, size, address=0x1000):
        super().__init__(tl.float32, address)
        self.size = size

    def ptr_range(self):
        return self.size


def add(x, y, out, n, BLOCK: tl.constexpr = 128):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


def anything(value):
    pass


def store_constant(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


def copy_tile(source, out):
    out.store([0, 0], source.load([0, 0]))


def copy_with_device_descriptor(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [16, 64])
    target = tl.make_tensor_descriptor(out, [rows, 64], [64, 1], [16, 64])
    target.store([tl.program_id(0) * 16, 0], source.load([tl.program_id(0) * 16, 0]))


def made_from(parameters, body="pass", namespace=None, **options):
    """A kernel with the given parameter list."""
    namespace = {} if namespace is None else namespace
    namespace |= {"__name__": "generated", "tl": tl}
    return triton.jit(run_source(f"def kernel({parameters}):\n    {body}\n", namespace)["kernel"], **options)


class Float16:
    """A dtype with all that descriptors ask of torch's."""

    itemsize, is_floating_point = 2, True

    def __str__(self):
        return "float16"


class Float32(Float16):
    itemsize = 4

    def __str__(self):
        return "float32"


FLOAT16, FLOAT32 = Float16(), Float32()


def descriptor(address=0x1000, shape=(64, 64), block=(16, 16), dtype=FLOAT16, **fields):
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * size)
    return TensorDescriptor(Buffer(dtype, address), list(shape), strides, list(block), **fields)


def tuned(function=add, configs=None, key=("n",), best=0, **options):
    """An autotuned kernel whose config number `best` is always the fastest. `.timed` counts the timings."""
    configs = configs or [triton.Config({"BLOCK": 64}, num_warps=2), triton.Config({"BLOCK": 256}, num_warps=8)]
    timed = []

    def do_bench(call, quantiles):
        call()
        timed.append(None)
        wanted = best(len(timed)) if callable(best) else best
        return [float((len(timed) - 1) % len(configs) != wanted)] * 3

    inner = function if hasattr(function, "run") else triton.jit(function)
    kernel = triton.autotune(configs, list(key), do_bench=do_bench, **options)(inner)
    kernel.timed = timed
    return kernel


def hide_torch():
    """Make `import torch` fail, as if it were not installed."""

    class Finder:
        @staticmethod
        def find_spec(name, *_):
            if name == "torch":
                raise ModuleNotFoundError("No module named 'torch'", name=name)

    assert "torch" not in sys.modules
    sys.meta_path.insert(0, Finder)
