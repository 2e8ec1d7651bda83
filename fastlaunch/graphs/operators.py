"""What torch's built-in functions do, by name."""

import functools
import re
from typing import Any

from fastlaunch.torch_private import internals

# Their answers follow from what a recording guards of each tensor.
_QUERIES = frozenset(
    """
    shape dtype device layout ndim itemsize nbytes requires_grad grad grad_fn is_leaf retains_grad names is_cuda is_cpu
    is_meta is_mps is_xpu is_xla is_mtia is_ipu is_maia is_vulkan is_mkldnn is_sparse is_sparse_csr is_quantized
    is_nested size stride dim ndimension numel nelement element_size get_device is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_inference has_names storage_offset data_ptr _set_grad_enabled promote_types
    can_cast _is_zerotensor
    """.split()  # noqa: SIM905
)
_QUERIES_OF_TWO = ("result_type", "is_same_size")
OFFSET_QUERIES = ("storage_offset",)
CHECKS = ("_assert_async",)  # return nothing, and run on the device
FROM_HOST = ("tensor", "as_tensor", "asarray")
_ALLOCATIONS = {
    "empty": 0,
    "empty_strided": 0,
    "empty_permuted": 0,
    "empty_like": 1,
    "new_empty": 1,
    "new_empty_strided": 1,
}
_SHAPED_LIKE = ("view_as", "reshape_as", "expand_as", "type_as", "to", "broadcast_tensors")
_REFUSED = (
    "set_",
    "resize_",
    "resize_as_",
    "detach_",
    "requires_grad_",
    "share_memory_",
    "rename_",
    "new_tensor",
    "from_file",
)
_IN_PLACE_OPERATORS = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__")
_KEEP_STATISTICS = re.compile(r"batch_norm|instance_norm")  # their schemas do not say that they write them
_FLAG_GROUPS = {
    "blas": r"mm|matmul|linear|dot|mv|einsum|addr|attention|transformer|conv|lstm|gru|rnn|linalg|inner|cdist|^cov|grid",
    "cudnn": r"conv|batch_norm|instance_norm|lstm|gru|rnn|grid|ctc",
    "attention": r"attention|transformer",
    "linalg": r"linalg|cholesky|solve|inverse|^lu|qr|svd|det",
}


def is_query(name: str, tensors: int) -> bool:
    """A second tensor would be read on the host, as an integer."""
    return (name in _QUERIES and tensors <= 1) or name in _QUERIES_OF_TWO


def why_refused(namespace: str, name: str) -> str | None:
    if "c10d" in namespace or namespace == "symm_mem":
        return f"it calls the collective {name}"
    return f"it calls {name}, which cannot be replayed" if namespace == "aten" and name in _REFUSED else None


def needs_no_step(name: str, tensors: int, allocates: bool) -> bool:
    """For a call that writes none of its arguments. With more tensors than it works on, it reads one on the host."""
    if allocates:
        return _ALLOCATIONS.get(name) == tensors
    return name not in CHECKS and (tensors == 1 or name in _SHAPED_LIKE)


def written_by(namespace: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that may be written. Nothing holds a custom operator to its schema."""
    if namespace != "aten" or internals.writes_later_arguments(name):
        return [args, kwargs]
    if _KEEP_STATISTICS.search(name):
        return [value for value in (*args, *kwargs.values()) if getattr(value, "ndim", 0) == 1]
    in_place = _IN_PLACE_OPERATORS.fullmatch(name) or (name.endswith("_") and not name.endswith("__"))
    first = [args[0] if args else kwargs] if in_place else []
    return first + [
        value for key, value in kwargs.items() if key in internals.output_keywords(name) and value is not None
    ]


@functools.cache
def flag_groups(namespace: str, name: str) -> frozenset[str]:
    """The groups of torch's flags that may decide which kernels the operator runs."""
    return frozenset(
        ["any", *(group for group, words in _FLAG_GROUPS.items() if namespace != "aten" or re.search(words, name))]
    )
