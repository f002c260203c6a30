"""The per-layer embeddings of a model's rows, from a checkpoint or from a bundle's tensors.

A checkpoint adds a table's row to a projection of the row's embedding. For a token both are fixed, so a bundle stores
their sum. An image's rows take the projection, which is part of the vision encoder, and the padding token's row.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.layer_embedding import LAYER_TABLE
from dsa_edge.description.tensors import Tensors, prefixed
from dsa_edge.description.vision import LAYER_INPUTS, VISION
from dsa_edge.description.weights import pack_table, unpack_levels
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.block import rms_norm
from dsa_edge.ops.step import layer_embeddings

_TOKENS = 2048  # that are packed at once


def projected(embedded: Tensor, matrix: Tensor, norm: Tensor, epsilon: float) -> Tensor:
    """Projects embeddings, and norms each layer's part of the result."""
    by_layer = functional.linear(embedded, matrix).to(embedded.dtype).unflatten(-1, (-1, len(norm)))
    return rms_norm(by_layer, norm, epsilon).flatten(-2)


@dataclass(frozen=True)
class SourceTable:
    rows: Tensor  # as the checkpoint's file has them, mapped on the CPU
    scale: float  # of those
    matrix: Tensor
    norm: Tensor
    padding: int  # the token
    epsilon: float

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """A token past the vocabulary stands for an image's row."""
        own = self.rows[tokens.where(tokens < len(self.rows), self.padding).cpu()].to(embedded)
        return projected(embedded, self.matrix, self.norm, self.epsilon).add_(own, alpha=self.scale)

    def packed(self, embedding: Tensor, architecture: Architecture) -> Tensors:
        """Returns the table as a bundle stores it."""
        rows, scales = (np.empty(spec.shape, spec.dtype) for spec in architecture.host_tensors().values())
        for tokens in torch.arange(len(rows)).split(_TOKENS):
            some = slice(int(tokens[0]), int(tokens[-1]) + 1)
            levels, units = pack_table(to_numpy(self(tokens, embedding[tokens]).view(-1, len(self.norm))))
            rows[some] = levels.reshape(len(tokens), -1)
            scales[some] = units.reshape(len(tokens), -1)
        return prefixed(LAYER_TABLE, {"rows": rows, "row_scales": scales})


@dataclass(frozen=True)
class PackedTable:
    tensors: Tensors
    architecture: Architecture

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        is_text = tokens < self.architecture.vocabulary
        found = layer_embeddings(self.tensors, to_numpy(tokens * is_text).ravel())
        of_text = torch.as_tensor(found).to(embedded).view(*tokens.shape, -1)
        return of_text if is_text.all() else of_text.where(is_text[..., None], self.of_image(embedded))

    def of_image(self, embedded: Tensor) -> Tensor:
        name = f"{VISION}.{LAYER_INPUTS}"
        matrix = unpack_levels(self.tensors[f"{name}.levels"], self.tensors[f"{name}.units"])
        parts = matrix, self.tensors[f"{name}.post_norm"], self.tensors[f"{name}.padding"]
        weight, norm, padding = (torch.tensor(part).to(embedded) for part in parts)
        return projected(embedded, weight, norm, self.architecture.norm_epsilon) + padding
