"""torch's tensors and its compiler. The recording driver takes CPU tensors for device memory."""

import copy
import pickle
import sys
import weakref

import pytest
import triton

import fastlaunch

from kernels import OUT, X, Y, add, anything, tuned
from oracle import same_as_triton, same_error, same_launches, total


def test_every_dtype_and_alignment(driver, torch):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 "
    names += "float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
    tensors = [torch.empty(64, dtype=getattr(torch, name)) for name in names.split()]
    x = torch.empty(64)
    tensors += [x[1:], x[4:], x[:0], x[64:], torch.empty(0), x[3], torch.nn.Parameter(x), torch.empty(4, device="meta")]
    tensors += [triton.reinterpret(x, triton.language.int32), torch.Size([1, 16, 5])]
    same_launches(driver, lambda: triton.jit(anything), *[(tensor,) for tensor in tensors])


def test_plain_tensors_are_read_without_python(fast, torch):
    kernel, x, calls = triton.jit(anything), torch.empty(4), []
    kernel[(1,)](x)

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    with Spy():
        kernel[(1,)](x)
    assert calls == [] and total("fast") == 1


@pytest.mark.parametrize("kind", ["complex64", "uint4", "sparse"])
def test_a_tensor_that_triton_refuses(driver, torch, kind):
    bad = torch.eye(2).to_sparse() if kind == "sparse" else torch.empty(4, dtype=getattr(torch, kind))
    good = torch.empty(4, dtype=torch.uint8)
    same_error(
        driver, lambda: triton.jit(anything), lambda k: k[(1,)](good), lambda k: k[(1,)](bad), "anything", "'value'"
    )


def test_a_tensor_that_moves_is_followed_and_none_is_held(fast, torch):
    kernel, tensor, other = triton.jit(anything), torch.empty(4), torch.empty(8)
    parameter = torch.nn.Parameter(torch.empty(4))
    for _ in range(2):
        kernel[(1,)]((tensor, parameter))
    tensor.set_(other)
    parameter.data = other[4:]
    kernel[(1,)]((tensor, parameter))
    last = fast.take()[-1]
    assert (last.integer(0), last.integer(1), total("fast")) == (other.data_ptr(), other.data_ptr() + 16, 2)
    gone = weakref.ref(tensor), weakref.ref(parameter)
    del tensor, parameter
    assert gone[0]() is gone[1]() is None


def test_a_tensor_that_a_grid_callable_moves_is_followed(driver, torch):
    first, second = torch.empty(2, 8)

    def scenario():
        kernel = triton.jit(anything)
        for _ in range(2):
            tensor = first.detach()
            kernel[lambda meta: (meta["value"].set_(second).dim(),)](tensor)

    assert same_as_triton(driver, scenario)[1][1].integer(0) == second.data_ptr()


def test_a_subclass_or_a_patched_data_ptr_is_asked(driver, torch, monkeypatch):
    class Shifted(torch.Tensor):
        def data_ptr(self):
            return super().data_ptr() + 4

    x = torch.empty(8)

    def scenario():
        kernel = triton.jit(anything)
        for tensor in (x, x.as_subclass(Shifted)) * 2:
            kernel[(1,)](tensor)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "data_ptr", lambda self: 0x1230, raising=False)
            kernel[(1,)](x)

    same_as_triton(driver, scenario)


def test_the_first_tensor_of_a_process_misses_only_once(python, torch):
    python("""
        import fastlaunch.testing
        driver = fastlaunch.testing.start()
        import torch
        from kernels import *
        fastlaunch.install()
        kernel = triton.jit(add)
        for x in [torch.empty(8)] * 2 + [torch.empty(8).half()] * 2:
            kernel[(1,)](x, torch.nn.Parameter(x), x, 5)
        assert (fastlaunch.stats(kernel).misses, fastlaunch.stats(kernel).fast) == (2, 2)
        assert driver.calls["cuFuncGetParamInfo"] == 2 * 6  # none past the last, which compute-sanitizer would report
    """)


def test_a_torch_that_cannot_be_read_in_c_works_through_data_ptr(python, torch):
    python("""
        import fastlaunch.testing
        driver = fastlaunch.testing.start()
        import torch
        from kernels import *
        fastlaunch.torch_private._address = lambda torch, symbol: 0
        fastlaunch.install()
        kernel, x = tuned(), torch.empty(8)
        for _ in range(3):
            kernel[(1,)](x, x[1:], x, 5)
        assert driver.take()[-1].integer(1) == x.data_ptr() + 4 and fastlaunch.stats(kernel).fast == 2
    """)


def test_tuning_keys_name_torch_dtypes_as_triton_does(driver, torch):
    tensors = torch.empty(8), torch.nn.Parameter(torch.empty(8).half()), torch.empty(8, dtype=torch.int8)

    def scenario():
        kernel = tuned()
        for x in tensors * 2:
            for _ in range(3):
                kernel[(1,)](x, x, x, 5)
        return list(kernel.cache), len(kernel.timed)

    same_as_triton(driver, scenario)


def test_a_warm_kernel_pickles_as_inductor_pickles_it(fast):
    kernel = tuned()
    for _ in range(2):
        compiled = kernel[(1,)](X, Y, OUT, 5)
    for state in (vars(kernel)["_fastlaunch"], vars(kernel.fn)["_fastlaunch"]):
        assert pickle.loads(pickle.dumps(state)) is copy.deepcopy(state) is None
        assert b"fastlaunch" not in pickle.dumps(state)
    assert copy.deepcopy(compiled._run) is compiled._run

    # Stock kernels cannot be deep-copied with their lock, nor their globals, so a caller names those.
    jit = kernel.fn
    shared = {id(part): part for part in (jit._hash_lock, jit.__globals__, *jit.device_caches[0])}
    twin = copy.deepcopy(kernel, shared)
    for _ in range(2):
        twin[(1,)](X, Y, OUT, 5)
    assert twin.fn is not jit and len(set(fast.take()[-3:])) == 1


KERNELS = {
    "plain": lambda: triton.jit(add),
    "autotuned": lambda: triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], [])(
        triton.jit(add)
    ),
    "heuristic": lambda: triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["n"])})(triton.jit(add)),
}


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("kind", KERNELS)
def test_dynamo_traces_the_same_graph(driver, torch, monkeypatch, kind, saved):
    import torch.utils._triton

    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
    for module in [module for name, module in sys.modules.items() if name.startswith("torch._dynamo")]:
        if "has_triton" in vars(module):
            monkeypatch.setattr(module, "has_triton", lambda: True)
    graphs = []

    def backend(graph, example):
        graphs.append([(str(node.target), node.kwargs.get("grid")) for node in graph.graph.nodes])
        return lambda *args: (args[0],)

    for switch in (fastlaunch.uninstall, fastlaunch.install):
        switch()
        torch._dynamo.reset()
        kernel = KERNELS[kind]()
        launcher = kernel[(3,) if kind == "plain" else lambda meta: (3,)]

        def function(x, kernel=kernel, launcher=launcher):
            out = torch.empty_like(x)
            (launcher if saved else kernel[(triton.cdiv(x.numel(), 64),)])(x, x, out, x.numel())
            return out

        torch.compile(function, backend=backend, fullgraph=True)(torch.empty(130))
    assert graphs[0] == graphs[1] and "triton_kernel_wrapper" in str(graphs[1])
