"""What a loaded function takes: from a signature and the binary, or from Triton's CompiledKernel."""

import dataclasses
import functools
import inspect
import keyword
from collections.abc import Iterator
from typing import Any

from triton.compiler import make_backend
from triton.runtime.jit import native_specialize_impl

from fastlaunch._launch import ConstantParam, DescriptorParam, ParamLayout, Passing
from fastlaunch.prepared import image, signatures, writes
from fastlaunch.triton_backend import launching, versions

_TRITON_SCRATCH_POINTERS = [8, 8]


@dataclasses.dataclass(frozen=True)
class Interface:
    signature: dict[str, Any]
    parameters: dict[str, inspect.Parameter]
    layout: ParamLayout
    check_writes: writes.Check
    hidden: int
    """How many pointers follow the arguments."""
    required_block: tuple[int, ...] | None
    least_shared: int = 0
    passing: bytes = b""
    """A `Passing` for each parameter."""
    constants: dict[str, Any] = dataclasses.field(default_factory=dict)
    ctas: int = 1
    """Blocks along x for each point of the grid."""
    scratch_alignment: int = 128


def _parameter(name: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{name!r} cannot name a parameter")
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)


def from_signature(
    kernel: str, signature: dict[str, Any], data: bytes, symbol: str, sizes: list[int], scratch: int
) -> Interface:
    """`sizes` are those of the parameters in the binary."""
    block = image.required_block(data, symbol)
    # Triton's binaries fix their block, and end with two scratch pointers that a signature may leave out.
    is_tritons = block is not None and image.ends_with_global_pointers(data, symbol, len(_TRITON_SCRATCH_POINTERS))
    params = signatures.parameters(kernel, signature, is_tritons)
    given = ParamLayout(kernel, params).sizes
    hidden = len(_TRITON_SCRATCH_POINTERS) if is_tritons and sizes[:-2] == given else 0
    if not hidden and sizes != given:
        raise ValueError(
            f"{kernel}: the signature does not match the binary: it has {len(given)} parameters of {given} bytes, "
            f"and the binary {len(sizes)} of {sizes}"
        )
    if scratch and not hidden:
        raise ValueError(f"{kernel}: scratch is for a Triton binary whose signature leaves its scratch out")
    if hidden and not scratch and image.uses_triton_scratch(data):
        raise ValueError(f"{kernel}: the binary needs scratch: give its metadata.global_scratch_size as scratch=")
    pointers = signatures.pointers(signature)
    kinds = {name: Passing.AS_UNTYPED_ARRAY if "void" in text else Passing.AS_ARRAY for name, text in pointers.items()}
    return Interface(
        signature=signature,
        parameters={name: _parameter(name) for name in signature},
        layout=ParamLayout(kernel, params, hidden),
        check_writes=writes.checker(kernel, {name: pointers.get(name, "") for name in signature}),
        hidden=hidden,
        required_block=block,
        least_shared=int(is_tritons and image.uses_triton_shared_memory(data)),
        passing=bytes(kinds.get(name, Passing.BY_VALUE) for name in signature),
    )


def _check_descriptor(backend: Any, declared: str, descriptor: Any) -> None:
    found = native_specialize_impl(backend, descriptor, False, True, True)[0]
    if found != declared:
        raise TypeError(f"the binary was compiled for {declared}, not for {found}")


def _specialized(compiled: Any, declared: Any, path: tuple[int, ...], descriptors: Iterator[Any]) -> Any:
    """The parameter at that path, which takes only what it was specialized on."""
    source = compiled.src
    if isinstance(declared, tuple):
        return tuple(_specialized(compiled, part, (*path, at), descriptors) for at, part in enumerate(declared))
    if declared == "constexpr":
        return ConstantParam(source.constants[path])
    if declared.startswith("tensordesc"):
        check = functools.partial(_check_descriptor, make_backend(compiled.metadata.target), declared)
        return DescriptorParam(launching.resolve_descriptors(declared, descriptors), check)
    multiple = dict(source.attrs.get(path, ())).get("tt.divisibility", 1)
    is_annotated = bool(source.fn.params[path[0]].annotation_type)  # then None is passed as a null pointer
    can_divide = signatures.can_be_divisible(declared)
    return signatures.from_text(f"{declared}:{multiple}" if can_divide else declared, True, is_annotated)


def from_compiled(compiled: Any) -> Interface:
    """It takes the kernel's arguments but for those annotated as constexprs."""
    source, metadata = compiled.src, compiled.metadata
    if not hasattr(source, "fn") or metadata.profile_scratch_size or versions.has_hidden_arguments(metadata):
        raise ValueError(f"{compiled.name}: load() cannot check a kernel that is instrumented or was compiled from IR")
    descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
    runtime = [parameter for parameter in source.fn.params if not parameter.is_constexpr]
    signature = {parameter.name: source.signature.get(parameter.name, "constexpr") for parameter in runtime}
    params = {p.name: _specialized(compiled, signature[p.name], (p.num,), descriptors) for p in runtime}
    defaults = {parameter.name: parameter.default for parameter in runtime}
    for before, after in zip(runtime[-2::-1], runtime[:0:-1], strict=True):
        if defaults[after.name] is inspect.Parameter.empty:  # keyword-only parameters may come in any order
            defaults[before.name] = inspect.Parameter.empty
    is_scalar = {
        name: isinstance(text, str) and text.startswith(("i", "u", "f", "b")) for name, text in signature.items()
    }
    return Interface(
        signature=signature,
        parameters={name: _parameter(name, default) for name, default in defaults.items()},
        layout=ParamLayout(compiled.name, params, len(_TRITON_SCRATCH_POINTERS)),
        check_writes=writes.checker_of(compiled, signature),
        hidden=len(_TRITON_SCRATCH_POINTERS),
        required_block=(32 * metadata.num_warps, 1, 1),
        least_shared=metadata.shared,
        passing=bytes(Passing.BY_VALUE if scalar else Passing.AS_ARRAY for scalar in is_scalar.values()),
        constants={source.fn.arg_names[path[0]]: value for path, value in source.constants.items() if len(path) == 1},
        ctas=metadata.num_ctas,
        scratch_alignment=metadata.global_scratch_align,
    )
