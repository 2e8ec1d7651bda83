"""The cold half of a `CompiledKernel`'s launcher on AMD. Triton makes its own launcher and loads the kernel first."""

import re
from typing import Any

from triton.backends.amd.driver import HIPLauncher

from fastlaunch._launch import Launcher, LaunchSpec
from fastlaunch.triton_backend import launching, versions

_COOPERATIVE = [(2, (1,))]  # hipLaunchAttributeCooperative
# In the MessagePack note of a code object, each parameter has this key. The runtime supplies the hidden ones.
_PARAMETER = re.compile(rb"\xab\.value_kind[\xa0-\xbf](?!hidden_)")
_LAUNCH_INPUTS = ("launch", "arg_annotations", "kernel_signature")


class HipKernelLauncher(Launcher, HIPLauncher):
    """Takes the place of a `HIPLauncher`, and has all of its attributes."""

    def __init__(self, compiled: Any) -> None:
        stock, metadata = compiled._run, compiled.metadata
        _, layout, self.counters = launching.describe(compiled.src, metadata)
        self.name = metadata.name
        inputs = {name: getattr(stock, name, None) for name in _LAUNCH_INPUTS}
        self.__dict__.update(vars(stock), _layout=layout, _inputs=inputs, _warp_size=metadata.warp_size)
        self._wanted = len(_PARAMETER.findall(compiled.kernel))
        self.stock_launcher = stock

    def __setattr__(self, name: str, value: Any) -> None:
        """What a `LaunchSpec` cannot express is done by Triton's own `__call__`, on this object."""
        super().__setattr__(name, value)
        if name in getattr(self.stock_launcher, "__dict__", ()):
            setattr(self.stock_launcher, name, value)
            is_edited = any(getattr(self, key, None) is not first for key, first in self._inputs.items())
            self.reconsider(HIPLauncher.__call__ if is_edited else None)

    def make_spec(self, function: int, packed_metadata: tuple[int, int, int]) -> LaunchSpec:
        warps, ctas, shared = packed_metadata
        if self._wanted > (count := len(self._layout.sizes)):
            raise RuntimeError(
                f"{self.name}: the binary has {self._wanted} parameters, but its signature gives {count}"
            )
        if ctas > 1:
            raise ValueError(f"{self.name}: the kernel was compiled for one CTA, and is launched with {ctas}")
        block = (vars(self).get("warp_size", self._warp_size) * warps, 1, 1)
        attributes = _COOPERATIVE if self.launch_cooperative_grid else []
        hidden = launching.hidden_parameters(self, versions.HAS_GLOBAL_SCRATCH_ON_HIP)
        return LaunchSpec(self._layout, function, 0, block, shared, attributes, **hidden)

    __copy__ = launching.copy_launcher

    def __deepcopy__(self, memo: dict[int, Any]) -> "HipKernelLauncher":
        return self


def load(compiled: Any) -> Any:
    """Load a CompiledKernel, and return its `_run`. Clusters and TDM descriptors keep Triton's launcher."""
    with launching.loading:
        compiled._init_handles()
        is_ordinary = compiled.packed_metadata[1] == 1 and not getattr(compiled.metadata, "tensordesc_meta", None)
        if is_ordinary and launching.can_take_over(compiled, HIPLauncher):
            compiled._run = HipKernelLauncher(compiled)
        return compiled._run
