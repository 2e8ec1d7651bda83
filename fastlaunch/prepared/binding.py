"""What a bound launch keeps of its grid and arguments. A call that is a whole launch must not see later edits."""

import copy
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from triton.runtime.jit import TensorWrapper

from fastlaunch import python_private
from fastlaunch._launch import FixedGrid, Pointer
from fastlaunch.arrays import pointer, protocols
from fastlaunch.prepared.signatures import CTYPES


def _is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def _rebuilt(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `leaf(part)` in place of each part that is none."""
    if isinstance(value, tuple | list):
        parts = [_rebuilt(part, leaf) for part in value]
        if isinstance(value, list):
            return parts
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, TensorWrapper) or _is_descriptor(value):
        twin = copy.copy(value)
        vars(twin).update({name: _rebuilt(part, leaf) for name, part in vars(value).items()})
        return twin
    return leaf(value)


def snapshot(value: Any, by_value: bool, keep: list[Any]) -> Any:
    """An array is copied only if it is passed `by_value`. `keep` is given what may own memory that a copy points to."""

    def leaf(part: Any) -> Any:
        if isinstance(part, CTYPES):
            keep.append(part)
            return type(part).from_buffer_copy(part)  # type: ignore[attr-defined]
        if by_value and isinstance(part, np.ndarray | np.void):
            return part.copy()
        return part.clone() if by_value and hasattr(part, "clone") else part

    return _rebuilt(value, leaf)


def with_copied_arrays(value: Any, memo: dict[int, Any]) -> Any:
    """As `copy.deepcopy`, but a bare address is shared, as is all that is no array."""

    def leaf(part: Any) -> Any:
        if isinstance(part, Pointer):
            is_bare = part.owner is None or isinstance(part.owner, protocols.Description)
            return part if is_bare else pointer(copy.deepcopy(part.owner, memo))
        return copy.deepcopy(part, memo) if protocols.is_array(part) else part

    return _rebuilt(value, leaf)


def _choice(value: Any) -> Any:
    """What a wrapper or a hook can have changed about an argument, in a form that can be hashed."""
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_choice, value))
    if _is_descriptor(value):
        return _choice((value.shape, value.block_shape))
    if protocols.is_array(value):
        return _choice(getattr(value, "shape", None))
    return value if value.__hash__ is not None else repr(value)


def _work_out(function: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    shown = dict(arguments)
    grid = snapshot(function(shown), True, [])
    return grid, {name: value for name, value in shown.items() if value is not arguments.get(name)}


def fixed_grid(function: Callable[[dict[str, Any]], Any], varying: Collection[str]) -> FixedGrid:
    """Calls the function once for each set of values that it reads of the `varying` arguments."""
    read = python_private.keys_read_by(function.__code__) if isinstance(function, types.FunctionType) else None
    return FixedGrid(function, tuple(name for name in varying if read is None or name in read), _choice, _work_out)


def holds_descriptor(value: Any) -> bool:
    return any(map(holds_descriptor, value)) if isinstance(value, tuple) else _is_descriptor(value)
