"""torch's tensors and its compiler. The recording driver takes CPU tensors for device memory."""

import copy
import pickle
import sys
import weakref

import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import fastlaunch

from features import POINTER_QUERY
from oracle import same_as_triton, same_error, same_launches, total
from samples import OUT, X, Y, add, anything, made_from, tuned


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
        from samples import *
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
        from samples import *
        fastlaunch.torch_private.address_of = lambda torch, symbol: 0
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

    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda **_: True)
    for module in [module for name, module in sys.modules.items() if name.startswith("torch._dynamo")]:
        if "has_triton" in vars(module):
            monkeypatch.setattr(module, "has_triton", lambda **_: True)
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


def test_a_tensor_without_an_address_raises_and_prints_nothing(driver, torch, capfd):
    x, overwritten = torch.ones(2, 4), torch.ones(4)
    torch._C._set_throw_on_mutable_data_ptr(overwritten)
    ways = [
        lambda launch: launch(x.to_sparse()),
        lambda launch: launch((x.to_sparse(), 1)),
        lambda launch: torch.vmap(lambda row: launch(row) and row)(x),
        lambda launch: torch.func.grad(lambda row: launch(row) and row.sum())(x),
        lambda launch: launch(overwritten),
    ]
    for way in ways:
        same_error(driver, lambda: triton.jit(anything), lambda k: k[(1,)](x), lambda k, way=way: way(k[(1,)]))
    assert capfd.readouterr() == ("", "")


def test_a_lazy_clone_gets_memory_of_its_own(driver, torch):
    def scenario():
        kernel, x = triton.jit(anything), torch.ones(8)
        for _ in range(2):
            kernel[(1,)](x)
        clone = x._lazy_clone()
        kernel[(1,)](clone)
        return driver.take()[-1].integer(0) == clone.data_ptr() != x.data_ptr()

    assert same_as_triton(driver, scenario)[0]


def test_the_fields_of_this_torchs_tensors_are_found(torch):
    assert fastlaunch.torch_private.tensor_access()[-1]


def test_a_torch_whose_fields_are_not_found_is_read_through_its_functions(python, torch):
    python("""
        import fastlaunch.testing
        driver = fastlaunch.testing.start()
        import torch
        from samples import *
        del torch._C._set_throw_on_mutable_data_ptr
        assert fastlaunch.torch_private.tensor_access()[-1] == []
        fastlaunch.install()
        kernel, x = tuned(), torch.empty(8)
        for _ in range(3):
            kernel[lambda meta: (1,)](x, x[1:], x, 5)
        assert driver.take()[-1].integer(1) == x.data_ptr() + 4 and fastlaunch.stats(kernel).fast == 2
        assert driver.calls["cuPointerGetAttribute"] == 0
    """)


@pytest.mark.parametrize("kind", ["tensor", "parameter", "wrapper", "wrapped", "in a tuple"])
def test_an_instance_with_its_own_data_ptr_is_asked(driver, torch, kind):
    x = torch.empty(8)

    def scenario():
        tensor = torch.nn.Parameter(x) if kind == "parameter" else x.detach()
        tensor.label = "has a dict"
        given = triton.reinterpret(tensor, tl.int32) if kind.startswith("wrap") else tensor
        owner, kernel = given if kind == "wrapper" else tensor, triton.jit(anything)
        for change in (None, 0x1230, 0x1234, None):
            vars(owner).pop("data_ptr", None)
            if change:
                owner.data_ptr = lambda change=change: change
            for _ in range(2):
                kernel[(1,)]((given,) if kind == "in a tuple" else given)

    launches = same_as_triton(driver, scenario)[1]
    assert [launch.integer(0) for launch in launches[1::2]] == [x.data_ptr(), 0x1230, 0x1234, x.data_ptr()]


def test_an_address_is_taken_from_a_tensors_first_attribute(driver, torch):
    """From Python 3.14, a tensor holds its first attributes without a dict."""
    x = torch.empty(8)

    def scenario():
        kernel, subclass = triton.jit(anything), type("Sub", (torch.Tensor,), {})
        for address in (None, None, 0x1230, 0x1240):
            tensor = x.as_subclass(subclass)
            if address:
                tensor.data_ptr = lambda address=address: address
            kernel[(1,)](tensor)

    assert [launch.integer(0) for launch in same_as_triton(driver, scenario)[1][2:]] == [0x1230, 0x1240]


def test_subclasses_that_change_nothing_are_read_without_the_driver(fast, torch):
    x = torch.empty(8)
    subclass, weight = type("Sub", (torch.Tensor,), {}), type("Weight", (torch.nn.Parameter,), {})
    kernel = tuned()
    for _ in range(3):
        fast.reset()
        kernel[lambda meta: (1,)](x.as_subclass(subclass), weight(x[4:]), triton.reinterpret(x, tl.float32), 5)
    assert [fast.launches[-1].integer(at) - x.data_ptr() for at in range(3)] == [0, 16, 0]
    assert fast.calls[POINTER_QUERY] == 0 and total("fast") == 2


@pytest.mark.parametrize("when", ["defined", "assigned later", "assigned to a base"])
@pytest.mark.parametrize("what", ["data_ptr", "dtype", "__torch_function__", "__getattribute__"])
def test_a_subclass_that_changes_its_address_or_dtype_is_asked(driver, torch, what, when):
    def torch_function(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return 0x1234 if function is torch.Tensor.data_ptr else function(*args, **(kwargs or {}))

    def getattribute(self, name):
        return (lambda: 0x1234) if name == "data_ptr" else torch.Tensor.__getattribute__(self, name)

    override = {
        "data_ptr": lambda self: 0x1234,
        "dtype": property(lambda self: torch.int32),
        "__torch_function__": classmethod(torch_function),
        "__getattribute__": getattribute,
    }[what]
    x = torch.empty(8)

    def scenario():
        base = type("Base", (torch.Tensor,), {})
        subclass = type("Sub", (base,), {what: override} if when == "defined" else {})
        kernel, tensor = tuned(), x.as_subclass(subclass)
        for given in (x, x, tensor, tensor):
            kernel[(1,)](given, x, x, 5)
        setattr(base if when == "assigned to a base" else subclass, what, override)
        for _ in range(2):
            kernel[(1,)](tensor, x, x, 5)
        return list(kernel.cache)

    launches = same_as_triton(driver, scenario)[1]
    assert launches[-1] != launches[3]


def test_a_reinterpreted_tensor_is_read_afresh(driver, torch):
    x, other = torch.empty(8), torch.empty(8)

    def scenario():
        kernel, wrapper = triton.jit(anything), triton.reinterpret(x, tl.int32)
        for base, dtype in [(x, tl.int32), (x[1:], tl.int32), (x, tl.uint8), (X, torch.float16)] * 2:
            wrapper.base, wrapper.dtype = base, dtype
            kernel[(1,)](wrapper)
        for _ in range(2):
            wrapper.base = x
            kernel[lambda meta: (setattr(meta["value"], "base", other) or 1,)](wrapper)

    assert same_as_triton(driver, scenario)[1][-1].integer(0) == other.data_ptr()


def test_torch_dtypes_as_constexprs_and_tuning_keys(driver, torch):
    def scenario():
        kernel = tuned(made_from("n, DTYPE: tl.constexpr, BLOCK: tl.constexpr"), key=["DTYPE"])
        kernels = [kernel[(1,)](5, dtype) for dtype in (torch.float16, torch.int8, torch.cfloat, torch.cdouble) * 2]
        return list(kernel.cache), [kernels.index(each) for each in kernels]

    assert same_as_triton(driver, scenario, fast=4)[0][1] == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("by_position", [False, True])
def test_a_new_descriptor_is_checked_as_triton_checks_it(by_position, driver, torch):
    x = torch.empty(4096, dtype=torch.float16)
    good = {"base": x, "shape": [64, 64], "strides": (64, 1), "block_shape": [16, 16]}
    changes = [
        *[{"base": base} for base in (x, x[1:], x[8:], x.float(), x.char(), x.to_sparse(), None)],
        *[{"shape": shape} for shape in ([64], [64, 0], [-1, 64], [2**40, 64], torch.Size([8, 8]), None)],
        *[{"strides": strides} for strides in ([64], [4, 1], [8, 1], [0, 1], [64, 2])],
        *[{"block_shape": block} for block in ([16], [16, 3], [0, 16], [1024, 1024], [2048, 1024], [16.0, 16])],
        *[dict.fromkeys(("shape", "strides", "block_shape"), [8] * (rank - 1) + [1][:rank]) for rank in (0, 1, 5, 6)],
        *[{"base": base, "padding": padding} for base in (x, x.short()) for padding in ("nan", "one")],
        {"base": x.float(), "strides": [4, 1]},
        {"base": x.char(), "strides": [8, 1]},
        {"round_f32_to_tf32": True},
    ]

    tensors = x, x.float(), x.char(), x

    def outcome(change):
        given = good | change
        try:
            made = TensorDescriptor(*given.values()) if by_position else TensorDescriptor(**given)
            return [(name, id(value)) for name, value in vars(made).items()]
        except Exception as error:
            return type(error), str(error)[:20]

    def scenario():
        kernel = triton.jit(anything)
        for tensor in tensors:
            kernel[(1,)](tensor)
        return list(map(outcome, changes))

    outcomes = same_as_triton(driver, scenario)[0]
    assert 10 < sum(isinstance(each, tuple) for each in outcomes) < len(changes) - 10


def describe(base):
    """From new code, since Python 3.13 and later run `__init__` themselves at a call that is made often."""
    return eval("TensorDescriptor(base, [64, 64], [64, 1], [16, 16])", globals(), locals())


def test_a_valid_descriptor_is_made_without_tritons_code(fast, torch):
    def functions_run():
        names = []
        sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_name))
        try:
            describe(x)
        finally:
            sys.setprofile(None)
        return {"__init__", "__post_init__"} & set(names)

    x = torch.empty(4096, dtype=torch.float16)
    triton.jit(anything)[(1,)](x)
    made = copy.copy(describe(x))  # which adds to the class
    assert (vars(describe(x)), functions_run()) == (vars(made), set())
    fastlaunch.uninstall()
    assert (vars(describe(x)), functions_run()) == (vars(made), {"__init__", "__post_init__"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("triton.tools.tensor_descriptor.validate_block_shape", lambda shape: int("refused")),
        ("triton._utils.TRITON_MAX_TENSOR_NUMEL", 16),
    ],
)
def test_a_patched_check_of_block_shapes_is_made(name, value, fast, torch, monkeypatch):
    x = torch.empty(4096, dtype=torch.float16)
    triton.jit(anything)[(1,)](x)
    describe(x)
    monkeypatch.setattr(name, value)
    with pytest.raises(ValueError, match=r"refused|exceeds"):
        describe(x)


@pytest.mark.parametrize("patch", ["__init__", "__post_init__", "__setattr__", "shape", "defaults", "subclass"])
def test_a_patched_descriptor_class_makes_its_own(patch, driver, torch):
    x, init = torch.empty(4096, dtype=torch.float16), TensorDescriptor.__init__
    patches = {
        "__init__": lambda self, *args: init(self, *args, "nan"),
        "__post_init__": lambda self: setattr(self, "padding", "nan"),
        "__setattr__": lambda self, name, value: vars(self).update({name: value, "last": name}),
        "shape": property(lambda self: [8, 8], lambda self, _: None),
    }

    def scenario():
        kernel = triton.jit(anything)
        for _ in range(2):
            kernel[(1,)](x)
        before = [describe(x) for _ in range(2)]
        with pytest.MonkeyPatch.context() as patcher:
            if patch == "defaults":
                patcher.setattr(init, "__defaults__", ("nan", *init.__defaults__[1:]))
            elif patch == "subclass":
                child = type("Child", (TensorDescriptor,), {"__post_init__": patches["__post_init__"]})
                patcher.setitem(globals(), "TensorDescriptor", child)
            else:
                patcher.setattr(TensorDescriptor, patch, patches[patch], raising=False)
            during = [describe(x) for _ in range(2)]
        return [vars(made) | {"base": made.base is x} for made in (*before, *during, describe(x))]

    outcomes = same_as_triton(driver, scenario)[0]
    assert outcomes[0] == outcomes[-1] != outcomes[2]
