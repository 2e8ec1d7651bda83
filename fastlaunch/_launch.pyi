"""What Python sees of the warm path. The Cython sources document each item."""

import enum
from collections.abc import Callable as Function
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, final

from typing_extensions import disjoint_base

from fastlaunch.triton_backend.configure import Settings

# Setting up

class Vendor(enum.IntEnum):
    NO_VENDOR = 0
    NVIDIA = 1
    AMD = 2

def connected_vendor() -> Vendor: ...
def connect_hip(address_of: Function[[str], int], error: Function[[int, str], Exception]) -> None: ...
def hip_constants() -> dict[str, int]: ...
def offer_driver(kind: type | None, start: Function[[], str | None] | None) -> None: ...
def configure_ranges(knobs_module: Any, backend: type, specialize: Any, is_small: Any) -> None: ...
def attach_storage_size(function: int, method: Any) -> None: ...
def connect(
    address_of: Function[[str], int], error: Function[[int, str], Exception], activate_device: Function[[int], None]
) -> None: ...
def cuda_layout() -> dict[str, int]: ...
def follow_framework(
    device: Function[[], int] | None,
    stream: Function[[int], int] | None,
    switch_stream: Function[[int], Any] | None,
    stream_address: int,
    device_address: int = 0,
    has_one_device: bool = False,
) -> None: ...
def attach_torch(offset: int, functions: Sequence[int], example: Any, fields: Sequence[int]) -> None: ...
def take_cpu_tensors_for_device_memory(flag: bool) -> None: ...
def configure(settings: Settings) -> None: ...
def probe_private_interfaces(owner: object, name: str) -> tuple[dict[str, Any] | None, int, Any, int]: ...
def why_foreign() -> str | None: ...
def redirect(function: Any, entry: str) -> None: ...
def restore(function: Any) -> None: ...

# The current device and stream

def get_device() -> int: ...
def get_stream(device: int | None = None) -> int: ...
def on_stream(stream: int) -> AbstractContextManager[Any]: ...

# Reading

class Kind(enum.IntEnum):
    OTHER = 0
    TENSOR = 1
    POINTER = 2
    TUPLE = 3
    CONSTEXPR = 4
    FUNCTION = 5
    DESCRIPTOR = 6
    GLUON_DESCRIPTOR = 7
    IM2COL_DESCRIPTOR = 8
    DTYPE = 9
    ENUM = 10
    LAYOUT = 11
    CUPY = 12

class Reader(enum.IntEnum):
    NO_READER = 0
    TORCH_READER = 1
    WRAPPER_READER = 2
    DTYPE_READER = 3

class Mode(enum.IntEnum):
    TYPE_ONLY = 0
    FOLD = 1
    ALIGN = 2
    SPECIALIZE = 3
    CONSTANT = 4
    IGNORE = 5

@final
class Pointer:
    @property
    def owner(self) -> Any: ...
    @property
    def producer_stream(self) -> int | Function[[], int] | None: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def element_name(self) -> str | None: ...
    @property
    def read_only(self) -> bool: ...
    @staticmethod
    def of(
        address: int | None,
        dtype: Any,
        owner: Any = None,
        producer_stream: int | Function[[], int] | None = None,
        keep: Any = None,
        host_must_wait: bool = False,
        read_only: bool = False,
    ) -> Pointer: ...
    def data_ptr(self) -> int: ...
    def __getattr__(self, name: str, /) -> Any: ...

def is_reading() -> bool: ...
def is_frozen(value: object) -> bool: ...
def as_argument(value: Any) -> Any: ...
def open_dlpack(capsule: Any) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, int]: ...

# Packing and launching

@final
class DescriptorLayout:
    def __init__(
        self,
        rank: int,
        *,
        box: Sequence[int] | None = None,
        element_type: int = 0,
        element_size: int = 0,
        swizzle: int = 0,
        im2col: bool = False,
        fp4_padded: bool = False,
        pass_padded_shape: bool = False,
        has_tf32: bool = False,
        fix_small: bool = False,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    def encode(self, descriptor: Any) -> bytes: ...

@disjoint_base
class Param: ...

@final
class ParamLayout:
    def __init__(self, name: str, signature: dict[Any, Any], hidden: int = 0, most: int = 0) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def sizes(self) -> list[int]: ...

@final
class Scratch:
    def __init__(self, size: int, alignment: int, allocators: Any) -> None: ...

@final
class LaunchSpec:
    def __init__(
        self,
        layout: ParamLayout,
        function: int,
        device: int,
        block: Sequence[int],
        shared: int,
        attributes: Sequence[tuple[int, Sequence[int]]],
        *,
        ctas: int = 1,
        hidden: int = 0,
        scratch: Scratch | None = None,
        profile_scratch: Scratch | None = None,
    ) -> None: ...
    def guard(self, on_stream_capture: Function[[], object], check_writes: Function[[Any], object]) -> None: ...

@final
class LaunchOverrides:
    def __init__(self, grid: Any, workspace: Any, has_read_only: bool = False) -> None: ...
    @property
    def has_read_only(self) -> bool: ...
    @property
    def grid(self) -> Any: ...

@final
class Packed:
    arrays: list[tuple[int, Any, int, bool]]
    @property
    def owner(self) -> Any: ...
    @property
    def stream(self) -> int: ...

def launch_packed(packed: Packed, stream: int, times: int = 1) -> None: ...
def may_be_capturing() -> bool: ...
def parameter_sizes(declared: Any) -> list[int]: ...
def intercept(on_capture: Function[[Packed], object] | None) -> Function[[Packed], object] | None: ...
def observe(observer: Function[[Packed], object] | None) -> Function[[Packed], object] | None: ...

# The drop-in

@final
class Counters:
    fast: int
    misses: int
    @property
    def left(self) -> dict[str, int]: ...
    @property
    def causes(self) -> dict[str, list[str]]: ...

@disjoint_base
class Callable:
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

@disjoint_base
class Launcher(Callable):
    counters: Counters
    name: str
    stock_launcher: Any
    @property
    def detour(self) -> Function[..., Any] | None: ...
    def reconsider(self, detour: Function[..., Any] | None) -> None: ...
    # A subclass supplies:
    def make_spec(self, function: int, packed_metadata: tuple[int, int, int]) -> LaunchSpec: ...
    def stock(self) -> Any: ...

@disjoint_base
class Plan:
    def __init__(self, sources: list[Any]) -> None: ...

@final
class KernelPlan(Plan):
    def __init__(self, sources: list[Any], labels: tuple[str, ...], parameters: int, modes: bytes) -> None: ...

@disjoint_base
class Layer:
    def __init__(self, kernel: Any) -> None: ...
    @property
    def kernel(self) -> Any: ...

@disjoint_base
class Dispatcher(Layer):
    def __init__(self, kernel: Any, counters: Counters, prepared: bool = False, refusal: str | None = None) -> None: ...
    @property
    def counters(self) -> Counters: ...
    @property
    def refusal(self) -> str | None: ...
    def run(self, *args: Any, **kwargs: Any) -> Any: ...
    # A subclass supplies:
    def start_driver(self) -> None: ...
    def caches(self, device: int) -> tuple[Any, ...]: ...
    def call_pre_run_hooks(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None: ...
    def plan(self, binder: Any, positional: int, keywords: tuple[str, ...], has_grid: bool) -> KernelPlan: ...
    def explain(self, device: int, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> None: ...
    def compile(
        self, device: int, args: tuple[Any, ...], keywords: Mapping[str, Any], pipeline: str | None, warmup: bool
    ) -> tuple[str, Any]: ...
    def load(self, compiled: Any) -> Any: ...
    def launch_foreign(self, compiled: Any, grid: Sequence[int], stream: int, values: tuple[Any, ...]) -> None: ...

@final
class Nargs:
    def __get__(self, tuner: Any, owner: type | None = None, /) -> Any: ...
    def __set__(self, tuner: Any, value: Any, /) -> None: ...

# Prepared kernels and graphs

@final
class PointerParam(Param):
    def __init__(
        self, element: str | None, multiple: int, advice: str, as_address: Function[[Any], Any], takes_none: bool = True
    ) -> None: ...

@final
class ScalarParam(Param):
    def __init__(
        self, name: str, multiple: int, advice: str, as_number: Function[[Any], Any], rounds: bool
    ) -> None: ...

@final
class StructParam(Param):
    def __init__(self, size: int, cls: type, dtype: Any, as_bytes: Function[[Any], Any]) -> None: ...

@final
class ConstantParam(Param):
    def __init__(self, expected: Any) -> None: ...

@final
class DescriptorParam(Param):
    def __init__(self, layout: DescriptorLayout, check: Function[[Any], object]) -> None: ...

class Passing(enum.IntEnum):
    AS_ARRAY = 0
    AS_UNTYPED_ARRAY = 1
    BY_VALUE = 2

@final
class HandlePlan(Plan):
    def __init__(
        self,
        positional: list[Any],
        keywords: dict[str, Any],
        stream: Any,
        workspace: Any,
        labels: tuple[str, ...],
        passing: bytes,
    ) -> None: ...

@disjoint_base
class Handle:
    _latest: Any
    def __init__(self, name: str, layers: Any, counters: Counters) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    def __getitem__(self, grid: Any, /) -> Function[..., None]: ...
    def _release(self) -> None: ...
    # A subclass supplies:
    def _plan(self, positional: int, keywords: tuple[str, ...]) -> HandlePlan: ...
    def _takes(self, keyword: str) -> bool: ...
    def _workspace(self, array: Any) -> Function[[int, int, str], Any]: ...
    def _load(self, device: int, block: Any, shared_memory: Any) -> tuple[LaunchSpec, Any]: ...
    def _untyped(self, value: Any) -> Any: ...
    def _grid_arguments(self, values: tuple[Any, ...]) -> dict[str, Any]: ...

def guard_compiled(
    compiled: Any, on_stream_capture: Function[[], object], check_writes: Function[..., Any]
) -> None: ...

@final
class Unchanged:
    def __init__(self, name: str, arrays: list[Any], state_of: Function[[Any], tuple[Any, ...]]) -> None: ...

@final
class PerLaunch:
    def __init__(self, kernel: Any, configs: tuple[Any, ...]) -> None: ...

@final
class Bound(Callable):
    def __init__(
        self, handle: Handle, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], arrays: Unchanged | None
    ) -> None: ...
    def _rehearse(self) -> Packed | None: ...
    def _repeat(self, packed: Packed, per_launch: PerLaunch | None) -> None: ...

@final
class Recording:
    def __init__(
        self,
        launches: Sequence[Packed],
        executable: Any,
        patches: Sequence[tuple[int, int, int, int, bool]],
        arguments: int,
        allocator: Function[..., Any],
        allocations: Sequence[tuple[Any, ...]],
        outside: Iterable[Function[[], Any]],
        grad: bool,
        result: Any,
    ) -> None: ...

@disjoint_base
class Replayer(Callable):
    blocked: bool
    def __init__(
        self,
        function: Function[..., Any],
        counters: Counters,
        strict: bool,
        most: int,
        grad_enabled: Function[[], bool],
        autocast_enabled: Function[[], bool],
        values: tuple[type, ...],
    ) -> None: ...
    @property
    def recordings(self) -> int: ...
    def release(self) -> None: ...
