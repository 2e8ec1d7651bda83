"""Which parameters a Triton kernel may write through, from the text of its TTIR."""

import dataclasses
import functools
import re

_VALUE = re.compile(r"%[\w.$-]+")
_OPERATION = re.compile(r'^\s*(?:%.*? = )?"?([a-z_]+\.[\w.]+)')
_ADDRESS_TYPES = ("!tt.ptr", "!tt.tensordesc")
_READS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.ptr_to_int")
_WRITES = ("tt.store", "tt.atomic_", "tt.descriptor_store", "tt.descriptor_scatter", "tt.descriptor_reduce")
_DERIVES = (  # a new address from its first operand
    *("tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.expand_dims", "tt.make_tensor_descriptor"),
    *("tt.make_tensor_ptr", "tt.reshape", "tt.splat", "tt.trans", "tt.unsplat"),
)
_CHOOSES = ("scf.", "cf.", "arith.select", "tt.call", "tt.return", "tt.func", "ub.poison")
_MERGED = "every value that passes through control flow"


@dataclasses.dataclass(frozen=True)
class Effects:
    pointers: frozenset[int]
    """The parameters that are pointers or descriptors."""
    written: frozenset[int]
    parameter_count: int
    prints: bool


@functools.lru_cache(maxsize=512)
def effects_of(ttir: str) -> Effects | None:
    """None if the kernel may reach memory that its parameters do not point into.

    Values that may hold the same parameter's address are merged into one group, whatever the order of the lines.
    """
    leaders: dict[str, str] = {}

    def leader(value: str) -> str:
        while leaders.get(value, value) != value:
            value = leaders[value]
        return value

    def merge(*values: str) -> None:
        for value in values:
            leaders[leader(value)] = leader(values[0])

    parameters: list[str] | None = None
    written, prints = [], False
    for line in re.sub(r" loc\(.*?\)+(?=[,)\s]|$)", "", ttir).splitlines():
        operation = found[1] if (found := _OPERATION.match(line)) else ""
        values = _VALUE.findall(line)
        has_result = line.lstrip().startswith("%")
        if operation == "tt.func" and " public " in line:
            parameters = re.findall(r"%[\w.$-]+: [^%]*", line)
        elif operation == "tt.elementwise_inline_asm" or operation == "tt.extern_elementwise":
            if "[" in line.partition('"')[2].partition('"')[0] or "pure = true" not in line or "!tt.ptr" in line:
                return None
        elif operation in ("tt.print", "tt.assert"):
            prints = True
        elif operation.startswith(_WRITES):
            written.append(values[has_result])
        elif operation.startswith(_READS):
            if re.search(r"ptr<\s*(tensor<[\dx]*)?!tt\.ptr", line):
                return None
        elif operation.startswith(_DERIVES):
            merge(*values[:2])
        elif any(name in line for name in _ADDRESS_TYPES):
            if operation and not operation.startswith(_CHOOSES):
                return None
            merge(_MERGED, *values)
    if parameters is None:
        return None
    groups = set(map(leader, written))
    pointers = [at for at, declared in enumerate(parameters) if any(name in declared for name in _ADDRESS_TYPES)]
    stores = [at for at in pointers if leader(parameters[at].partition(":")[0]) in groups]
    return Effects(frozenset(pointers), frozenset(stores), len(parameters), prints)
