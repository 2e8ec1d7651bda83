"""What stock Triton can do, by version, where only the tests need to know."""

from fastlaunch.triton_backend.versions import INSTALLED

HAS_IM2COL = HAS_DESCRIPTORS_IN_TUPLES = HAS_STAR_PARAMETERS = UNLOADS_MODULES = INSTALLED >= (3, 8)
