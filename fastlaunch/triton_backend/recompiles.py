"""Works out which parameter made a kernel compile again."""

import collections
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

_REMEMBERED = 32  # variants to compare a new one with
_MOST_STATES = 5  # per parameter


def _describe(declared: Any, key: Any) -> tuple[str, str]:
    """The type, or the value of a constant; and whether it is divisible by 16."""
    if declared == "constexpr":
        return getattr(key, "__name__", None) or repr(key)[:60], ""
    if isinstance(declared, tuple):
        return "(" + ", ".join(" ".join(_describe(*part)).strip() for part in zip(declared, key, strict=True)) + ")", ""
    aligned = "aligned to 16 bytes" if declared.startswith("*") else "divisible by 16"
    facts = {"D": aligned, "S": "under 2 GiB", "DS": f"{aligned} and under 2 GiB", 1: "equal to 1"}
    return declared, facts.get(key, "")


def _is_tuning() -> bool:
    """Trying each config is what an Autotuner is for, and no sign of a problem."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_code.co_name == "_bench" and frame.f_globals["__name__"].endswith(".autotuner") for frame in frames
    )


class History:
    """Fills `causes`: for each parameter or option that told two compilations apart, its states in order."""

    def __init__(self, causes: dict[str, list[str]]) -> None:
        self._causes = causes
        self._variants: collections.deque[dict[str, tuple[str, str]]] = collections.deque(maxlen=_REMEMBERED)

    def note(
        self, parameters: Sequence[Any], specialization: Sequence[Any], options: Mapping[str, Any], device: int
    ) -> None:
        new = {parameter.name: _describe(*entry) for parameter, entry in zip(parameters, specialization, strict=False)}
        new |= {name: (repr(value), "") for name, value in {**options, "device": device}.items()}
        if self._variants and not _is_tuning():
            changes = min((_changes(old, new) for old in list(self._variants)[::-1]), key=len)
            for name, pair in changes.items():
                states = self._causes.setdefault(name, [])
                states += [state for state in pair if state not in states][: _MOST_STATES - len(states)]
        self._variants.append(new)


def _changes(old: Mapping[str, tuple[str, str]], new: Mapping[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    changes = {}
    for name in {**old, **new}:
        before, after = (side.get(name, ("default", "")) for side in (old, new))
        if before[0] != after[0]:
            changes[name] = before[0], after[0]
        elif before[1] != after[1]:
            changes[name] = before[1] or f"not {after[1]}", after[1] or f"not {before[1]}"
    return changes
