"""Triton's tuning key, and the cold case of an Autotuner: Triton tunes, one thread at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def key_arguments(
    parameters: Sequence[str], keys: Sequence[str], given: Mapping[str, Any]
) -> tuple[list[Any], list[Any]]:
    """Of what a call gives by name: what enters Triton's key by value, and what enters it by dtype if it has one."""
    named = {name: value for name, value in given.items() if name in parameters}
    return [named[name] for name in keys if name in named], list(named.values())


def dtype_name(value: Any) -> str | None:
    return str(value.dtype) if hasattr(value, "dtype") else None


def make_key(by_value: Sequence[Any], by_dtype: Sequence[Any]) -> tuple[Any, ...]:
    return (*by_value, *(name for name in map(dtype_name, by_dtype) if name is not None))


def cold_run(state: Any, stock_run: Callable[..., Any]) -> Callable[..., Any]:
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Triton keeps the call's arguments in the tuner while it tunes, so a second thread must wait.
        with state.lock:
            named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
            # Triton's key depends on the order of the keywords. Libraries compute it themselves, so it stays as it
            # is, and a call that was tuned in another order lends its config.
            ordered = {name: named[name] for name in tuner.arg_names if name in named}
            key, canonical = (
                make_key(*key_arguments(tuner.arg_names, tuner.keys, given)) for given in (named, ordered)
            )
            if len(tuner.configs) > 1:
                tuned_as = state.tuned_as.get(canonical)
                if key not in tuner.cache and tuned_as in tuner.cache:
                    tuner.cache[key] = tuner.cache[tuned_as]
                state.tuned_as[canonical] = key
            try:
                return stock_run(tuner, *args, **kwargs)
            finally:
                tuner.nargs = None  # after an error, Triton would go on holding the tensors

    return run
