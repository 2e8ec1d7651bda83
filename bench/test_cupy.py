"""CuPy arrays as arguments, beside CuPy's own RawKernel."""

import numpy as np
import pytest

import fastlaunch
from fastlaunch import _launch
from fastlaunch.bench import cases
from fastlaunch.bench.comparison import Comparison, Contender, loop, run_source


@pytest.mark.parametrize("case", cases.ROWS[:3], ids=lambda case: case.name)
def test_cupy_arguments(case, gpu, run_comparison):
    import triton

    cupy = pytest.importorskip("cupy")
    scope = {"__name__": "cupy_case", "triton": triton, "tl": triton.language, "fastlaunch": fastlaunch}
    scope["array"] = lambda: cupy.ones(1024, "float32")
    run_source(f"{case.source}\nhandle = fastlaunch.prepare(kernel, {case.example})", scope)
    ours = loop(f"handle[(1,)]({case.arguments})", scope)
    caught = []
    _launch.intercept(caught.append)
    ours(1)
    _launch.intercept(None)

    # The same cubin, with its ints converted beforehand and its two scratch pointers spelled out.
    cubin = next(path for name, path in caught[0].owner.metadata_group.items() if name.endswith(".cubin"))
    theirs = {name: np.int32(value) if type(value) is int else value for name, value in scope.items()}
    theirs |= {"raw": cupy.RawModule(path=cubin).get_function("kernel"), "null": np.uint64(0)}
    contenders = {
        "floor": Contender(lambda calls: _launch.launch_packed(caught[0], 0, calls)),
        "RawKernel": Contender(loop(f"raw((1,), (128,), ({case.arguments}, null, null))", theirs)),
        "fastlaunch": Contender(ours),
    }
    out = fastlaunch.pointer(scope["out"])
    effects = [gpu.effect(lambda burst=contender.burst: burst(1), out) for contender in contenders.values()]
    assert effects[0][0] > 0 and effects[0] == effects[1] == effects[2]
    run_comparison(Comparison(gpu, contenders), case.title)
