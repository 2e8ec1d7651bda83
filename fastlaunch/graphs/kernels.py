"""Fills and copies as Triton launches, so that every node of a graph is of one kind."""

from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 1024
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit(do_not_specialize=["bits"])
def _fill(out: tl.tensor, count: tl.int64, bits: tl.int64, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, bits.to(out.dtype.element_ty), mask=at < count)


@triton.jit
def _copy(out: tl.tensor, source: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at, mask=at < count), mask=at < count)


def can_write(tensor: Any) -> bool:
    """Whether its elements fill a stretch of memory once each, and mean what their bits say."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    plain = tensor.element_size() in _WORDS and not tensor.is_conj() and not tensor.is_neg()
    return bool(plain and tensor.permute(order).is_contiguous())


def _as_words(tensor: Any) -> Any:
    return triton.reinterpret(tensor, _WORDS[tensor.element_size()])


def fill(tensor: Any, value: Any) -> None:
    bits = torch.full((), value, dtype=tensor.dtype, device="cpu").view(_WORDS[tensor.element_size()]).item()
    _fill[(triton.cdiv(tensor.numel(), _BLOCK),)](_as_words(tensor), tensor.numel(), bits, _BLOCK)


def copy(out: Any, source: Any) -> None:
    _copy[(triton.cdiv(out.numel(), _BLOCK),)](_as_words(out), _as_words(source), out.numel(), _BLOCK)
