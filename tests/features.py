"""What stock Triton can do, by version and vendor, where only the tests need to know."""

import pytest

from fastlaunch.gpu import presence
from fastlaunch.triton_backend.versions import INSTALLED

HAS_IM2COL = HAS_DESCRIPTORS_IN_TUPLES = HAS_STAR_PARAMETERS = UNLOADS_MODULES = INSTALLED >= (3, 8)

COMPILES_FOR_GFX1250 = ["cluster"] * (INSTALLED >= (3, 7)) + ["tdm"] * (INSTALLED >= (3, 8))

ON_HIP = presence.is_amd()
LOAD = "hipModuleLoadDataEx" if ON_HIP else "cuModuleLoadData"
UNLOAD = "hipModuleUnload" if ON_HIP else "cuModuleUnload"
POINTER_QUERY = "hipPointerGetAttribute" if ON_HIP else "cuPointerGetAttribute"


def on_nvidia(*values):
    """Parameters of a test that are skipped with --hip."""
    return [pytest.param(value, marks=pytest.mark.nvidia) for value in values]
