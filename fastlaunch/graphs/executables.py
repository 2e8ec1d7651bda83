"""The CUDA graphs of one `graph`, and the workspace that they share on each stream."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fastlaunch import _launch
from fastlaunch._launch import Executable
from fastlaunch.gpu import device, release
from fastlaunch.graphs import gate, placement, workspace
from fastlaunch.graphs.build import Builder
from fastlaunch.graphs.reasons import Refusal, describe_error
from fastlaunch.graphs.recorder import Recording

_MOST_STREAMS = 16
_MOST_PER_RECORDING = 64
_PER_THREAD_STREAM = 2  # one handle for the streams of all threads
_LEAST_SIZE, _GROWTH = 2 << 20, 1.25


class Executables:
    def __init__(self) -> None:
        gate.put_up()
        self._workspaces: weakref.WeakValueDictionary[tuple[int, int], workspace.Workspace] = (
            weakref.WeakValueDictionary()
        )
        self._recordings: weakref.WeakSet[Recording] = weakref.WeakSet()

    def build(
        self, recording: Recording, inputs: Sequence[Any], addresses: Sequence[int], stream: int, at_any_cost: bool
    ) -> Executable:
        """For a call that fits the recording, and none of its executables. Raises Refusal."""
        for other in recording.executables[:1]:
            moved = (index for index, address in other.fixed.items() if addresses[index] != address)
            recording.moving |= {recording.memory.inputs[index] for index in moved}
        try:
            builder = Builder(recording, placement.place(recording, at_any_cost), inputs, addresses)
            built = builder.build(self._workspace_for(recording, stream, builder.peak_bytes()))
        except torch.OutOfMemoryError:
            raise Refusal("there is not enough GPU memory for its graph") from None
        except RuntimeError as error:
            raise Refusal(f"building its graph failed with {describe_error(error)}") from None
        by_use = sorted(recording.executables, key=lambda executable: -executable.used_at)
        recording.executables = [built, *by_use[: _MOST_PER_RECORDING - 1]]
        self._recordings.add(recording)
        return built

    def _workspace_for(self, recording: Recording, stream: int, size: int) -> workspace.Workspace:
        """A pool's blocks cannot be joined. So a much larger graph gets a new one, and the others move there."""
        key = _launch.get_device(), stream
        found = self._workspaces.get(key)
        if stream == _PER_THREAD_STREAM or (found is None and len(self._workspaces) >= _MOST_STREAMS):
            raise Refusal(f"it is called on more than {_MOST_STREAMS} streams, or on a per-thread default stream")
        if found is not None and size <= found.size:
            return found
        for other in list(self._recordings):
            other.executables = [built for built in other.executables if not built.owned or built.owned[0] is not found]
        made = self._workspaces[key] = workspace.new_workspace(
            recording.device, *key, int(_GROWTH * max(size, _LEAST_SIZE))
        )
        return made

    def give_back(self) -> None:
        """Return the memory of the executables that have been dropped to the driver, if that is safe now."""
        release.flush()
        if torch.cuda.is_initialized() and not device.is_capturing(_launch.get_stream()):
            torch.cuda.empty_cache()
