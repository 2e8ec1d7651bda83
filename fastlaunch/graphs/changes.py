"""What a call did to the Python state that was there before it."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import ABSENT, Op
from fastlaunch.graphs import natives, state
from fastlaunch.graphs.reasons import Refusal
from fastlaunch.graphs.state import Node, Read, State


@dataclasses.dataclass
class Store:
    """Of one entry of a dict or a list. ABSENT deletes it."""

    node: Node
    key: Any
    value: Any


@dataclasses.dataclass
class Addition:
    node: Node
    key: str
    amount: int


@dataclasses.dataclass
class Splice:
    """`items[start:stop] = values`, of a list."""

    node: Node
    start: int
    stop: int
    values: list[Any]


@dataclasses.dataclass
class Assignment:
    """Of a cell or a slot."""

    node: Node
    read: Read
    value: Any


Change = Store | Addition | Splice | Assignment


def is_same(value: Any, other: Any) -> bool:
    return value is other or (type(value) in natives.VALUE_TYPES and _launch.is_same_value(value, other))


def _are_same(values: Any, others: Any) -> bool:
    return len(values) == len(others) and all(map(is_same, values, others))


def find(found: State) -> list[Change]:
    """An Addition is listed for every integer that is only added to, even if nothing was added."""
    for cache in found.caches:
        if len(cache.mapping) != len(cache.values) or not all(map(operator.is_, cache.mapping.values(), cache.values)):
            raise Refusal(f"it fills {cache.name}", may_pass=True)
    changes: list[Change] = []
    for node in found.nodes.values():
        for read in node.reads:
            changes += _of_read(node, read)
        if type(node.value) is collections.OrderedDict and node.attributes is None and vars(node.value):
            raise Refusal("it sets an attribute of an OrderedDict", may_pass=True)
        if node.entries is not None:
            changes += _of_dict(node, found)
    # A `+=` that makes an attribute has read the one that it hides, such as the class's.
    sums = {change.key for change in changes if isinstance(change, Store) and type(change.value) is int}
    if hidden := {change.key for change in changes if isinstance(change, Addition)} & sums:
        found.read_names |= hidden
        return find(found)
    return changes


def _of_read(node: Node, read: Read) -> Iterator[Change]:
    if read.is_fixed:
        return
    if read.op is Op.OP_ITEMS:
        yield from _of_list(node, read.values, list.copy(node.value))
    elif read.op is Op.OP_MEMBERS:
        if not _are_same(tuple(node.value), read.values):
            raise Refusal(f"it changes {natives.name_of(node.value)}", may_pass=True)
    elif read.op is Op.OP_FIELD:
        if not is_same(read.values[0], getattr(node.value, read.label[1:])):
            raise Refusal(f"it changes {node.value.__qualname__}{read.label}")
    elif read.op is Op.OP_FUNCTION:
        function = node.value
        if not _are_same(
            (function.__code__, function.__defaults__, function.__kwdefaults__), (read.operand, *read.values[1:3])
        ):
            raise Refusal(f"it changes the function {function.__qualname__}")
    else:
        before, after = read.values[0], state.get_or_absent(read.operand or state.cell_contents, node.value)
        is_copy = read.setter is None and type(before) is type(after) in (tuple, list)
        if is_same(before, after) or (is_copy and _are_same(before, after)):
            return
        if read.setter is None or after is ABSENT:
            raise Refusal(f"it changes {natives.name_of(node.value)}{read.label}", may_pass=True)
        yield Assignment(node, read, after)


def _of_list(node: Node, before: Sequence[Any], after: list[Any]) -> Iterator[Change]:
    """Only what differs is stored, since other threads may be using the rest."""
    if len(before) == len(after):
        yield from (Store(node, at, new) for at, new in enumerate(after) if not is_same(before[at], new))
        return
    start = _common_length(before, after)
    tail = _common_length(before[start:][::-1], after[start:][::-1])
    yield Splice(node, start, len(before) - tail, after[start : len(after) - tail])


def _common_length(values: Sequence[Any], others: Sequence[Any]) -> int:
    return sum(itertools.takewhile(bool, map(is_same, values, others)))


def _keys_left_in_place(before: dict[Any, Any], after: dict[Any, Any]) -> set[Any]:
    """Any other key of `after` has been added at the end."""
    remaining = iter(before)
    return set(itertools.takewhile(lambda key: any(is_same(key, old) for old in remaining), after))


def _is_counter(node: Node, key: Any, found: State) -> bool:
    """Only Python's own `+=` has seen its value."""
    if node.is_whole or key in found.read_names or type(node.value.get(key)) is not int:
        return False
    cls = type(node.owner.value) if node.owner else object
    plain = torch.nn.Module if issubclass(cls, torch.nn.Module) else natives.native_base(cls)
    return cls.__setattr__ is plain.__setattr__ and cls.__getattribute__ is plain.__getattribute__


def _of_dict(node: Node, found: State) -> Iterator[Change]:
    before, owner = node.entries, node.owner.value if node.owner else None
    assert before is not None
    if not before and not node.value:
        return
    after = state.snapshot(node.value) if node.is_whole or node.owner else dict(node.value)
    changes: list[Change] = []
    if node.is_whole and not _are_same(before, after):
        if isinstance(node.value, collections.OrderedDict):
            after = dict(collections.OrderedDict.items(node.value))
        kept = _keys_left_in_place(before, after)
        changes += [Store(node, key, ABSENT) for key in before if key not in kept]
        before = {key: value for key, value in before.items() if key in kept}
    keys = list({**before, **after}) if node.is_whole or node.owner else list(node.keys)
    for key in keys:
        old, new = before.get(key, ABSENT), after.get(key, ABSENT)
        is_used = node.is_whole or key in node.keys or key in found.names
        if is_used and type(old) is int and _is_counter(node, key, found):
            changes.append(Addition(node, key, new - old))
        elif is_used and not is_same(old, new):
            changes.append(Store(node, key, new))
    is_changed = any(not isinstance(change, Addition) or change.amount for change in changes)
    if is_changed and isinstance(owner, type):
        raise Refusal(f"it changes the class {owner.__name__}", may_pass=True)
    yield from changes
