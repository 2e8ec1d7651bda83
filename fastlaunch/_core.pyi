"""What Python sees of the warm path. The Cython sources document each item."""

import enum
from collections.abc import Callable as Function
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, final

from typing_extensions import disjoint_base

# Setting up

def connect(
    address_of: Function[[str], int], error: Function[[int, str], Exception], activate_device: Function[[int], None]
) -> None: ...
def cuda_layout() -> dict[str, int]: ...
def follow(
    device: Function[[], int] | None,
    stream: Function[[int], int] | None,
    switch_stream: Function[[int], Any] | None,
    stream_address: int,
) -> None: ...
def attach_torch(offset: int, functions: Sequence[int]) -> None: ...
def take_cpu_tensors_for_device_memory(flag: bool) -> None: ...
def configure_reader(classify_value: Any, name_dtype: Any, view: Any) -> None: ...
def configure_knobs(
    jit_module: Any, knobs_module: Any, driver_class: type, stages_hook: bool, casts_knob: bool
) -> None: ...
def configure_launcher(compiled_run: Any, compiled_getitem: Any) -> None: ...
def configure_autotuner(config_class: type, all_kwargs: Any, tune_cold: Any) -> None: ...
def configure_arrays(read: Function[[Any], Pointer | None]) -> None: ...
def configure_entries(
    functions: dict[str, Any],
    stock_bodies: dict[str, Any],
    partial: Any,
    dispatcher: type,
    load_kernel: Any,
    host_functions: Any,
) -> None: ...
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
    def home(self) -> int | Function[[], int] | None: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def element_name(self) -> str | None: ...
    @staticmethod
    def of(
        address: int | None,
        dtype: Any,
        owner: Any = None,
        home: int | Function[[], int] | None = None,
        keep: Any = None,
        hidden_stream: bool = False,
    ) -> Pointer: ...
    def data_ptr(self) -> int: ...
    def __getattr__(self, name: str, /) -> Any: ...

def is_reading() -> bool: ...
def is_frozen(value: object) -> bool: ...
def as_argument(value: Any) -> Any: ...
def open_dlpack(capsule: Any) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None]: ...

# Packing and launching

@final
class Template:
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

@final
class Layout:
    def __init__(
        self, name: str, signature: dict[Any, Any], hidden: int = 0, most: int = 0, typed: bool = False
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def sizes(self) -> list[int]: ...

@final
class Scratch:
    def __init__(self, size: int, alignment: int, allocators: Any) -> None: ...

@final
class Target:
    def __init__(
        self,
        layout: Layout,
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

@final
class Placed:
    def __init__(self, grid: Any, workspace: Any) -> None: ...
    @property
    def grid(self) -> Any: ...

@final
class Packed:
    arrays: list[tuple[int, Any, int, bool]]
    @property
    def owner(self) -> Any: ...
    @property
    def stream(self) -> int: ...
    def launch(self, stream: int, times: int = 1) -> None: ...

def intercept(sink: Function[[Packed], object] | None) -> Function[[Packed], object] | None: ...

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

@final
class Nargs:
    def __get__(self, tuner: Any, owner: type | None = None, /) -> Any: ...
    def __set__(self, tuner: Any, value: Any, /) -> None: ...

# Prepared kernels and graphs

@final
class HandlePlan(Plan):
    def __init__(
        self, positional: list[Any], keywords: dict[str, Any], stream: Any, workspace: Any, labels: tuple[str, ...]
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
    def bind(self, grid: Any, /, *args: Any, **kwargs: Any) -> Function[[], None]: ...
    def _release(self) -> None: ...
    def _loaded(self) -> tuple[Target, Any]: ...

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
