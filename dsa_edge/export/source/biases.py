"""Telling an untuned model's source by its biases, where no digest was recorded.

Export sets the bias of a projection that does not join the residual stream to the mean of the source's outputs. So
whatever the calibration text was, the bias lies in the span of that matrix's columns. These projections have more
outputs than inputs, so another matrix does not span it.
"""

import torch
from torch import Tensor

from dsa_edge.description.tensors import Tensors
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Network

MAX_MISFIT = 1e-3  # as a share of the bias. FP32 gives about 1e-7, and an export with TF32 products up to 3e-4
_SPARE_ROWS = 256  # that are used beyond the number of inputs


def bias_misfit(tensors: Tensors, source: Network) -> float:
    """Returns the largest share of any such bias that the source's matrix cannot give. Pruned ones are passed over."""
    misfits = []
    for layer in source.layers:
        for module in layer.blocks:
            for projection in module.projections:
                name = f"{module.block.prefix}.{projection.name}"
                linear = module.linears[projection.name]
                bias = torch.tensor(tensors[f"{name}.bias"])
                if projection.residual or len(bias) != projection.outputs:
                    continue
                if sizes := module.rescaled_outputs().get(projection.name):
                    bias = _unscaled(bias, linear(torch.tensor(tensors[f"{name}.mean"]).float()), sizes)
                misfits.append(_misfit(linear, bias))
    return max(misfits)


def _unscaled(bias: Tensor, estimate: Tensor, sizes: list[int]) -> Tensor:
    """Takes out the powers of two by which `within_fp16` may have scaled runs of outputs of these sizes."""
    parts = zip(bias.split(sizes), estimate.split(sizes), strict=True)
    return torch.cat([part * (like.norm() / part.norm()).log2().round().exp2().nan_to_num(1) for part, like in parts])


def _misfit(linear: Linear, bias: Tensor) -> float:
    outputs, inputs = linear.weight.shape
    if outputs <= inputs:
        return 0.0
    rows = torch.linspace(0, outputs - 1, min(outputs, inputs + _SPARE_ROWS)).round().long()
    product = bias if linear.bias is None else bias - linear.bias
    # Of a QR decomposition with the product as a last column, the last entry is the length of what the others leave.
    triangle = torch.linalg.qr(torch.column_stack([linear.weight[rows], product[rows]]).double(), mode="r").R
    left_per_row = triangle[-1, -1].abs() / (len(rows) - inputs) ** 0.5
    return float(left_per_row / bias.square().mean().sqrt().clamp_min(1e-30))
