"""Writes the function that ends a replay: it builds the call's result, and repeats its changes to Python state."""

import collections
import enum
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import ABSENT
from fastlaunch.graphs import changes, kernels, natives
from fastlaunch.graphs.guards import Register
from fastlaunch.graphs.memory import Memory, Region
from fastlaunch.graphs.reasons import Refusal
from fastlaunch.graphs.state import State, get_or_absent
from fastlaunch.torch_private import internals

_CONTAINERS = (list, dict, collections.OrderedDict, collections.defaultdict, set)


def _reinterpreted(base: Any, dtype: Any) -> Any:
    """An empty tensor of another dtype, on the same storage and with the same version counter."""
    return base.as_strided((0,), (1,), 0).view(dtype)


def _allocate_in_mode(inference: bool, allocate: Callable[..., Any], *layout: Any) -> Any:
    with torch.inference_mode(inference):
        return allocate(*layout)


class Finisher:
    def __init__(self, state: State, register_of: dict[int, Register], memory: Memory) -> None:
        self._state, self._register_of, self._memory = state, register_of, memory
        self.operands: dict[Register, str] = {}
        self.allocations: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._allocated: dict[Region, tuple[str, Any]] = {}  # the variable and the dtype
        self._variables: dict[int, str] = {}
        self._kept: list[Any] = []  # so that no id in `_variables` is used again
        self._constants: dict[str, Any] = {}
        self._lines: list[str] = []

    def bump_versions(self, tensors: list[Any]) -> None:
        if tensors:
            self._lines.append(f"{self._constant(internals.version_bumper())}([{self._list(tensors)}])")

    def set_best_config(self, tuner: Any) -> None:
        """Storing the same value again would count as a change of a watched dict."""
        owner, config = self.expression(tuner), self._constant(tuner.best_config)
        self._lines.append(f"if getattr({owner}, 'best_config', None) is not {config}: {owner}.best_config = {config}")

    def repeat(self, change: changes.Change) -> None:
        node = change.node
        if node.owner is not None and not node.entries:  # the object may have no dict yet
            target = f"{self._constant(_launch.attributes_of)}({self.expression(node.owner.value)})"
        else:
            target = self._operand(self._register_of[id(node.value)])
        base = natives.native_base(type(node.value))
        if isinstance(change, changes.Addition):
            self._lines.append(f"{target}[{change.key!r}] += {change.amount}")
        elif isinstance(change, changes.Assignment):
            self._lines.append(f"{self._constant(change.read.setter)}({target}, {self.expression(change.value)})")
        elif isinstance(change, changes.Splice):
            self._set_item(target, type(node.value), slice(change.start, change.stop), change.values)
        elif change.value is ABSENT:
            self._lines.append(f"{self._constant(base.__delitem__)}({target}, {self.expression(change.key)})")
        else:
            self._set_item(target, type(node.value), change.key, change.value)

    def finish(self, result: Any) -> Any:
        """What `Replay` takes as `finish`."""
        returned = self.expression(result)
        allocated = [f"a{index}" for index in range(len(self.allocations))]
        if not self._lines and (returned == "None" or returned in allocated):
            return None if returned == "None" else allocated.index(returned)
        body = "".join(f"    {line}\n" for line in (*self._lines, f"return {returned}"))
        namespace = dict(self._constants)
        exec(
            compile(f"def finish({', '.join([*self.operands.values(), *allocated])}):\n{body}", "<graph>", "exec"),
            namespace,
        )
        return namespace.pop("finish")

    def expression(self, value: Any) -> str:
        """Gives an object like this one on each replay, after any statements that this adds."""
        node = self._state.nodes.get(id(value))
        if value is None or type(value) in (bool, int):
            return repr(value)
        if id(value) in self._variables:
            return self._variables[id(value)]
        if node is not None and not node.is_constant and id(value) in self._register_of:
            return self._operand(self._register_of[id(value)])
        if node is not None and not node.is_constant and type(value) is not tuple:
            raise Refusal(
                f"it returns or stores {natives.name_of(value)} that it came by in a way that cannot be checked"
            )
        if (node is not None and node.is_constant) or _never_changes(value):
            return self._constant(value)
        return self._tensor(value) if isinstance(value, torch.Tensor) else self._object(value)

    def _list(self, values: Any) -> str:
        return "".join(f"{self.expression(value)}, " for value in values)

    def _operand(self, register: Register) -> str:
        return self.operands.setdefault(register, f"r{len(self.operands)}")

    def _constant(self, value: Any) -> str:
        self._constants[f"c{id(value)}"] = value
        return f"c{id(value)}"

    def _assign(self, value: Any, expression: str) -> str:
        """`value` is given the variable before anything inside it is looked at, since that may lead back to it."""
        variable = expression if expression.isidentifier() else f"v{len(self._kept)}"
        self._lines += [f"{variable} = {expression}"] * (variable != expression)
        self._variables[id(value)] = variable
        self._kept.append(value)
        return variable

    def _object(self, value: Any) -> str:
        cls = type(value)
        base = natives.native_base(cls)
        if id(cls) not in self._state.nodes and not _never_changes(cls):
            raise Refusal(f"it returns or stores {natives.name_of(value)}, whose class it has made")
        if isinstance(value, tuple):
            parts = f"({self._list(tuple.__iter__(value))})"
            # torch.Size and the tuples of torch.return_types have a native constructor that takes the items.
            variable = self._assign(
                value, parts if cls is tuple else f"{self._constant(base.__new__)}({self._constant(cls)}, {parts})"
            )
        elif base in (object, types.SimpleNamespace, *_CONTAINERS) and not hasattr(cls, "__del__"):
            variable = self._assign(value, f"{self._constant(base.__new__)}({self._constant(cls)})")
        else:
            raise Refusal(f"it returns or stores {natives.name_of(value)}, which cannot be made again")
        if base is collections.defaultdict:
            self._lines.append(f"{variable}.default_factory = {self.expression(value.default_factory)}")
        if base in _CONTAINERS:
            self._fill(variable, cls, dict(base.items(value)) if issubclass(base, dict) else list(base.__iter__(value)))
        self._copy_attributes(value, variable)
        return variable

    def _fill(self, target: str, cls: type, contents: list[Any] | dict[Any, Any]) -> None:
        if isinstance(contents, dict):
            for key, value in contents.items():
                self._set_item(target, cls, key, value)
        elif contents:
            add_all = set.update if issubclass(cls, set) else list.extend
            self._lines.append(f"{self._constant(add_all)}({target}, ({self._list(contents)}))")

    def _set_item(self, target: str, cls: type, key: Any, value: Any) -> None:
        """Without any override that the class has: what that did has been recorded too."""
        key, value = self.expression(key), self.expression(value)
        base: Any = natives.native_base(cls)
        self._lines.append(
            f"{target}[{key}] = {value}"
            if cls is base
            else f"{self._constant(base.__setitem__)}({target}, {key}, {value})"
        )

    def _copy_attributes(self, value: Any, variable: str) -> None:
        cls = type(value)
        attributes = _launch.attributes_of(value) if cls.__dictoffset__ else {}
        if id(attributes) in self._variables or id(attributes) in self._state.nodes:
            raise Refusal(f"it returns or stores {natives.name_of(value)}, whose __dict__ is also used elsewhere")
        self._variables[id(attributes)] = f"{self._constant(_launch.attributes_of)}({variable})"
        self._kept.append(attributes)
        if attributes:
            entries = "".join(f"{name!r}: {self.expression(found)}, " for name, found in attributes.items())
            self._lines.append(f"{self._constant(_launch.attributes_of)}({variable}).update({{{entries}}})")
        for slot in natives.slots_of(cls):
            if (found := get_or_absent(slot.__get__, value)) is not ABSENT:
                self._lines.append(f"{self._constant(slot.__set__)}({variable}, {self.expression(found)})")

    def _tensor(self, tensor: Any) -> str:
        if type(tensor) is not torch.Tensor or tensor.grad_fn is not None:
            cause = "autograd is recording" if tensor.grad_fn else f"it returns or stores a new {type(tensor).__name__}"
            raise Refusal(cause)
        region, offset = self._memory.locate_result(tensor)
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype
        if region is None:
            made = self._allocate(tensor, layout)
        elif region.inputs:
            made = self._view_of_input(tensor, region, offset)
        elif (
            region not in self._allocated
            and offset == 0
            and tensor.nbytes == region.size
            and self._memory.is_dense(tensor)
        ):
            made = self._allocate(tensor, layout, region)
        else:
            if region not in self._allocated:
                self._allocate(tensor, ((-(-region.size // tensor.itemsize),), (1,), tensor.dtype), region)
            made = self._view(tensor, *self._allocated[region], str(offset // tensor.itemsize))
        if tensor.requires_grad and not (region is not None and region.inputs and internals.is_view(tensor)):
            raise Refusal("it returns or stores a new tensor that requires gradients")
        if tensor.is_conj() or tensor.is_neg():
            raise Refusal("it returns or stores a conjugate or negative view")
        variable = self._assign(tensor, made)
        self._copy_attributes(tensor, variable)
        return variable

    def _allocate(self, tensor: Any, layout: tuple[Any, ...], region: Region | None = None) -> str:
        allocate = internals.allocator(tensor.device)
        if tensor.is_inference() == torch.is_inference_mode_enabled():
            self.allocations.append((allocate, layout))
        else:
            self.allocations.append((_allocate_in_mode, (tensor.is_inference(), allocate, *layout)))
        variable = f"a{len(self.allocations) - 1}"
        if region is not None:
            self._allocated[region] = variable, tensor.dtype
            region.allocation = len(self.allocations) - 1
        return variable

    def _view_of_input(self, tensor: Any, region: Region, offset: int) -> str:
        if region.storage.has_other_versions:
            raise Refusal("it returns or stores what may be a tensor's .data")
        base = region.inputs[0]
        for found in region.inputs:  # best, the one that autograd knows as its base
            if found.tensor is internals.base_of(tensor):
                base = found
        if (
            base.tensor.is_conj()
            or base.tensor.is_neg()
            or (
                internals.is_view(tensor)
                and (
                    tensor.requires_grad != base.tensor.requires_grad
                    or (tensor.requires_grad and torch.is_grad_enabled())
                )
            )
        ):
            raise Refusal(
                "it returns or stores a view that was made under other autograd modes, or of a conjugate view"
            )
        source = self.expression(base.tensor)
        start = f"({source}.storage_offset() * {base.tensor.itemsize} + {offset - base.offset}) // {tensor.itemsize}"
        if not internals.is_view(tensor):
            source += ".detach()"
        return self._view(tensor, source, base.tensor.dtype, start)

    def _view(self, tensor: Any, base: str, dtype: Any, start: str) -> str:
        if dtype != tensor.dtype:
            base = f"{self._constant(_reinterpreted)}({base}, {self._constant(tensor.dtype)})"
        detach = ".detach()" * (not internals.is_view(tensor) and not tensor.is_inference())
        return f"{base}.as_strided({tuple(tensor.shape)}, {tensor.stride()}, {start}){detach}"


def _never_changes(value: Any) -> bool:
    if isinstance(value, tuple):
        return type(value) in (tuple, torch.Size) and all(map(_never_changes, value))
    if type(value) is slice:
        return _never_changes((value.start, value.stop, value.step))
    if isinstance(value, type):  # and is not one that the call has made
        return natives.is_native_class(value) or getattr(sys.modules.get(value.__module__), value.__name__, 0) is value
    is_sentinel = type(value).__name__ in ("object", "sentinel")  # a new one is unequal to every other
    return (
        type(value) in natives.VALUE_TYPES
        or isinstance(value, (enum.Enum, *kernels.OPAQUE))
        or (natives.is_constant(value) and not is_sentinel)
    )
