"""How the recording driver answers each call. It refuses what the real driver is documented to refuse."""

import traceback
from typing import Any

from fastlaunch.testing.calls.base import Refusal, Result
from fastlaunch.testing.calls.capture_rules import CaptureRules
from fastlaunch.testing.calls.devices import Devices


class FakeCudaApi(CaptureRules, Devices):
    """Each method is the driver function of that name, and takes its arguments as 64-bit words."""

    def __call__(self, name: bytes, words: Any) -> int:
        function, driver = name.decode(), self.driver
        with driver.lock:
            driver.calls[function] += 1
            if function in driver.failures:
                status, after = driver.failures.pop(function)
                if after == 0:
                    return status
                driver.failures[function] = status, after - 1
        try:
            method = getattr(self, function)
            method(*words[: method.__code__.co_argcount - 1])
        except Refusal as refusal:
            return int(refusal.args[0])
        except BaseException:
            traceback.print_exc()
            return int(Result.CUDA_ERROR_UNKNOWN)
        return 0
