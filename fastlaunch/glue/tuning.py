"""The cold case of an Autotuner: Triton tunes, one thread at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def _key(tuner: Any, named: Mapping[str, Any], order: Sequence[str]) -> tuple[Any, ...]:
    """Triton's tuning key, with the dtypes in the given order."""
    present = [name for name in order if name in named and name in tuner.arg_names]
    dtypes = [str(named[name].dtype) for name in present if hasattr(named[name], "dtype")]
    return (*(named[name] for name in tuner.keys if name in present), *dtypes)


def cold_run(state: Any, stock_run: Callable[..., Any]) -> Callable[..., Any]:
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Triton keeps the call's arguments in the tuner while it tunes, so a second thread must wait.
        with state.lock:
            named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
            # Triton's key depends on the order of the keywords. Libraries compute it themselves, so it stays as it
            # is, and a call that was tuned in another order lends its config.
            key, canonical = _key(tuner, named, list(named)), _key(tuner, named, tuner.arg_names)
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
