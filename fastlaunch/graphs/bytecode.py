"""What each instruction of a code object may read or write outside its frame.

Everything that depends on a version's opcodes is here. `watcher.why_unsupported` tries it out before it is used.
"""

import dataclasses
import dis
import enum
import functools
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

SPIED_BUILTINS = ("getattr", "hasattr", "setattr", "delattr", "vars", "id", "hash")  # their arguments say what is read
_REFLECTIVE_METHODS = ("__getattribute__", "__setattr__", "__delattr__")
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "NOT_TAKEN")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SIMPLE_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


class Kind(enum.Enum):
    ATTRIBUTE = enum.auto()
    """Of any object."""
    ADDITION = enum.auto()
    """The load or the store of `x.name += ...`."""
    GLOBAL = enum.auto()
    GLOBAL_ADDITION = enum.auto()
    IMPORT = enum.auto()
    STRING = enum.auto()
    """A constant, which may name a module."""
    ALL_ATTRIBUTES = enum.auto()
    """Of the objects in the local `variables`. Without any, of every object."""
    AFTER_SPIED_LOAD = enum.auto()


@dataclasses.dataclass(frozen=True)
class Access:
    kind: Kind
    name: str = ""
    path: tuple["Use", ...] = ()
    """For a global: the attribute loads that follow it directly."""
    variables: tuple[str, ...] = ()
    level: int = 0
    """Of an import."""
    is_called: bool = False
    """Of a spied built-in: a call is its only use."""


@dataclasses.dataclass(frozen=True)
class Use:
    """An instruction, which is reported at any of its offsets: a prefix counts as part of it."""

    offsets: tuple[int, ...]
    accesses: tuple[Access, ...]


class Step(NamedTuple):
    opname: str
    argval: Any = None
    argrepr: str = ""
    offsets: tuple[int, ...] = ()
    effect: int = 0
    """On the depth of the stack, if it does not jump."""


@functools.lru_cache(maxsize=4096)
def _steps(code: types.CodeType) -> list[Step]:
    """The instructions without their padding. A step named JOIN stands wherever a jump lands."""
    steps, offsets = [], []
    for found in dis.get_instructions(code):
        steps += [Step("JOIN")] * found.is_jump_target
        offsets.append(found.offset)
        if found.opname not in _PADDING:
            effect = dis.stack_effect(found.opcode, found.arg, jump=False)
            steps.append(Step(found.opname, found.argval, found.argrepr, tuple(offsets), effect))
        if found.opname != "EXTENDED_ARG":
            offsets = []
    return steps


def _is_binary(instruction: Step, *symbols: str) -> bool:
    old_names = {"INPLACE_ADD": "+=", "INPLACE_SUBTRACT": "-=", "BINARY_MODULO": "%", "BINARY_AND": "&"}
    return (instruction.argrepr if instruction.opname == "BINARY_OP" else old_names.get(instruction.opname)) in symbols


def _stores_a_sum(steps: Sequence[Step], at: int) -> bool:
    return (
        steps[at].opname == "STORE_ATTR"
        and steps[at - 1].opname in ("SWAP", "ROT_TWO")
        and _is_binary(steps[at - 2], "+=", "-=")
    )


def _loads_to_add(steps: Sequence[Step], at: int) -> bool:
    """In `x.name += y`, `x` is duplicated just before the load. Nothing else compiles to that."""
    if (steps[at - 1].opname, steps[at - 1].argval) not in (("COPY", 1), ("DUP_TOP", None)):
        return False
    stores = (
        i for i in range(at, len(steps)) if (steps[i].opname, steps[i].argval) == ("STORE_ATTR", steps[at].argval)
    )
    return (store := next(stores, None)) is not None and _stores_a_sum(steps, store)


def _adds_to_global(steps: Sequence[Step], at: int) -> bool:
    """Whether `name += constant` or `name += variable` starts here."""
    found = steps[at : at + 4] if at >= 0 else []
    return (
        len(found) == 4
        and (found[0].opname, found[3].opname, found[3].argval) == ("LOAD_GLOBAL", "STORE_GLOBAL", found[0].argval)
        and found[1].opname.startswith(_SIMPLE_LOADS)
        and _is_binary(found[2], "+=", "-=")
    )


def _loaded_variables(step: Step) -> tuple[str, ...]:
    """From Python 3.13, one instruction can name two."""
    if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _reflected_variables(code: types.CodeType, steps: Sequence[Step], at: int) -> tuple[str, ...]:
    """Which object is meant by `x.__dict__`, `super().__setattr__(...)` or `object.__setattr__(x, ...)`."""
    owner = _loaded_variables(steps[at - 1])[-1:]
    if steps[at].argval == "__dict__" or steps[at].opname == "LOAD_SUPER_ATTR":
        return owner
    if steps[at - 1].opname.startswith("CALL"):
        return code.co_varnames[:1] if (steps[at - 2].opname, steps[at - 2].argval) == ("LOAD_GLOBAL", "super") else ()
    first = _loaded_variables(steps[at + 1])
    is_whole_argument = len(first) == 2 or (
        steps[at + 2].opname.startswith(_SIMPLE_LOADS) and steps[at + 3].opname.startswith((*_SIMPLE_LOADS, "CALL"))
    )
    is_of_a_class = steps[at - 1].opname in ("LOAD_GLOBAL", "LOAD_DEREF") and "object" in steps[at - 1].argval
    return (*owner, *first[:1]) if is_whole_argument and first and (owner or is_of_a_class) else ()


def _attribute(code: types.CodeType, steps: Sequence[Step], at: int) -> Access:
    step = steps[at]
    if step.argval in _REFLECTIVE_METHODS or step.argval == "__dict__":
        return Access(Kind.ALL_ATTRIBUTES, step.argval, variables=_reflected_variables(code, steps, at))
    is_passed_on = step.opname == "LOAD_ATTR" and "NULL|self" not in step.argrepr
    if step.argval in ("format", "format_map") and is_passed_on and steps[at - 1].opname != "LOAD_CONST":
        return Access(Kind.ALL_ATTRIBUTES, step.argval)  # native code may call it unseen, on any template
    adds = _stores_a_sum(steps, at) or (step.opname == "LOAD_ATTR" and _loads_to_add(steps, at))
    return Access(Kind.ADDITION if adds else Kind.ATTRIBUTE, step.argval)


def _is_called(steps: Sequence[Step], at: int) -> bool:
    """Whether the global that is loaded here is the function of a call."""
    if sys.version_info >= (3, 11):
        return "NULL" in steps[at].argrepr
    above, skips_to = 0, -1  # values on the stack
    for step in steps[at + 1 :]:
        if not step.offsets or step.offsets[-1] < skips_to:
            continue
        above += step.effect
        if step.opname == "JUMP_FORWARD":
            skips_to = step.argval
        elif above < 0 or (above == 0 and "JUMP" not in step.opname):
            return above == 0 and step.opname.startswith("CALL_FUNCTION")
    return False


def _access(code: types.CodeType, steps: Sequence[Step], at: int) -> Access | None:
    step = steps[at]
    if step.opname in (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"):
        return _attribute(code, steps, at)
    if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
        if _adds_to_global(steps, at) or _adds_to_global(steps, at - 3):
            return Access(Kind.GLOBAL_ADDITION, step.argval)
        end = at + 1
        while step.opname == "LOAD_GLOBAL" and steps[end].opname in _ATTRIBUTE_LOADS:
            end += 1
        return Access(
            Kind.GLOBAL,
            step.argval,
            tuple(Use(steps[i].offsets, (_attribute(code, steps, i),)) for i in range(at + 1, end)),
            is_called=step.argval in SPIED_BUILTINS and end == at + 1 and _is_called(steps, at),
        )
    if step.opname == "IMPORT_NAME":
        return Access(Kind.IMPORT, step.argval, level=steps[at - 2].argval)
    if step.opname == "LOAD_CONST" and type(step.argval) is str:
        return Access(Kind.STRING, step.argval)
    return Access(Kind.ALL_ATTRIBUTES) if step.opname in ("MATCH_CLASS", "LOAD_NAME") else None


def is_spied(access: Access) -> bool:
    return access.kind is Kind.GLOBAL and access.name in SPIED_BUILTINS


@functools.lru_cache(maxsize=4096)
def uses(code: types.CodeType) -> dict[int, Use]:
    """By offset."""
    steps, follows_spy = _steps(code), False
    found: dict[int, Use] = {}
    for at, step in enumerate(steps):
        access = _access(code, steps, at)
        accesses = (*[Access(Kind.AFTER_SPIED_LOAD)] * follows_spy, *filter(None, [access]))
        follows_spy = (access is not None and is_spied(access)) or (follows_spy and step.opname == "JOIN")
        found |= dict.fromkeys(step.offsets if accesses else (), Use(step.offsets, accesses))
    return found


def result_is_only_reduced(code: types.CodeType, offset: int) -> bool:
    """Whether the call at the offset is followed by `% operand` or `& operand`, which is then its result's only use."""
    steps = _steps(code)
    at = next(at for at, step in enumerate(steps) if step.offsets and step.offsets[-1] > offset)
    if not steps[at].opname.startswith(_SIMPLE_LOADS) or isinstance(steps[at].argval, tuple):
        return False
    at += 1
    while steps[at].opname == "LOAD_ATTR":
        at += 1
    return _is_binary(steps[at], "%", "&")
