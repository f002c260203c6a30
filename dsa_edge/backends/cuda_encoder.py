"""The vision encoder on a GPU: its operators' launchers in order, under the `cuda` and `tensorrt` back ends alike."""

from collections.abc import Callable

import numpy as np

from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.vision import Vision
from dsa_edge.ops.vision.frame_io import PATCHES, PIXELS, feature_names, frame_inputs


class CudaEncoder:
    """A frame of the largest size, as every tile is, runs as one captured graph."""

    def __init__(self, gpu: Gpu, base: int, plan: MemoryPlan, vision: Vision) -> None:
        self._gpu, self._base, self._plan, self._outputs = gpu, base, plan, feature_names(vision)
        self._largest: Callable[[], None] | None = None
        self.encode(
            frame_inputs(vision, np.zeros((vision.token_side, vision.token_side, 3), np.uint8))
        )  # loads kernels
        self._largest = gpu.capture(lambda: self._queue(plan.largest[PATCHES]))

    def encode(self, inputs: Tensors) -> list[Array]:
        patches, plan = len(inputs[PIXELS]), self._plan
        for name, array in inputs.items():
            self._gpu.upload(self._base + plan.offsets[name], array)
        if self._largest and patches == plan.largest[PATCHES]:
            self._largest()
        else:
            self._queue(patches)
        features: list[Array] = [np.empty(plan.shape(name, patches), np.float32) for name in self._outputs]
        for name, array in zip(self._outputs, features, strict=True):
            self._gpu.download(array, self._base + plan.offsets[name])
        self._gpu.synchronize()
        return features

    def _queue(self, patches: int) -> None:
        for launch in self._plan.encoder_launches(self._gpu, self._base, patches):
            self._gpu.launch(launch)
