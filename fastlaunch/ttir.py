"""What memory a Triton kernel reads and writes, from the text of its IR. In any doubt, a pointer counts as written."""

import collections
import functools
import re
from collections.abc import Iterator

_VALUE = r"%[\w.$-]+(?:#\d+)?"
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([a-z_]+\.[\w.]+)(.*)')
_READS = re.compile(r"tt\.(load|descriptor_load|descriptor_gather)|\w+\.async_(tma_)?copy_global_to_local")
_PASSES_ON = re.compile(
    r"tt\.(splat|addptr|advance|broadcast|expand_dims|reshape|trans|bitcast|make_tensor_ptr|make_tensor_descriptor)"
    r"|arith\.select|ttg\.convert_layout"
)
_WRITTEN = "written"


def _results(text: str | None) -> list[str]:
    names = []
    for name, count in re.findall(rf"({_VALUE})(?::(\d+))?", text or ""):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names


def _flows(lines: list[str]) -> Iterator[tuple[str, str]]:
    """(from, to) wherever a value may become another. Each use that is not understood leads to _WRITTEN."""
    # By indentation, for the operation that is open there: its results, and the arguments of its first region.
    enclosing: dict[int, tuple[list[str], list[str]]] = {}
    for line in lines:
        depth, text = len(line) - len(line.lstrip()), line.strip()
        results, carried = enclosing.get(depth - 2, ([], []))
        if text.startswith("^bb0(") and depth in enclosing:  # the body of a `while` gets what its results get
            yield from zip(enclosing[depth][0], re.findall(_VALUE, text), strict=False)
            continue
        parsed = _OPERATION.match(text)
        defined, operation, rest = parsed.groups() if parsed else (None, "", text)
        operands = re.findall(_VALUE, rest)
        if operation in ("scf.for", "scf.while", "scf.if"):
            pairs = re.findall(rf"({_VALUE}) = ({_VALUE})(?=[,)])", rest)
            enclosing[depth] = _results(defined), [argument for argument, _ in pairs]
            yield from ((initial, argument) for argument, initial in pairs)
            if operation == "scf.for":
                yield from zip(enclosing[depth][1], enclosing[depth][0], strict=False)
        elif operation == "scf.yield" and depth - 2 in enclosing:
            yield from zip(operands, carried or results, strict=False)
        elif operation == "scf.condition" and depth - 2 in enclosing:
            yield from zip(operands[1:], results, strict=False)
        elif not _READS.fullmatch(operation):
            targets = _results(defined) if _PASSES_ON.fullmatch(operation) else [_WRITTEN]
            yield from ((operand, target) for operand in operands for target in targets)
            if parsed:
                enclosing.pop(depth, None)


@functools.lru_cache(maxsize=256)
def only_read(ir: str) -> list[bool]:
    """For each pointer and descriptor that the kernel takes."""
    lines = ir.splitlines()
    start = next((at for at, line in enumerate(lines) if line.lstrip().startswith("tt.func public")), None)
    if start is None:
        return []
    end = next((at for at in range(start, len(lines)) if lines[at].startswith("  }")), len(lines))
    sources = collections.defaultdict(list)
    for source, target in _flows(lines[start + 1 : end]):
        sources[target].append(source)
    written, pending = set(), [_WRITTEN]
    while pending:
        found = sources.pop(pending.pop(), [])
        written.update(found)
        pending += found
    return [name not in written for name in re.findall(rf"({_VALUE}): !\w+\.(?:ptr|tensordesc)", lines[start])]


@functools.lru_cache(maxsize=256)
def reaches_other_memory(ir: str) -> bool:
    """Whether the kernel may use an address that does not derive from its own pointers."""
    made_or_loaded = r"tt\.int_to_ptr|ptr<(tensor<[\dx]*)?!tt\.ptr|tt\.reinterpret_tensor_descriptor"
    foreign_code = re.findall(r"tt\.(?:elementwise_inline_asm|extern_elementwise).*", ir)
    has_effects = any("pure = true" not in line or "[" in line.partition(" {")[0] for line in foreign_code)
    return has_effects or re.search(made_or_loaded, ir) is not None


def prints(ir: str) -> bool:
    return "tt.print" in ir
