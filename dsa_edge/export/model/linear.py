"""A projection's product, from a float matrix or from a bundle's codes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dsa_edge.description.tensors import Tensors
from dsa_edge.description.weights import GROUP, INT8_LIMIT, WeightFormat
from dsa_edge.export.device import to_numpy

_WIDENED = 1 << 20  # weights; few enough to stay in the processor's cache
_FEW_ROWS = 64
_BYTE_UNIT = 256 / 28  # a level of a weight in INT8 prefill, in its output's units of scale, as in tile_bytes.cuh


def rounded_rows(x: Tensor) -> Tensor:
    """Rounds each row to INT8, in which its largest value is 127."""
    units = x.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / INT8_LIMIT
    return (x / units).round_().mul_(units)


def rounded_weight(weight: Tensor, scales: Tensor) -> Tensor:
    """Rounds [..., outputs, inputs] to the INT8 of prefill, whose unit follows from each output's largest scale."""
    units = scales.abs().amax(dim=-2)[..., None] * (_BYTE_UNIT / INT8_LIMIT)
    return (weight / units).round_().mul_(units)


def linear_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `functional.linear`'s result. For a few rows, as in sampling, a CPU is faster with the matrix first."""
    if not x.is_cpu or x.numel() > _FEW_ROWS * x.shape[-1]:
        return functional.linear(x, weight, bias)
    y = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias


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

    def with_members(self, change: Callable[["Linear"], "Linear"]) -> "Linear":
        """Changes each product that it stands for. Those are several in a stack of experts."""
        return change(self)

    def centre(self, x: Tensor) -> Tensor:
        return x if self.mean is None else x - self.mean

    def product(self, centred: Tensor) -> Tensor:
        return linear_product(centred, self.weight, self.bias)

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

    def forward(self, some: slice = slice(None)) -> Tensor:
        """Returns the tensor, or `some` of its first axis."""
        return self.start[some] if self.log_gain is None else self.start[some] * self.log_gain[some].exp()


class PackedLinear(Linear):
    """The matrix `name` of a bundle. Its codes stay packed and frozen; all else can be trained.

    `centre` puts the inputs in their stored order, which `weight` has too. `spread` then repeats each input for each of
    its planes, and `planes_product` takes what the gate leaves of those.

    It keeps its float matrices between calls until `drop_matrices`. After that, it unpacks the codes for each
    product and again for each gradient, so that a whole model in training takes little more than its packed bytes.

    A mean is trained through `shift`, which the bias makes up for. So it changes only what a dropped input stands for.
    """

    codes: Tensor  # uint8 [rows, row bytes]: the planes, one after another
    order: Tensor | None
    mean: Tensor
    bias: Tensor
    _steps: Tensor  # this and the next are [groups of rows, 1, 1]
    _zeros: Tensor
    _by_byte: Tensor
    _planes: Tensor | None
    _matrix: Tensor | None

    def __init__(self, tensors: Tensors, name: str, form: WeightFormat) -> None:
        super().__init__(None, torch.tensor(tensors[f"{name}.mean"]), torch.tensor(tensors[f"{name}.bias"]))
        self.format = form
        self._keeps_matrix = True
        planes = form.packed_planes(tensors, name)
        self._sizes = [plane.shape[-2] for plane in planes]
        self._stored_rows = sum(self._sizes)
        self.register_buffer("codes", torch.tensor(np.concatenate(planes, axis=-2)))
        order = tensors.get(f"{name}.order")
        self.register_buffer("order", None if order is None else torch.tensor(order).long())
        by_group = np.repeat(form.planes[: len(planes)], np.array(self._sizes) // GROUP, axis=0)
        steps, zeros = torch.tensor(by_group, dtype=torch.float32)[..., None, None].unbind(dim=1)
        every_byte = form.unpack_plane(np.arange(256, dtype=np.uint8)[:, None])
        derived = {"_steps": steps, "_zeros": zeros, "_by_byte": torch.tensor(every_byte).float()}
        for key, tensor in (derived | {"_planes": None, "_matrix": None}).items():
            self.register_buffer(key, tensor, persistent=False)
        self.scales = Scaled(torch.as_tensor(form.unpack_scales(tensors, name)))
        saliency = tensors.get(f"{name}.saliency")  # an ungated head has none
        self.saliency = None if saliency is None else Scaled(torch.tensor(saliency))
        self.shift: nn.Parameter | None = None

    @property
    def planes(self) -> Tensor:
        """What each row of each plane adds to the outputs, as [rows, outputs]."""
        if self._planes is not None:
            return self._planes
        planes = self._unpacked(self.codes, self.scales())
        if self._keeps_matrix:
            self._planes = planes
        return planes

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if self._matrix is not None:
            return self._matrix
        matrix = self._joined(self.planes)
        if self._keeps_matrix:
            self._matrix = matrix
        return matrix

    def drop_matrices(self) -> None:
        self._keeps_matrix = False
        self._planes = None
        self._matrix = None

    def pad_planes(self) -> None:
        """Gives every input of a graded matrix a third plane, so that equal layers have equal shapes.

        A row that is added weighs nothing, and its negative saliency passes no threshold.
        """
        if not self.format.graded or not self.saliency:
            return
        inputs = len(self.mean)
        missing = 3 * inputs - len(self.codes)
        self._sizes = [inputs] * 3
        self.order = torch.arange(inputs, device=self.mean.device) if self.order is None else self.order
        self.codes = functional.pad(self.codes, (0, 0, 0, missing))
        self._steps = functional.pad(self._steps, (0, 0, 0, 0, 0, missing // GROUP))
        self._zeros = functional.pad(self._zeros, (0, 0, 0, 0, 0, missing // GROUP))
        self.saliency = Scaled(functional.pad(self.saliency(), (0, missing), value=-1))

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
        ordered = x if self.order is None else x.gather(-1, self.order.expand_as(x))
        return ordered - (self.mean if self.shift is None else self.mean + self.shift)

    def spread(self, centred: Tensor) -> Tensor:
        return torch.cat([centred[..., :size] for size in self._sizes], dim=-1) if self.format.graded else centred

    def product(self, centred: Tensor) -> Tensor:
        return self._unpacking(super().product, centred if self.shift is None else centred + self.shift)

    def int8_product(self, centred: Tensor) -> Tensor:
        """Returns the product as a GPU takes it for a prompt, with the rows and the weights rounded to INT8."""
        return functional.linear(rounded_rows(centred), rounded_weight(self.weight, self.scales()), self.bias)

    def planes_product(self, spread: Tensor) -> Tensor:
        spread = spread if self.shift is None else spread + self.spread(self.shift)
        return self._unpacking(lambda x: functional.linear(x, self.planes.T, self.bias), spread)

    def tensors(self) -> Tensors:
        """Returns what training can change as a bundle stores it, with the scales rounded to the format."""
        parts = {"mean": self.mean, "bias": self.bias}
        if self.shift is not None:
            parts = {"mean": self.mean + self.shift, "bias": self.bias + (self.weight @ self.shift[..., None])[..., 0]}
        if self.saliency:
            parts["saliency"] = self.saliency()[..., : self._stored_rows]
        scales = self.format.pack_scales(to_numpy(self.scales()))
        return {name: to_numpy(tensor.clone()) for name, tensor in parts.items()} | scales

    def _unpacked(self, codes: Tensor, scales: Tensor) -> Tensor:
        if codes.is_cpu and not torch.compiler.is_compiling():  # on a GPU, a lookup takes a whole block for each byte
            fields = self._by_byte.index_select(0, codes.flatten().int())
        else:
            bits = 8 // self._by_byte.shape[1]
            shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
            fields = (codes[..., None] >> shifts) & ((1 << bits) - 1)
        fields = fields.view(*codes.shape[:-2], len(self._steps), GROUP, -1)[..., : scales.shape[-1]]
        levels = fields.to(scales.dtype).sub_(self._zeros)
        scales = torch.cat([scales[..., : size // GROUP, None, :] for size in self._sizes], dim=-3) * self._steps
        return (levels * scales if scales.requires_grad else levels.mul_(scales)).flatten(-3, -2)

    def _joined(self, planes: Tensor) -> Tensor:
        matrix: Tensor
        matrix, *lower = planes.split(self._sizes, dim=-2)
        if lower:
            matrix = matrix.clone()
        for plane in lower:
            matrix[..., : plane.shape[-2], :] += plane
        return matrix.mT

    def _unpacking(self, product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Runs a product. In training, its gradient unpacks the codes again."""
        if self._keeps_matrix or not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return product(x)
        y: Tensor = checkpoint(product, x, use_reentrant=False, preserve_rng_state=False)
        return y
