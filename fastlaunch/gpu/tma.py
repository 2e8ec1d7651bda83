"""The fixed part of a tensor map, from what Triton's compiler says about a descriptor."""

import re
from collections.abc import Mapping
from typing import Any

from fastlaunch._launch import DescriptorLayout

# The device numbers three float types differently from the driver.
_DRIVER_ELEMENT_TYPE = {8: 10, 9: 8, 10: 9}
_LAST_DRIVER_WITH_SMALL_TENSOR_FAULT = 13010


def needs_small_tensor_fix() -> bool:
    from fastlaunch.gpu import api  # imports cuda-python, which the rest of this module does without

    return api.version() <= _LAST_DRIVER_WITH_SMALL_TENSOR_FAULT


def rank_of(declared: str) -> int:
    """`declared` is like `tensordesc<fp16[64, 32]>`. An im2col descriptor states the rank of its tensor apart."""
    if stated := re.search(r",input_rank=(\d+)", declared):
        return int(stated[1])
    return declared.partition("[")[2].partition("]")[0].count(",") + 1


def template(declared: str, metadata: Mapping[str, Any] | None, **conventions: Any) -> DescriptorLayout:
    if metadata is None:
        return DescriptorLayout(rank_of(declared), **conventions)
    return DescriptorLayout(
        rank_of(declared),
        box=metadata["block_size"],
        element_type=_DRIVER_ELEMENT_TYPE.get(metadata["elem_type"], metadata["elem_type"]),
        element_size=metadata["elem_size"],
        swizzle=metadata["swizzle"],
        im2col=metadata.get("is_im2col", False),
        fp4_padded=metadata["fp4_padded"],
        **conventions,
    )
