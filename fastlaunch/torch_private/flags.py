"""Torch's flags that choose kernels or that a function may read. Each is named as torch's own getter is."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fastlaunch import _launch, torch_private

_C: Any = torch._C
Getter = Callable[[], Any]

_AUTOCAST = [
    *((name, device) for name in ("is_autocast_enabled", "get_autocast_dtype") for device in ("cuda", "cpu")),
    ("is_autocast_cache_enabled",),
]
_ATTENTION_SETTERS = {
    "_get_flash_sdp_enabled": "_set_sdp_use_flash",
    "_get_fa3_sdp_enabled": "_set_sdp_use_fa3",
    "_get_fa4_sdp_enabled": "_set_sdp_use_fa4",
    "_get_mem_efficient_sdp_enabled": "_set_sdp_use_mem_efficient",
    "_get_math_sdp_enabled": "_set_sdp_use_math",
    "_get_cudnn_sdp_enabled": "_set_sdp_use_cudnn",
    "_get_overrideable_sdp_enabled": "_set_sdp_use_overrideable",
    "_get_sdp_priority_order": "_set_sdp_priority_order",
}
_FLAGS: dict[str, Sequence[tuple[str, ...]]] = {
    "autocast": _AUTOCAST,
    "any": [("_get_deterministic_algorithms",), ("_get_native_aot_enabled",)],
    "blas": [
        ("_get_fp32_precision_getter", "cuda", "matmul"),
        *((f"_get_cublas_allow_{what}_reduced_precision_reduction",) for what in ("fp16", "bf16")),
        ("_get_cublas_allow_fp16_accumulation",),
        ("_get_blas_preferred_backend",),
        ("_get_sm_carveout_experimental",),
        ("_get_cublaslt_prefer_grouped_gemm",),
        *((f"_cuda_get{library}WorkspaceSize",) for library in ("Cublas", "CublasLt")),
    ],
    "cudnn": [
        *(("_get_fp32_precision_getter", "cuda", what) for what in ("conv", "rnn")),
        *((f"_get_cudnn_{what}",) for what in ("enabled", "benchmark", "deterministic", "depthwise_kernel")),
    ],
    "attention": [(name,) for name in (*_ATTENTION_SETTERS, "_get_math_sdp_allow_fp16_bf16_reduction")],
    "linalg": [("_get_linalg_preferred_backend",)],
}
# C++ functions for the getters that spend most of their time on making a Python enum or parsing a device's name.
_CONTEXT = "_ZN2at13globalContextEv"
_DEVICE_TYPES = {"cpu": 0, "cuda": 1}
_NATIVE_GETTERS = {
    "_get_blas_preferred_backend": "_ZN2at7Context20blasPreferredBackendEv",
    "_get_linalg_preferred_backend": "_ZNK2at7Context22linalgPreferredBackendEv",
    "is_autocast_enabled": "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE",
    "get_autocast_dtype": "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE",
}
# Getters of the same flags by other names.
_ALIASES = {
    "_get_cublas_allow_tf32": "blas",
    "_get_float32_matmul_precision": "blas",
    "_get_cudnn_allow_tf32": "cudnn",
}
_GROUP_OF = {flag[0]: group for group, flags in _FLAGS.items() for flag in flags} | _ALIASES
# Asking or setting these changes nothing that lasts, or nothing that a recording does not check.
_HARMLESS = """
    is_grad_enabled _set_grad_enabled is_inference_mode_enabled get_default_dtype _is_any_autocast_enabled
    set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled autocast_increment_nesting
    autocast_decrement_nesting clear_autocast_cache _is_autocast_available _get_privateuse1_backend_name
    _get_tracing_state _is_tracing _are_functorch_transforms_active unwrap_if_dead _log_api_usage_once
    _cuda_getDevice _cuda_exchangeDevice _cuda_maybeExchangeDevice _cuda_getDeviceCount _cuda_isInBadFork
    _cuda_isCurrentStreamCapturing _len_torch_dispatch_stack _get_dispatch_mode _accelerator_getAccelerator
    set_eval_frame get_eval_frame_callback set_eval_frame_override _is_torch_function_mode_enabled
    _is_fwd_grad_enabled _is_functional_tensor apply __enter__ __exit__ _is_view_replay_enabled
"""
HARMLESS_FUNCTIONS = frozenset([*_HARMLESS.split(), *_GROUP_OF, *_ATTENTION_SETTERS.values()])
MODE_QUERIES = frozenset(
    [
        "_has_torch_function",
        "_has_torch_function_unary",
        "_has_torch_function_variadic",
        "_is_torch_function_mode_enabled",
    ]
)


def flag_groups(getter: str) -> set[str]:
    """The groups of flags that a call of this function of torch's may read."""
    if getter == "_get_fp32_precision_getter":
        return {"blas", "cudnn"}
    return {_GROUP_OF[getter]} if getter in _GROUP_OF else set()


def read_flags() -> dict[str, list[tuple[Getter, Any]]]:
    """Each group's (getter, value) pairs."""
    return {group: [(getter, getter()) for getter in getters] for group, getters in _flag_getters().items()}


def _flag_getter(name: str, *args: str) -> Getter:
    context, function = (
        torch_private.address_of(torch, symbol) for symbol in (_CONTEXT, _NATIVE_GETTERS.get(name, ""))
    )
    if context and function:
        argument = _DEVICE_TYPES[args[0]] if args else ctypes.CFUNCTYPE(ctypes.c_size_t)(context)()
        return _launch.NativeFlag(function, argument)
    return functools.partial(getattr(_C, name), *args) if args else getattr(_C, name)


@functools.cache
def _flag_getters() -> dict[str, list[Getter]]:
    def can_be_asked(name: str) -> bool:
        return hasattr(_C, name) and (torch.cuda.is_available() or not name.startswith("_cuda_"))

    getters = {
        group: [_flag_getter(*flag) for flag in flags if can_be_asked(flag[0])] for group, flags in _FLAGS.items()
    }
    in_python = getattr(sys.modules.get("torch._native.registry"), "_override_libs", None)  # by operator
    getters["any"] += [in_python.copy] if in_python is not None else []
    return getters


def attention_flags() -> dict[str, Any]:
    return {name: getattr(_C, name)() for name in _ATTENTION_SETTERS if hasattr(_C, name)}


@contextlib.contextmanager
def attention_flags_as(flags: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, before in attention_flags().items():
            if before != flags[name]:
                setter = getattr(_C, _ATTENTION_SETTERS[name])
                setter(flags[name])
                undo.callback(setter, before)
        yield
