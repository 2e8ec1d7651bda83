"""Kernels that are set up once and launched many times, with no change to Triton."""

from fastlaunch.prepared.base import Kernel
from fastlaunch.prepared.compiled import prepare
from fastlaunch.prepared.modules import Module, load, load_module
from fastlaunch.prepared.variables import Variable

__all__ = ["Kernel", "Module", "Variable", "load", "load_module", "prepare"]
