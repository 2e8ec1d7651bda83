"""What `fastlaunch.prepared` offers, as it is on AMD: each name can be imported without cuda-python, and refuses."""

from typing import Any

from fastlaunch.gpu import presence


class _Refusal:
    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        presence.require_nvidia(f"fastlaunch.{type(self).__name__}")
        raise RuntimeError(f"fastlaunch.{type(self).__name__} was imported while an AMD GPU was in use")


def __getattr__(name: str) -> type:
    """A class serves both for a function and in annotations."""
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (_Refusal,), {})
