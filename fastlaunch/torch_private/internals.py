"""What graphs take from torch outside its public interface. If any of it is missing, graphs run plainly."""

import contextlib
import ctypes
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

from fastlaunch import _launch, torch_private
from fastlaunch.triton_backend import kinds

_C: Any = torch._C
_REQUIRED = """
    DisableTorchFunction _EnableTorchFunction _are_functorch_transforms_active _dispatch_keys
    _disabled_torch_function_impl
    _dynamo.eval_frame.get_eval_frame_callback _dynamo.guards._empty_strided_cpu _dynamo.guards._empty_strided_cuda
    _get_function_stack_at _increment_version _is_any_autocast_enabled _is_torch_function_enabled _is_tracing
    _is_torch_function_all_disabled _jit_get_schemas_for_operator _len_torch_dispatch_stack _len_torch_function_stack
    _pop_torch_function_stack _push_on_torch_function_stack _set_conj _set_neg _get_fp32_precision_getter
    _get_sdp_priority_order _set_sdp_priority_order _VariableFunctions _nn _fft _linalg _special
"""
_REQUIRED_WITH_CUDA = """
    _cuda_beginAllocateCurrentThreadToPool _cuda_endAllocateToPool _cuda_releasePool _cuda_synchronize _cuda_emptyCache
"""
_ODD_KEYS = "Python ZeroTensor Functionalize FuncTorchBatched FuncTorchGradWrapper NestedTensor Quantized"
_THREAD_KEYS = "_ZN3c104impl26raw_local_dispatch_key_setE"  # c10::impl::raw_local_dispatch_key_set
_REQUIRES_GRAD = "_ZNK3c1010TensorImpl13requires_gradEv"  # c10::TensorImpl::requires_grad() const
_IMPLEMENTATION_WORDS = 25  # a C++ tensor has at least this many, and its dispatch keys are among them
_LEADING_WORDS, _GRAD_BYTES = 8, 160  # in which `_grad_offsets` looks

Getter = Callable[[], Any]


@functools.cache
def why_unsupported() -> str | None:
    """The first call also introduces torch to the core."""
    names = _REQUIRED + _REQUIRED_WITH_CUDA * (torch.version.cuda is not None)
    try:
        operator.attrgetter(*names.split())(_C)
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
            _attach_tensor_reader()
        library = ctypes.CDLL(_C.__file__)
        _check_thread_keys((ctypes.c_uint64 * 2).in_dll(library, _THREAD_KEYS))
    except (AttributeError, TypeError, ValueError) as error:
        return f"torch {torch.__version__} is not as fastlaunch expects ({error})"
    # The dispatch keys stand for inference mode, autocast and the first three obstacles, in a third of the time.
    getters = torch.is_grad_enabled, torch.get_default_dtype, *(getter for getter, _ in list(_obstacles().values())[3:])
    _launch.configure_replayers(getters, _C._len_torch_function_stack, library._handle, _THREAD_KEYS.encode())
    return None


def _check_thread_keys(keys: Any) -> None:
    with torch.inference_mode(False):
        outside = list(keys)
        with torch.inference_mode():
            if list(keys) == outside:
                raise ValueError("a thread's dispatch keys cannot be found")


def _attach_tensor_reader() -> None:
    def keys(tensor: Any) -> int:
        return int(_C._dispatch_keys(tensor).raw_repr())

    plain = torch.empty(1, dtype=torch.complex64, device="cpu")
    requires_grad = torch_private.address_of(torch, _REQUIRES_GRAD)
    if not kinds.attach_torch() or not requires_grad:
        raise ValueError("its tensors cannot be read in C")
    offsets = [
        list((ctypes.c_uint64 * _IMPLEMENTATION_WORDS).from_address(tensor._cdata)).index(keys(tensor))
        for tensor in (plain, plain.conj())
    ]
    if offsets[0] != offsets[1]:
        raise ValueError("its dispatch keys cannot be found")
    dense, *odd = (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in ["Dense", *_ODD_KEYS.split()])
    _launch.attach_torch_for_graphs(8 * offsets[0], dense, sum(odd), requires_grad, _grad_offsets(), _C.TensorBase)


def _grad_offsets() -> tuple[int, int]:
    """Of a C++ tensor's pointer to its autograd state, and of a leaf's `requires_grad` in that."""

    def changes(address: int, unit: Any, count: int, flag: bool) -> list[int]:
        memory = (unit * count).from_address(address)
        before = list(memory)
        leaf.requires_grad_(flag)
        return [at * ctypes.sizeof(unit) for at in range(count) if memory[at] != before[at]]

    with torch.inference_mode(False):
        leaf = torch.empty(1, dtype=torch.float32, device="cpu")
        (state,) = changes(leaf._cdata, ctypes.c_size_t, _LEADING_WORDS, True)
        (flag,) = changes(ctypes.c_size_t.from_address(leaf._cdata + state).value, ctypes.c_uint8, _GRAD_BYTES, False)
    return state, flag


@functools.cache
def _obstacles() -> dict[str, tuple[Getter, tuple[Any, ...]]]:
    """What else may be transforming or watching calls: a getter, and what that gives if it is not."""
    return {
        "a torch dispatch mode is active": (_C._len_torch_dispatch_stack, (0,)),
        "it is called under a torch.func transform": (_C._are_functorch_transforms_active, (False,)),
        "torch.jit is tracing": (_C._is_tracing, (False,)),
        "it is called under torch.compile": (_C._dynamo.eval_frame.get_eval_frame_callback, (None,)),
        "forward-mode autograd is on": (functools.partial(getattr, forward_ad, "_current_level"), (-1,)),
    }


def read_modes() -> list[Any]:
    """A site's calls agree in all of these."""
    modes = torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype, _C._is_any_autocast_enabled
    return [getter() for getter in (*modes, *(getter for getter, _ in _obstacles().values()))]


def is_any_autocast_enabled() -> bool:
    return bool(_C._is_any_autocast_enabled())


def function_modes() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def default_device_of(modes: Sequence[Any]) -> Any:
    """The device, if all that the function modes do is set the default one; else None."""
    return modes[-1].device if all(type(mode) is DeviceContext for mode in modes) else None


def why_not_now() -> str | None:
    """Whether the calling thread's modes rule a recording out."""
    for reason, (getter, idle) in _obstacles().items():
        if getter() not in idle:
            return reason
    if (modes := function_modes()) and default_device_of(modes) is None:
        return "a torch function mode is active"
    return None if _C._is_torch_function_enabled() else "torch functions are disabled"


# Torch function modes


def without_torch_function() -> Any:
    return _C.DisableTorchFunction()


def with_torch_function() -> Any:
    return _C._EnableTorchFunction()


def push_mode(mode: Any) -> None:
    _C._push_on_torch_function_stack(mode)


def pop_mode() -> None:
    _C._pop_torch_function_stack()


def overrides_torch_function(cls: type) -> bool:
    return cls is not torch.Tensor and cls.__torch_function__ is not _C._disabled_torch_function_impl  # type: ignore[attr-defined]


def is_operator(function: Any) -> bool:
    """Whether it is a built-in function of torch's that reports itself to function modes."""
    owner, name = function.__self__, function.__name__
    spaces = _C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special
    return isinstance(owner, torch.Tensor) or (
        name != "__new__" and any(getattr(space, name, None) == function for space in spaces)
    )


# Operators and tensors


def is_registered_operator(value: object) -> bool:
    return isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def qualified_name(function: Any) -> tuple[str, str]:
    """The namespace and the name of an operator. Built-in functions count as ATen's."""
    if not is_registered_operator(function):
        return "aten", function.__name__
    namespace, _, name = getattr(function, "overloadpacket", function)._qualified_op_name.partition("::")
    return namespace, name


@functools.cache
def _written_arguments(name: str) -> list[tuple[int, Any]]:
    return [
        (position, argument)
        for schema in _C._jit_get_schemas_for_operator(f"aten::{name}")
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


@functools.cache
def writes_later_arguments(name: str) -> bool:
    """Whether an ATen operator of this name writes to any positional argument after its first."""
    return any(position and not argument.kwarg_only for position, argument in _written_arguments(name))


@functools.cache
def output_keywords(name: str) -> frozenset[str]:
    return frozenset(["out", *(argument.name for _, argument in _written_arguments(name) if argument.kwarg_only)])


def trusted_code() -> set[Any]:
    """Python code of torch's whose reads and writes the guards cover without following it."""
    module, operators = torch.nn.Module, torch._ops
    functions = (
        *(module.__getattr__, module.__setattr__, torch.Tensor.__hash__),
        *(operators.OpOverload.__call__, operators.OpOverloadPacket.__call__, operators.OpOverloadPacket.__getattr__),
        *(torch.cuda.is_available, torch.cuda.device_count, torch.cuda.get_device_properties, torch.cuda._lazy_init),
        torch.cuda.is_bf16_supported,
    )
    return {getattr(function, "__wrapped__", function).__code__ for function in functions}


def implements_operator(code: Any) -> bool:
    """Newer versions of torch run some built-in operators through Python, with Triton's kernels among others."""
    return "/torch/_native/" in code.co_filename


def tags_new_module(code: Any) -> bool:
    """Once anything has been compiled, Dynamo notes each module that is made. That ends with the module."""
    is_callback = code.co_filename.endswith("_dynamo/utils.py") and code.co_names == ("_remove_id",)
    return bool(is_callback or (code.co_name == "tag" and code.co_filename.endswith("_dynamo/mutation_guard.py")))


def why_not_follow(code: Any) -> str | None:
    """For torch's code that must not run with a function mode of ours in place."""
    if code.co_filename.endswith("_dynamo/eval_frame.py") and code.co_name == "compile_wrapper":
        return "it calls a function that torch.compile has compiled"
    return "it sets the default device" if code is DeviceContext.__init__.__code__ else None


MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")  # where a Module's `__getattr__` and `__setattr__` look
AUTOGRAD_FUNCTION_MEMBERS = ("forward", "setup_context", "_backward_cls")  # what `Function.apply` reads in C


def is_harmless_class(cls: type) -> bool:
    """Torch's native context managers switch its dispatch, and no event reports that they are entered."""
    return cls in (_C._InferenceMode, torch.device) or not hasattr(cls, "__enter__")


def call_without_compilation(module: Any) -> Any:
    """What `Module.__call__` calls if nothing has been put before it."""
    return module._call_impl


def storage_id(storage: Any) -> int:
    return int(storage._cdata)


def version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())


def base_of(tensor: Any) -> Any:
    return tensor._base


def family_of(tensor: Any) -> int:
    """The same for a tensor and its views."""
    return id(tensor if tensor._base is None else tensor._base)


def version_bumper() -> Callable[[Sequence[Any]], None]:
    return _C._increment_version


def set_lazy_bits(tensor: Any, conjugate: bool, negative: bool) -> Any:
    _C._set_conj(tensor, conjugate)
    _C._set_neg(tensor, negative)
    return tensor


def allocator(device: Any) -> Callable[..., Any]:
    """`(shape, strides, dtype)`. Inductor's own code allocates with it, in half the time of `torch.empty_strided`."""
    return getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")


# Memory pools and the device


@contextlib.contextmanager
def allocating_from(device: int, pool: Any, keep: bool = False) -> Iterator[None]:
    """For this thread. A pool lasts until each use with `keep` has been ended by `release_pool`."""
    _C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(device, pool)
        if not keep:
            release_pool(device, pool)


def release_pool(device: int, pool: Any) -> None:
    _C._cuda_releasePool(device, pool)


def abandon_capture(device: int, pool: Any) -> None:
    """After `CUDAGraph.capture_end` has failed, which leaves its allocations going to the pool."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device, pool)


def wrap_device_waits(wrap: Callable[[Any], Any]) -> None:
    """Wrap torch's functions that wait for the whole device."""
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_emptyCache"):
        if hasattr(_C, name):
            setattr(_C, name, wrap(getattr(_C, name)))


# Autocast


def autocast_nesting() -> int:
    """How many autocast blocks the thread is in. The cache of casts is emptied when the outermost ends."""
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


# Dynamo


def is_dynamo_at_work() -> bool:
    """Whether the caller is Dynamo itself, compiling a frame."""
    return torch._guards.CompileContext.try_get() is not None


def is_under_dynamo() -> bool:
    """Whether it is tracing this call, or will try to compile the frames that begin next."""
    return torch.compiler.is_dynamo_compiling() or _C._dynamo.eval_frame.get_eval_frame_callback() is not None
