"""Keys for Triton's cache of compiled kernels: Triton's own, except where that would confuse two kernels."""

import ast
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import triton.language as tl

_JIT = importlib.import_module("triton.runtime.jit")
Path = tuple[int, ...]


def _walk(values: Sequence[Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for index, value in enumerate(values):
        plain = value.value if isinstance(value, tl.constexpr) else value
        yield (*path, index), plain
        if isinstance(plain, tuple):
            yield from _walk(plain, (*path, index))


def _is_ambiguous_string(value: Any) -> bool:
    """Triton's caches go by `str()`, and would take such a string for a number or a dtype."""
    if not isinstance(value, str):
        return False
    try:
        ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return value in ("inf", "-inf", "nan") or bool(tl.dtype.is_dtype(value))
    return True


def disk_cache_salt(values: Sequence[Any]) -> dict[Path, list[Any]]:
    """Attributes of parameters that do not exist, which change the disk cache's key and nothing else."""
    return {(-1, *path): [] for path, value in _walk(values) if _is_ambiguous_string(value)}


def _left_out(values: Sequence[Any]) -> str:
    """What Triton's key does not show: the fields of named tuples, and that a string is one."""
    return "".join(
        f" {path}: {getattr(value, '_fields', 'str')}"
        for path, value in _walk(values)
        if _is_ambiguous_string(value) or (isinstance(value, tuple) and hasattr(value, "_fields"))
    )


class Keys:
    """For one kernel."""

    def __init__(self) -> None:
        self._first_spelling: dict[str, str] = {}

    def key(
        self, memo: dict[Any, Any], values: Sequence[Any], specialization: list[Any], options: dict[str, Any]
    ) -> str:
        # Triton's memo goes by equality, and so takes 0.0 for -0.0. It is needed only for objects that print their
        # address, and they get a memo for each spelling of everything else.
        key: str = _JIT.compute_cache_key({}, specialization, options)
        if " at 0x" in key:
            others = repr([entry for entry in specialization if " at 0x" not in repr(entry)])
            key = _JIT.compute_cache_key(memo.setdefault(others, {}), specialization, options)
        else:  # the order of the options must not matter
            ordered = _JIT.compute_cache_key({}, specialization, dict(sorted(options.items())))
            key = self._first_spelling.setdefault(ordered, key)
        return key + _left_out(values)
