"""The Python state that a call can reach, as it was before the call changed it.

The walk starts at the function and its arguments. It takes containers whole, and follows an attribute once any
instruction is about to use that name, on whatever object. So each thing is seen before the call can change it.
"""

import builtins
import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import ABSENT, Op
from fastlaunch.graphs import kernels, natives
from fastlaunch.graphs.reasons import Place, ReachesNativeClass, Refusal
from fastlaunch.torch_private import internals

MAX_OBJECTS = 100_000
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
# The interpreter and the built-in functions use these without any instruction naming them.
_IMPLICIT = [
    *(
        f"__{name}__"
        for name in """
        new init del call get set delete getattr getattribute setattr delattr getitem setitem delitem missing contains
        iter next reversed len length_hint bool int float complex index round trunc floor ceil neg pos abs invert eq ne
        lt le gt ge hash repr str format bytes fspath enter exit instancecheck subclasscheck subclasshook class_getitem
        class torch_function
        """.split()  # noqa: SIM905
    ),
    *(f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r", "i")),
    *("keys", "items"),
]
_UNFOLLOWED = (
    *("__closure__", "__globals__", "__builtins__", "__annotations__", "__annotate__"),
    *("f_locals", "f_globals", "f_back", "_base", "_version"),
)
_FIELD_ATTRIBUTES = re.compile(r"\.([^\W\d]\w*)(?=[^{]*[}{])")
_TENSOR_PROPERTIES = ("grad", "grad_fn", "is_leaf", "retains_grad")
# The members of native classes that never change.
_MEMBERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_FUNCTION_OFFSETS, _CLASS_OFFSETS = _launch.function_offsets(), _launch.class_offsets()
_CALLERS = (map, filter, itertools.starmap, functools.partial)  # no event tells what native function they call
_WITH_ATTRIBUTES_ONLY = (object, types.SimpleNamespace, int, float, str)
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_FROZEN_DICT = vars(builtins).get("frozendict")  # from Python 3.15
cell_contents = operator.attrgetter("cell_contents")
LRU_CACHE = type(functools.cache(len))


@dataclasses.dataclass(eq=False)
class Read:
    """One step from an object to others."""

    op: Op
    label: str
    """How the step is spelled in Python, for reasons."""
    values: tuple[Any, ...]
    operand: Any = None
    is_fixed: bool = False
    """The object always gives the same answer."""
    setter: Callable[[Any, Any], None] | None = None


@dataclasses.dataclass(eq=False)
class Node:
    value: Any
    is_constant: bool = False
    """Guarded by identity, and so kept alive, instead of by its form."""
    reads: list[Read] = dataclasses.field(default_factory=list)
    attributes: "Node | None" = None
    """Of its instance dict."""
    has_run: bool = False
    """Of a function."""

    # Only of a dict:
    entries: dict[Any, Any] | None = None
    is_whole: bool = False
    owner: "Node | None" = None
    """Whose attributes it holds. Any name in use may then be looked up in it."""
    keys: set[str] = dataclasses.field(default_factory=set)
    """That were looked up in it, as globals."""


@dataclasses.dataclass
class Cache:
    """A dict that may grow without changing the answers that it has given."""

    mapping: dict[Any, Any]
    values: tuple[Any, ...]
    name: str
    used: Callable[[], Sequence[Any]]
    """After the call: the keys and values that it may have used."""


def snapshot(mapping: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in list(dict.items(mapping)) if not _launch.is_part(key, value)}


class State:
    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.names: dict[str, Place | None] = {}
        """The attribute names in use, and where each was first used."""
        self.read_names: set[str] = set()
        """Those, and the globals, that were used for anything but `+=`."""
        self.global_places: dict[str, Place | None] = {}
        self.roots: dict[int, Any] = {}
        """Objects that the call came by in ways that the guards cannot follow."""
        self.caches: list[Cache] = []
        self.tensors: dict[int, tuple[Any, bytes, int]] = {}
        """Each with its signature and version."""
        self.tuners: list[Any] = []
        self.locks: list[Any] = []
        self._natives_in_modules: list[tuple[str, Any]] = []
        self._queue: list[Any] = []
        self._waiting: dict[str, list[Callable[[], object]]] = collections.defaultdict(list)
        self._functions: dict[int, list[Node]] = collections.defaultdict(list)  # by their code's id
        self._code_run: set[int] = set()
        self._strings: set[str] = set()
        self._opens_everything = self._has_modules = self._is_walking = False
        for name in (*_IMPLICIT, *internals.MODULE_MEMBERS):
            self.use_attribute(name, None)

    def forget(self) -> None:
        """Let go of the user's objects. Nothing else can be called afterwards."""
        for part in (*getattr(self, "nodes", {}).values(), self):
            vars(part).clear()

    # What the call does

    def add_root(self, value: Any) -> None:
        self.roots[id(value)] = value
        self.reach(value)

    def reach(self, *values: Any) -> None:
        self._queue += values
        if self._is_walking:
            return
        self._is_walking = True
        while self._queue:
            self._visit(self._queue.pop())
        self._is_walking = False
        if len(self.nodes) > MAX_OBJECTS:
            raise Refusal(f"it can reach more than {MAX_OBJECTS} Python objects")

    def use_attribute(self, name: str, place: Place | None, only_adds: bool = False) -> None:
        if name in _UNFOLLOWED:
            raise Refusal(f"it uses the attribute {name}")
        self.read_names |= set() if only_adds else {name}
        if name not in self.names:
            self.names[name] = place
            for follow in self._waiting.pop(name, ()):
                follow()
            self.reach()

    def use_global(self, namespace: dict[str, Any], name: str, place: Place | None, only_adds: bool = False) -> Any:
        """Returns the value, or ABSENT. If it is a module, the caller goes on with this or with `reach`."""
        node = self._dict_node(namespace)
        assert node.entries is not None
        node.is_constant = True
        node.keys.add(name)
        self.read_names |= set() if only_adds else {name}
        self.global_places.setdefault(name, place)
        value = node.entries.get(name, ABSENT)
        if type(value).__name__ == "lazy_import":
            raise Refusal(f"it resolves the lazy import of {name}", may_pass=True)
        if type(value) is types.ModuleType:
            self._node(value)
        else:
            self.reach(value)
        return value

    def use_string(self, text: str) -> None:
        """`sys.modules` is too large to take whole. Only a module whose name turns up can be looked up in it."""
        if text not in self._strings:
            self._strings.add(text)
            if self._has_modules and text in sys.modules:
                self.reach(self.use_global(sys.modules, text, None))
            # No event reports a `text.format` that native code calls, as `map` does.
            for method in ("format", "format_map") if "{" in text else ():
                self._when_used(method, functools.partial(self.use_template, text))

    def use_template(self, text: str) -> None:
        """The attributes that its fields name, if it is formatted."""
        for name in _FIELD_ATTRIBUTES.findall(text):
            self.use_attribute(name, None)

    def use_signature(self, function: Any) -> None:
        for name in ("__wrapped__", "__signature__"):
            self.use_attribute(name, None)
        if isinstance(code := getattr(inspect.unwrap(function), "__code__", None), types.CodeType):
            self.runs(code)

    def check_natives(self) -> None:
        """After the call, of the modules' native functions that it may have handed to another to call."""
        if any(id(caller) in self.nodes for caller in _CALLERS):
            for name, function in self._natives_in_modules:
                if name in self.names:
                    self._describe_builtin(Node(function), function)

    def open(self, value: Any) -> None:
        """Any attribute of the object may be used."""
        node = self.nodes.get(id(value))
        if node is not None and node.attributes is not None:
            self.reach(node.attributes.value)
        for slot in natives.slots_of(type(value)) if node is not None else ():
            self.use_attribute(slot.__name__, None)

    def open_everything(self) -> None:
        self._opens_everything = True
        for node in list(self.nodes.values()):
            if not node.is_constant:
                self.open(node.value)

    def pin(self, value: Any) -> bool:
        """The object's address is used. False if the object is not one that was there before the call."""
        node = self.nodes.get(id(value))
        if node is not None and not any(read.op is Op.OP_ADDRESS for read in node.reads):
            node.reads.append(Read(Op.OP_ADDRESS, "", (), id(value), is_fixed=True))
        return node is not None

    def runs(self, code: types.CodeType) -> bool:
        """False if no function with this code has been reached."""
        self._code_run.add(id(code))
        for node in self._functions.get(id(code), ()):
            self._enter(node)
        self.reach()
        return id(code) in self._functions

    # The walk

    def _visit(self, value: Any) -> None:
        if type(value) in natives.VALUE_TYPES:
            if type(value) is str:
                self.use_string(value)
            elif type(value) is slice:
                self._queue += value.start, value.stop, value.step
        elif value is sys.modules:
            self._dict_node(value).is_constant = self._has_modules = True
            self._queue += [self.use_global(value, name, None) for name in list(self._strings) if name in value]
        elif value is not None and type(value) is not bool:
            node = self._node(value)
            if node.entries is not None and not node.is_whole:
                node.is_whole = True
                self._queue += (*node.entries, *node.entries.values())
            elif isinstance(value, types.ModuleType):
                self._add_attributes(node, vars(value))

    def _dict_node(self, mapping: dict[Any, Any]) -> Node:
        if id(mapping) not in self.nodes:
            self.nodes[id(mapping)] = Node(mapping, entries=snapshot(mapping))
        return self.nodes[id(mapping)]

    def _node(self, value: Any) -> Node:
        node = self.nodes.get(id(value))
        if node is None and type(value) is dict:
            return self._dict_node(value)
        if node is None:
            node = self.nodes[id(value)] = Node(value)
            self._describe(node, value)
        return node

    def _when_used(self, name: str, follow: Callable[[], object]) -> None:
        if name in self.names:
            follow()
        else:
            self._waiting[name].append(follow)

    def _add_attributes(self, node: Node, mapping: dict[str, Any]) -> None:
        table = node.attributes = self._dict_node(mapping)
        assert table.entries is not None
        if table.owner is None:
            table.owner, is_module = node, isinstance(node.value, types.ModuleType)
            for name, value in table.entries.items():
                # A name that is used on some other object must not count as a call of this module's function.
                if is_module and type(value) is types.BuiltinFunctionType and id(value) not in self.nodes:
                    self._natives_in_modules.append((name, value))
                    continue
                if name in self.names:
                    self._queue.append(value)
                else:
                    self._waiting[name].append(functools.partial(self._queue.extend, [value]))

    def _read(self, node: Node, op: Op, label: str, values: Iterable[Any], **details: Any) -> None:
        node.reads.append(Read(op, label, tuple(values), **details))
        self._queue += node.reads[-1].values

    def _get(self, node: Node, label: str, getter: Callable[[Any], Any], **details: Any) -> None:
        self._read(node, Op.OP_GET, label, [get_or_absent(getter, node.value)], operand=getter, **details)

    def _get_member(self, node: Node, base: type, name: str, **details: Any) -> None:
        """Through the native class's own descriptor, which a subclass cannot override."""
        self._get(node, f".{name}", vars(base)[name].__get__, **details)

    def _describe(self, node: Node, value: Any) -> None:
        cls = type(value)
        base = natives.native_base(cls)
        if natives.is_constant(value) or isinstance(value, types.ModuleType):
            node.is_constant = True
            self._queue += [cls] * (isinstance(value, types.ModuleType) and cls is not types.ModuleType)
            if cls.__name__ == "sentinel":
                self._when_used("__module__", functools.partial(self._get_member, node, cls, "__module__"))
            return
        if isinstance(value, type):
            return self._describe_class(node, value)
        if cls is types.BuiltinFunctionType:
            return self._describe_builtin(node, value)
        if cls is types.FunctionType:
            self._describe_function(node, value)
        elif isinstance(value, kernels.OPAQUE):
            node.is_constant = True
            return None
        elif _launch.parts_of(value) is not None:
            self._get(node, "", _launch.parts_of)
            self._queue += [cls] * (cls is not base)
            if isinstance(value, _launch.Replayer):
                self._add_instance_dict(node)
            return None
        elif isinstance(value, torch.Tensor):
            self._describe_tensor(node, value)
        else:
            self._describe_contents(node, value, base)
        node.is_constant |= isinstance(value, enum.Enum | int | float | str)
        if cls is not base:
            self._queue.append(cls)
            for slot in natives.slots_of(cls):
                self._when_used(slot.__name__, functools.partial(self._get_slot, node, slot))
        if cls.__dictoffset__ and (cls is not collections.OrderedDict or vars(value)):  # every module has a dozen
            self._add_instance_dict(node)
        return kernels.describe(self, node)

    def _add_instance_dict(self, node: Node) -> None:
        self._add_attributes(node, _launch.attributes_of(node.value))
        if self._opens_everything or isinstance(node.value, types.SimpleNamespace):  # which compares and prints them
            self._queue.append(_launch.attributes_of(node.value))

    def _get_slot(self, node: Node, slot: Any) -> None:
        self._get(node, f".{slot.__name__}", slot.__get__, setter=slot.__set__)

    def _describe_class(self, node: Node, cls: type) -> None:
        node.is_constant = True
        if not natives.is_native_class(cls):
            self._add_attributes(node, _launch.attributes_of(cls))
            self._add_fields(node, _CLASS_OFFSETS)
            self._queue += (*cls.__bases__, type(cls))
            if issubclass(cls, torch.autograd.Function):
                for name in internals.AUTOGRAD_FUNCTION_MEMBERS:
                    self.use_attribute(name, None)
        elif not natives.is_harmless_class(cls) and cls.__module__ != _launch.__name__:
            raise ReachesNativeClass(f"it can reach {natives.name_of(cls)}, which is native code")

    def _describe_function(self, node: Node, function: Any) -> None:
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        node.is_constant = function.__closure__ is None and all(map(natives.is_worth_keeping, defaults))
        self._functions[id(function.__code__)].append(node)
        if id(function.__code__) in self._code_run or kernels.is_launch(function):
            self._enter(node)
        self._add_fields(node, _FUNCTION_OFFSETS)

    def _add_fields(self, node: Node, offsets: dict[str, int]) -> None:
        for name, offset in offsets.items():
            self._when_used(name, functools.partial(self._get_field, node, name, offset))

    def _get_field(self, node: Node, name: str, offset: int) -> None:
        self._read(node, Op.OP_FIELD, f".{name}", [getattr(node.value, name)], operand=offset)

    def _describe_builtin(self, node: Node, function: Any) -> None:
        node.is_constant = True
        # Torch's are judged when they are called: most of them report to the trace.
        if not natives.belongs_to_torch(function) and not natives.is_harmless_function(function):
            raise Refusal(f"it uses {natives.name_of(function)}, which is native code")
        if natives.owner_of(function) is not None:
            self._get_member(node, types.BuiltinFunctionType, "__self__", is_fixed=True)

    def _describe_tensor(self, node: Node, tensor: Any) -> None:
        if _launch.has_plain_storage(tensor):
            self.tensors[id(tensor)] = tensor, _launch.tensor_signature(tensor, 1), internals.version_of(tensor)
        for name in _TENSOR_PROPERTIES:
            self._when_used(name, functools.partial(self._get_tensor_property, node, name))

    def _get_tensor_property(self, node: Node, name: str) -> None:
        if internals.overrides_torch_function(type(node.value)):
            raise Refusal(f"it may read .{name} of {natives.name_of(type(node.value))}, a subclass of Tensor")
        if name != "grad" or node.value.is_leaf or node.value.retains_grad:  # otherwise it warns, and is None
            self._get_member(node, torch.Tensor.__base__, name)
        if name == "grad":
            self._get_member(node, torch.Tensor.__base__, "is_leaf")

    def _describe_contents(self, node: Node, value: Any, base: type) -> None:
        if isinstance(value, dict) and base in (dict, collections.OrderedDict, collections.defaultdict):
            node.entries = snapshot(value)
            if base is collections.defaultdict:
                self._get_member(node, base, "default_factory")
            elif base is collections.OrderedDict and len(node.entries) > 1:
                if not all(type(key) in natives.VALUE_TYPES for key in node.entries):
                    raise Refusal("it uses an OrderedDict whose keys are not numbers or strings")
                self._get(node, "", _launch.order_of)
        elif isinstance(value, list | tuple):
            plain = list if isinstance(value, list) else tuple
            self._read(node, Op.OP_ITEMS, "", plain.__iter__(value), is_fixed=plain is tuple)  # type: ignore[arg-type]
        elif type(value) in (set, frozenset):
            self._read(node, Op.OP_MEMBERS, "", value, is_fixed=base is frozenset)
        elif type(value) is _FROZEN_DICT:
            self._get(node, "", tuple, is_fixed=True)
            # This leaves out keys that are all strings. Its list is freed after each check, so it cannot be watched.
            self._get(node, "", gc.get_referents)
        elif type(value) is collections.deque:
            self._get(node, "", tuple)
            self._get_member(node, base, "maxlen", is_fixed=True)
        elif base is types.CellType:
            contents = get_or_absent(cell_contents, value)
            self._read(node, Op.OP_CELL, "", [contents], setter=types.CellType.cell_contents.__set__)
        elif base in _MEMBERS:
            for name in _MEMBERS[base]:
                self._get_member(node, base, name, is_fixed=name != "__name__")
            if base is types.MethodWrapperType and type(value.__self__) is types.GetSetDescriptorType:
                self.use_attribute(value.__self__.__name__, None)  # a descriptor's `__get__` reads it unseen
        elif base in _VIEWS:
            self._get(node, "", gc.get_referents)
        elif base is weakref.ReferenceType:
            self._get(node, "()", weakref.ReferenceType.__call__)
        elif base is contextvars.ContextVar:
            node.is_constant = True
            self._get(node, ".get()", operator.methodcaller("get", ABSENT))
            self._queue.append(get_or_absent(lambda variable: contextvars.Context().run(variable.get), value))
        elif type(value) in natives.LOCKS:
            node.is_constant = True
            self.locks.append(value)
        elif base is LRU_CACHE:
            self._describe_lru_cache(node, value)
        elif base not in _WITH_ATTRIBUTES_ONLY:
            raise Refusal(f"it uses {natives.name_of(value)}, which is a native object")

    def _describe_lru_cache(self, node: Node, function: Any) -> None:
        """Only the collector shows its entries: from the least to the most recently used, if it is bounded."""
        node.is_constant = True
        mapping = next(
            part for part in gc.get_referents(function)[::-1] if type(part) is dict and part is not vars(function)
        )
        hits, _, most, _ = function.cache_info()

        def entries(count: int) -> list[Any]:
            held = gc.get_referents(function)
            links = [part for part in held[: list(map(id, held)).index(id(mapping))] if not _is_lru_class(part)]
            return links[len(links) - 2 * count :] if most is not None else [*mapping, *mapping.values()] * (count > 0)

        self.add_cache(
            mapping,
            f"the cache of {natives.name_of(function)}",
            lambda: entries(min(function.cache_info().hits - hits, len(mapping))),
        )
        self._queue += (function.__wrapped__, *entries(len(mapping)))

    def add_cache(self, mapping: dict[Any, Any], name: str, used: Callable[[], Sequence[Any]]) -> None:
        self.caches.append(Cache(mapping, tuple(mapping.values()), name, used))

    def add_growing_attribute(self, node: Node, attribute: str, name: str, contents: Sequence[Any]) -> None:
        """The attribute is a Cache, and so is guarded by identity whoever else reads it."""
        mapping = getattr(node.value, attribute)
        self.nodes[id(mapping)] = Node(mapping, is_constant=True)
        self.use_attribute(attribute, None)
        self.add_cache(mapping, name, lambda: contents)
        self._queue += contents

    def _enter(self, node: Node) -> None:
        if not node.has_run:
            node.has_run, function = True, node.value
            self._dict_node(function.__globals__).is_constant = True
            parts = function.__defaults__, function.__kwdefaults__, function.__closure__
            node.reads.append(Read(Op.OP_FUNCTION, "", (function.__globals__, *parts), function.__code__))
            self._queue += parts


def _is_lru_class(value: object) -> bool:
    return isinstance(value, type) and value.__name__.startswith("_lru_")


def get_or_absent(getter: Callable[[Any], Any], value: Any) -> Any:
    try:
        return getter(value)
    except (AttributeError, LookupError, ValueError):
        return ABSENT
