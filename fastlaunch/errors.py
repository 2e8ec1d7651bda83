"""Error messages that name the kernel, the parameter and the cause. The types are the ones Triton raises."""

import functools
import warnings
from collections.abc import Sequence

# Set from the installed Triton.
unknown_scalar: type[Exception] = RuntimeError
missing_grid: type[Exception] = TypeError

_PLAIN = (TypeError, ValueError, OverflowError, RuntimeError, KeyError, IndexError, AttributeError, AssertionError)


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(f"fastlaunch is off: {reason}", RuntimeWarning, stacklevel=4)


def summary(error: BaseException, most: int | None = None) -> str:
    """Its class, and at most that many characters of its first line."""
    return f"{type(error).__name__}: " + str(error).partition("\n")[0][:most]


def blame(error: Exception, kernel: str, parameter: str | None = None, *, grid: bool = False) -> Exception:
    """The same error, saying where it arose. One of any other class is the user's own, and is left as it is."""
    if type(error) not in _PLAIN or len(error.args) != 1:
        return error
    where = "grid: " if grid else f"argument '{parameter}': " if parameter else ""
    blamed = type(error)(f"{kernel}: {where}{error.args[0]}").with_traceback(error.__traceback__)
    blamed.__cause__ = error.__cause__
    return blamed


def bad_grid(error: Exception, kernel: str, grid: object) -> Exception:
    if type(error) not in _PLAIN:
        return error
    kind = missing_grid if grid is None else type(error)
    return kind(f"{kernel}: grid: expected a tuple of one to three ints, got {grid!r}")


def refuse_repeats(kernel: str, keywords: Sequence[str]) -> None:
    if len(set(keywords)) < len(keywords):
        repeated = next(name for name in keywords if keywords.count(name) > 1)
        raise TypeError(f"{kernel}: got multiple values for keyword argument '{repeated}'")
