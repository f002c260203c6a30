"""A projection's product, from a float matrix or from INT4 codes."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.description.weights import GROUP, INT8_LIMIT, ZERO_POINT, WeightFormat, dequantize
from dsa_edge.export.device import to_numpy

_WIDENED = 1 << 20  # weights; few enough to stay in the processor's cache


class Linear(nn.Module):
    """Computes weight @ (x - mean) + bias. A checkpoint's own projections have no mean."""

    weight: Tensor  # [outputs, inputs]
    mean: Tensor | None
    bias: Tensor | None

    def __init__(self, weight: Tensor | None, mean: Tensor | None = None, bias: Tensor | None = None) -> None:
        """Takes None as the `weight` of a subclass that derives it."""
        super().__init__()
        if weight is not None:
            self.register_buffer("weight", weight)
        self.register_buffer("mean", mean)
        self.register_buffer("bias", bias)

    def centre(self, x: Tensor) -> Tensor:
        return x if self.mean is None else x - self.mean

    def product(self, centred: Tensor) -> Tensor:
        return functional.linear(centred, self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(self.centre(x))


class Int8Linear(Linear):
    """A matrix in a quarter of the memory. A product widens only a few of its rows at a time."""

    def __init__(self, source: Linear) -> None:
        super().__init__(None, source.mean, source.bias)
        self._units = source.weight.abs().amax(dim=1).clamp_min(1e-30) / INT8_LIMIT
        levels = (source.weight / self._units[:, None]).round_().to(torch.int8)
        self._pieces = levels.split(max(1, _WIDENED // levels.shape[1]))

    def product(self, centred: Tensor) -> Tensor:
        y = torch.cat([functional.linear(centred, piece.float()) for piece in self._pieces], dim=-1) * self._units
        return y if self.bias is None else y + self.bias


class Scaled(nn.Module):
    """A tensor that is trained through the logarithm of a gain on each entry, so that no entry changes its sign."""

    start: Tensor

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.register_buffer("start", start)
        self.log_gain: nn.Parameter | None = None

    def unfreeze(self) -> nn.Parameter:
        if self.log_gain is None:
            self.log_gain = nn.Parameter(torch.zeros_like(self.start))
        return self.log_gain

    def forward(self) -> Tensor:
        return self.start if self.log_gain is None else self.start * self.log_gain.exp()


class PackedLinear(Linear):
    """The matrix `name` of a bundle. Its codes stay packed and frozen; all else can be trained.

    It keeps its float matrix between calls until `prepare_training`. After that, it unpacks the codes for each
    product and again for each gradient, so that a whole model in training takes little more than its packed bytes.

    A mean is trained through `shift`, which the bias makes up for. So it changes only what a dropped input stands for.
    """

    codes: Tensor
    mean: Tensor
    bias: Tensor
    _levels: Tensor
    _matrix: Tensor | None

    def __init__(self, tensors: Tensors, name: str, form: WeightFormat) -> None:
        super().__init__(None, torch.tensor(tensors[f"{name}.mean"]), torch.tensor(tensors[f"{name}.bias"]))
        self.format = form
        self._keeps_matrix = True
        self.register_buffer("codes", torch.tensor(tensors[f"{name}.codes"]))
        self.register_buffer("_levels", torch.tensor(_levels_by_byte()), persistent=False)
        self.register_buffer("_matrix", None, persistent=False)
        self.scales = Scaled(torch.as_tensor(form.unpack_scales(tensors, name)))
        saliency = tensors.get(f"{name}.saliency")  # an ungated head has none
        self.saliency = None if saliency is None else Scaled(torch.tensor(saliency))
        self.shift: nn.Parameter | None = None

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self._matrix is not None:
            return self._matrix
        scales: Tensor = self.scales()[:, None]
        if torch.compiler.is_compiling():  # the compiler fuses shifts with what follows; without it, a lookup is faster
            levels = ((self.codes[..., None] >> torch.arange(0, 32, 4, device=scales.device).int()) & 15) - ZERO_POINT
        else:
            levels = self._levels.index_select(0, self.codes.view(torch.uint8).flatten().int()).view(torch.float32)
        levels = levels.view(len(scales), GROUP, -1).to(scales.dtype)
        matrix = (levels * scales if scales.requires_grad else levels.mul_(scales)).flatten(0, 1).T
        if self._keeps_matrix:
            self._matrix = matrix
        return matrix

    def prepare_training(self) -> None:
        self._keeps_matrix = False
        self._matrix = None

    def unfreeze(self, kind: str) -> nn.Parameter:
        """Returns the parameter through which "scales", "saliency", "mean" or "bias" is trained."""
        if kind == "mean":
            self.shift = nn.Parameter(torch.zeros_like(self.mean)) if self.shift is None else self.shift
            return self.shift
        if kind == "bias":
            self.bias = self.bias if isinstance(self.bias, nn.Parameter) else nn.Parameter(self.bias)
            return self.bias
        scaled: Scaled = getattr(self, kind)
        return scaled.unfreeze()

    def centre(self, x: Tensor) -> Tensor:
        return x - (self.mean if self.shift is None else self.mean + self.shift)

    def product(self, centred: Tensor) -> Tensor:
        centred = centred if self.shift is None else centred + self.shift
        if self._keeps_matrix or not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return super().product(centred)
        y: Tensor = checkpoint(super().product, centred, use_reentrant=False, preserve_rng_state=False)
        return y

    def tensors(self) -> Tensors:
        """Returns its tensors as a bundle stores them, with trained scales rounded to the format."""
        parts = {"codes": self.codes, "mean": self.mean, "bias": self.bias}
        if self.shift is not None:
            parts |= {"mean": self.mean + self.shift, "bias": self.bias + self.weight @ self.shift}
        if self.saliency:
            parts["saliency"] = self.saliency()
        scales = self.format.pack_scales(to_numpy(self.scales()))
        return {name: to_numpy(tensor.clone()) for name, tensor in parts.items()} | scales


@cache
def _levels_by_byte() -> Array:
    """Returns the levels of each byte of codes: two float32, in one int64 for a quick lookup."""
    every_byte = np.arange(256, dtype=np.uint8).view(np.int32)
    levels: Array = dequantize(np.tile(every_byte, (GROUP, 1)), np.ones((1, 2 * 256)))[0]
    return levels.view(np.int64)
