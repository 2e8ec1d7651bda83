"""Memory and tensor maps."""

import hashlib

from fastlaunch.testing.calls.base import Calls, low, read, require, write


class Memory(Calls):
    cuMemFree = Calls._succeed
    cuMemsetD8Async = cuMemcpyAsync = Calls._succeed_in_context

    def cuMemAlloc(self, out: int) -> None:
        self._device()
        self._new(out)

    def cuPointerGetAttribute(self, out: int, _: int, address: int) -> None:
        self._device()
        seen_at = self.driver.device_address(address)
        require(seen_at is not None)
        write("Q", out, seen_at)

    def _encode(self, out: int, rank: int, address: int, extents: int, strides: int, *rest: object) -> None:
        """The address, a word of flags that are all set, and a digest of everything else."""
        require(1 <= rank <= 5 and out % 64 == 0 and address % 16 == 0)
        shape, steps = read(f"{rank}Q", extents), read(f"{rank - 1}Q", strides)
        require(all(1 <= extent <= 1 << 32 for extent in shape))
        require(all(step % 16 == 0 and step < 1 << 40 for step in steps))
        write("Qq112s", out, address, -1, hashlib.shake_128(repr((shape, steps, rest)).encode()).digest(112))

    def cuTensorMapEncodeTiled(
        self, out: int, kind: int, rank: int, address: int, extents: int, strides: int, box: int, steps: int,
        interleave: int, swizzle: int, promotion: int, fill: int,
    ) -> None:  # fmt: skip
        arrays = read(f"{low(rank)}I", box), read(f"{low(rank)}I", steps)
        require(all(1 <= size <= 256 for size in arrays[0]))
        modes = map(low, (kind, interleave, swizzle, promotion, fill))
        self._encode(out, low(rank), address, extents, strides, arrays, *modes)

    def cuTensorMapEncodeIm2col(
        self, out: int, kind: int, rank: int, address: int, extents: int, strides: int, lower: int, upper: int,
        channels: int, pixels: int, steps: int, interleave: int, swizzle: int, promotion: int, fill: int,
    ) -> None:  # fmt: skip
        require(low(rank) >= 3)
        arrays = read(f"{low(rank) - 2}i", lower), read(f"{low(rank) - 2}i", upper), read(f"{low(rank)}I", steps)
        modes = map(low, (kind, channels, pixels, interleave, swizzle, promotion, fill))
        self._encode(out, low(rank), address, extents, strides, arrays, *modes)
