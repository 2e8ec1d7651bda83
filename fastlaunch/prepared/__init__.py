"""Kernels that are set up once and launched many times, with no change to Triton."""

from fastlaunch.prepared.base import Kernel
from fastlaunch.prepared.compiled import prepare
from fastlaunch.prepared.loaded import load

__all__ = ["Kernel", "load", "prepare"]
