"""How the recording driver answers each call. It refuses what the real driver is documented to refuse."""

from fastlaunch.testing.calls.capture_rules import CaptureRules
from fastlaunch.testing.calls.devices import Devices


class FakeCudaApi(CaptureRules, Devices):
    """Each method is the driver function of that name, and takes its arguments as 64-bit words."""
