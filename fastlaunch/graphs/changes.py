"""What a call did to the Python state that was there before it."""

import collections
import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import ABSENT, Op
from fastlaunch.graphs import natives, state
from fastlaunch.graphs.reasons import Refusal
from fastlaunch.graphs.state import Node, Read, State


@dataclasses.dataclass
class Store:
    """Of one entry of a dict. ABSENT deletes it."""

    node: Node
    key: Any
    value: Any


@dataclasses.dataclass
class Addition:
    node: Node
    key: str
    amount: int


@dataclasses.dataclass
class Refill:
    """A list or a dict gets these contents."""

    node: Node
    contents: list[Any] | dict[Any, Any]


@dataclasses.dataclass
class Assignment:
    """Of a cell or a slot."""

    node: Node
    read: Read
    value: Any


Change = Store | Addition | Refill | Assignment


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
    return changes


def _of_read(node: Node, read: Read) -> Iterator[Change]:
    if read.is_fixed:
        return
    if read.op is Op.OP_ITEMS:
        if not _are_same(contents := list.copy(node.value), read.values):
            yield Refill(node, contents)
    elif read.op is Op.OP_MEMBERS:
        if not _are_same(tuple(node.value), read.values):
            raise Refusal(f"it changes {natives.name_of(node.value)}", may_pass=True)
    elif read.op is Op.OP_FIELD:
        if not is_same(read.values[0], getattr(node.value, read.label[1:])):
            raise Refusal(f"it changes the function {node.value.__qualname__}")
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
    if node.is_whole and not _are_same(before, after):
        keys = []
        changes: list[Change] = [Refill(node, after)]
    else:
        keys = list({**before, **after}) if node.is_whole or node.owner else list(node.keys)
        changes = []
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
    if changes and isinstance(changes[0], Refill) and isinstance(node.value, collections.OrderedDict):
        changes[0].contents = dict(collections.OrderedDict.items(node.value))
    yield from changes
