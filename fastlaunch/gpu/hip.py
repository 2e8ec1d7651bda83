"""The HIP runtime's functions for the core. Everything cold on AMD is left to Triton's own driver."""

import ctypes

from fastlaunch import _launch


def connect(path: str) -> None:
    """Finds the functions as Triton does, in the library that Triton has loaded."""
    library, version = ctypes.CDLL(path), ctypes.c_int()
    library.hipDriverGetVersion(ctypes.byref(version))

    def address_of(name: str) -> int:
        address, found, flags = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint64(0)
        status = library.hipGetProcAddress(name.encode(), ctypes.byref(address), version, flags, ctypes.byref(found))
        if status or not address.value:
            raise RuntimeError(f"the HIP runtime has no {name}")
        return address.value

    describe = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(address_of("hipGetErrorString"))

    def error(status: int, what: str) -> RuntimeError:
        """The start of the message is Triton's, to the letter, because programs look for it."""
        text = (describe(status) or b"unknown error").decode()
        return RuntimeError(f"Triton Error [HIP]:  Code: {status}, Messsage: {text}: {what}")

    _launch.connect_hip(address_of, error)
