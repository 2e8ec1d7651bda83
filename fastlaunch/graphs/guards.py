"""Turns the state that a call read into the program that checks it."""

import collections
import dataclasses
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import ABSENT, Op, Role
from fastlaunch.graphs import natives
from fastlaunch.graphs.reasons import Place
from fastlaunch.graphs.state import Node, State

Slot = tuple[int, Any]  # a dict's id, and a key


@dataclasses.dataclass(eq=False)
class Register:
    parent: "Register | None"
    label: str
    is_stable: bool
    """A stable step fills it, or it is held."""
    lasts: bool
    """Its object is likely to be there on the next call too, and so worth watching."""
    is_same: bool = False
    """While it is stable its object is the very same, and not just at the same address."""
    is_passed: bool = False
    """Its object is an argument, or in a tuple, list or dict that is; or the call replaces it."""
    role: int = 0
    number: int = -1

    @property
    def path(self) -> str:
        return (self.parent.path if self.parent else "") + self.label

    @property
    def root(self) -> "Register":
        return self.parent.root if self.parent else self


class Compiler:
    """`replaced` are the entries that the call changes, and `counters` those among them that it only adds to."""

    def __init__(self, state: State, replaced: Collection[Slot], counters: Collection[Slot]) -> None:
        self._state, self._replaced, self._counters = state, replaced, counters
        self._written = {mapping for mapping, _ in replaced}
        self.register_of: dict[int, Register] = {}
        """By the id of each node's object."""
        self._arguments: list[Register] = []
        self._held: list[tuple[Register, Any]] = []
        self._filled: list[Register] = []
        self._aliases: list[tuple[Register, Register]] = []
        self._steps: list[tuple[Op, Register, Register | None, int | Register, Any, bool, bool]] = []
        self._queue: collections.deque[tuple[Node, Register]] = collections.deque()

    def add_arguments(self, values: Iterable[tuple[str, Any]]) -> None:
        for label, value in values:
            self._arguments.append(Register(None, label, False, False, is_passed=True, role=Role.VOLATILE))
            self._visit(value, self._arguments[-1])
        self._drain()

    def add_root(self, value: Any, label: str = "") -> None:
        if id(value) in self._state.nodes and id(value) not in self.register_of:
            self._expand_later(self._state.nodes[id(value)], self._hold(value, label))
            self._drain()

    def add_prefix(self, mapping: dict[Any, Any], values: tuple[Any, ...], label: str) -> None:
        self._step(Op.OP_PREFIX, self._hold(mapping, label), values, count=len(values), watched=True)

    def add_entry(self, mapping: dict[Any, Any], key: Any, label: str) -> None:
        """The dict keeps this very value."""
        (found,) = self._step(Op.OP_LOOKUP, self._hold(mapping, ""), (key,), [label], watched=_is_quiet(mapping))
        self._step(Op.OP_IS, found, mapping.get(key, ABSENT))

    def finish(self) -> tuple[_launch.Guards, list[Register]]:
        """Also numbers the registers."""
        registers = [*self._arguments, *(register for register, _ in self._held), *self._filled]
        for number, register in enumerate(registers):
            register.number = number
        for alias, register in self._aliases:
            alias.number = register.number
        steps = [
            (op, source.number, out.number if out else 0, getattr(count, "number", count), *rest)
            for op, source, out, count, *rest in self._steps
        ]
        held, roles = tuple(value for _, value in self._held), bytes(register.role for register in registers)
        return _launch.Guards(steps, len(self._arguments), held, roles, frozenset(self._state.names)), registers

    def _hold(self, value: Any, label: str) -> Register:
        self._held.append((Register(None, label, is_stable=True, lasts=True, is_same=True), value))
        return self._held[-1][0]

    def _step(
        self,
        op: Op,
        source: Register,
        operand: Any = None,
        labels: Sequence[str] = (),
        *,
        count: int | Register | None = None,
        watched: bool = False,
        is_fixed: bool = True,
    ) -> list[Register]:
        """Returns a register for each label. `is_fixed` says that the same object always gives the same answer."""
        is_of_dict = Op.OP_ATTRIBUTES <= op <= Op.OP_PREFIX
        needs_nothing = is_fixed and (source.is_same or op in (Op.OP_IS, Op.OP_SAME, Op.OP_ADDRESS))
        if is_of_dict:
            is_stable = watched
        else:
            is_stable = (
                source.is_stable and getattr(count, "is_stable", True) and (needs_nothing or op is not Op.OP_GET)
            )
            watched = is_stable and not needs_nothing
        source.role |= Role.ANCHOR * (watched and not source.is_stable)
        is_same, role = is_stable and (is_of_dict or needs_nothing), Role.VOLATILE * (not is_stable)
        filled = [Register(source, label, is_stable, source.lasts, is_same, role=role) for label in labels]
        self._filled += filled
        count = len(labels) if count is None else count
        self._steps.append((op, source, filled[0] if filled else None, count, operand, watched, is_stable))
        return filled

    def _visit(self, value: Any, register: Register, in_class: bool = False) -> None:
        node = self._state.nodes.get(id(value))
        if natives.is_value(value):
            self._step(Op.OP_EQUALS, register, value)
        elif node is None or node.is_constant:
            self._step(Op.OP_IS, register, value)
            # Most methods that are reached are special ones that never run.
            if (
                node is not None
                and id(value) not in self.register_of
                and (node.has_run or not _is_method(value, in_class))
            ):
                self._expand_later(node, self._hold(value, _label_of(value, register)))
        elif id(value) in self.register_of and not isinstance(value, tuple):
            self._step(Op.OP_SAME, register, count=self.register_of[id(value)])
        else:
            self._expand_later(node, register, in_class)

    def _expand_later(self, node: Node, register: Register, in_class: bool = False) -> None:
        self.register_of.setdefault(id(node.value), register)
        if _is_method(node.value, in_class) and not node.has_run:
            self._step(Op.OP_IS, register, node.value)
        else:
            self._queue.append((node, register))

    def _drain(self) -> None:
        while self._queue:
            self._expand(*self._queue.popleft())

    def _expand(self, node: Node, register: Register) -> None:
        value, cls = node.value, type(node.value)
        if isinstance(value, torch.nn.Module):
            register.lasts, register.is_passed = True, False
        if not isinstance(value, tuple | types.MethodType | types.MethodWrapperType) and not node.is_constant:
            register.role |= Role.DISTINCT
        if node.attributes is None:
            self._step(
                Op.OP_TYPE, register, cls, is_fixed=natives.native_base(cls) is cls or natives.is_constant(value)
            )
        else:
            is_fixed = isinstance(value, type | types.ModuleType)  # whose dict cannot be replaced
            (attributes,) = self._step(Op.OP_OBJECT, register, cls, [""], is_fixed=is_fixed)
            self._visit_attributes(node.attributes, attributes)
        if cls is not natives.native_base(cls):
            self._add_constant(cls)
        if isinstance(value, type) and node.attributes is not None:
            self._step(Op.OP_BASES, register, value.__bases__, is_fixed=False)
        for base in value.__bases__ if isinstance(value, type) else ():
            self._add_constant(base)
        if cls is types.FunctionType and not node.has_run:
            self._step(Op.OP_FUNCTION, register, value.__code__, [""] * 4, is_fixed=False)
        # What the call changes in it would not fit the words that were watched.
        if id(value) in self._written and node.reads:
            register = self._as_volatile(register)
        for read in node.reads:
            labels = [
                read.label or f"[{at}]" * (read.op in (Op.OP_ITEMS, Op.OP_MEMBERS)) for at in range(len(read.values))
            ]
            if read.op is Op.OP_FUNCTION:
                labels[1:] = ".__defaults__", ".__kwdefaults__", ".__closure__"
            for part, found in zip(
                read.values, self._step(read.op, register, read.operand, labels, is_fixed=read.is_fixed), strict=True
            ):
                found.is_passed = register.is_passed and read.op is Op.OP_ITEMS
                found.lasts &= id(value) not in self._written
                self._visit(part, found)
        if node.entries is not None:
            self._expand_dict(node, register)

    def _as_volatile(self, register: Register) -> Register:
        """Another name for it, whose steps are not stable."""
        self._aliases.append((dataclasses.replace(register, is_stable=False, is_same=False), register))
        return self._aliases[-1][0]

    def _add_constant(self, value: Any) -> None:
        if id(value) in self._state.nodes and id(value) not in self.register_of:
            self._expand_later(self._state.nodes[id(value)], self._hold(value, value.__name__))

    def _visit_attributes(self, table: Node, register: Register) -> None:
        if id(table.value) in self.register_of:
            self._step(Op.OP_SAME, register, count=self.register_of[id(table.value)])
        else:
            self.register_of[id(table.value)] = register
            register.role |= Role.DISTINCT
            self._expand_dict(table, register)

    def _expand_dict(self, node: Node, register: Register) -> None:
        entries, owner = node.entries, node.owner
        assert entries is not None
        watched = register.lasts and id(node.value) not in self._written and _is_quiet(node.value)
        dot = "." * bool(register.path)
        if node.is_whole:
            labels = [label for key in entries for label in (" (a key)", f".{key}" if owner else _subscript(key))]
            found = self._step(Op.OP_ENTRIES, register, None, labels, count=len(entries), watched=watched)
            for key, key_register in zip(entries, found[::2], strict=True):
                self._visit(key, key_register)
            self._visit_values(node, list(entries), found[1::2], register.is_passed)
        elif owner is not None:
            names = tuple(name for name in entries if name in self._state.names)
            found = self._step(Op.OP_ATTRIBUTES, register, names, [dot + name for name in names], watched=watched)
            self._visit_values(node, names, found, False)
        if node.keys:
            keys = tuple(sorted(node.keys))
            found = self._step(Op.OP_LOOKUP, register, keys, [dot + key for key in keys], watched=watched)
            self._visit_values(node, keys, found, False)

    def _visit_values(self, node: Node, keys: Sequence[Any], registers: Sequence[Register], is_passed: bool) -> None:
        assert node.entries is not None
        in_class = node.owner is not None and isinstance(node.owner.value, type)
        for key, register in zip(keys, registers, strict=True):
            is_replaced = (id(node.value), key) in self._replaced
            register.is_passed, register.lasts = is_passed or is_replaced, register.lasts and not is_replaced
            if (id(node.value), key) in self._counters:
                self._step(Op.OP_TYPE, register, int)
            else:
                self._visit(node.entries.get(key, ABSENT), register, in_class)


def _is_quiet(mapping: dict[Any, Any]) -> bool:
    """A script's globals change all the time, and each change of a watched dict has every guard run."""
    return dict.get(mapping, "__name__") != "__main__"


def _is_method(value: Any, in_class: bool) -> bool:
    return in_class and type(value) is types.FunctionType


def _subscript(key: Any) -> str:
    return f"[{key!r}]" if type(key) in (int, str) else "[...]"


def _label_of(value: Any, register: Register) -> str:
    return value.__name__ if isinstance(value, type | types.ModuleType | types.FunctionType) else register.path


def place_of(register: Register | None, places: dict[str, Place | None]) -> Place | None:
    """Where the last name on the way to the register was used."""
    while register is not None and places.get(register.label.lstrip(".")) is None:
        register = register.parent
    return None if register is None else places[register.label.lstrip(".")]
