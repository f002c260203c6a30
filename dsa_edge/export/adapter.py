"""`adapter add`: from a PEFT LoRA to the factors that a bundle's projections take at run time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.bundle.adapters import save_adapter
from dsa_edge.bundle.manifest import Source
from dsa_edge.bundle.store import Bundle
from dsa_edge.checkpoint_weights import weights_digest
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.blocks.experts import Experts
from dsa_edge.description.tensors import Array, round_up
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import computing, to_numpy
from dsa_edge.export.source.assembly import BlockReader
from dsa_edge.export.source.checkpoint import Checkpoint, TensorReader, open_checkpoint
from dsa_edge.export.source.origin import check_source
from dsa_edge.hub import ModelFiles
from dsa_edge.lora.merge import NeedsMergingError
from dsa_edge.ops.adapter import MAX_RANK, RANKS, Factors, Packed, pack
from dsa_edge.ops.low_rank import adapter_targets
from dsa_edge.ops.mapping import in_memory
from dsa_edge.progress import SILENT, Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_PROBE = [
    {"role": "user", "content": "Where is dock 12?"},
    {"role": "assistant", "content": "Behind you."},
    {"role": "user", "content": "Go there."},
]


def add_adapter(bundle: Bundle, name: str, model: str, base: str | None = None, progress: Progress = SILENT) -> None:
    """Stores the adapter in the folder or repository `model`. `base` replaces the base that it names."""
    checkpoint = open_checkpoint(model, base=Source(model=base, revision=None) if base else None)
    if not (checkpoint.adapter and checkpoint.source.base):
        raise DsaEdgeError(f"{model} is a whole model, and not a PEFT adapter. Give it to `dsa-edge export`.")
    try:
        factors = checkpoint.adapter.factors()
        digest = _check_base(bundle, checkpoint, checkpoint.source.base)
        _check_text(bundle, checkpoint)
        with computing(SILENT):
            packed = _Converter(bundle, checkpoint, factors).convert(progress)
    except NeedsMergingError as error:
        command = f"dsa-edge export {model}{f' --base {base}' if base else ''} -o NEW"
        raise DsaEdgeError(
            f"{model} cannot be applied at run time, since {error}. Merge it into a bundle of its own: `{command}`."
        ) from None
    if not packed:
        raise DsaEdgeError(f"{model} changes nothing, since its lora_B matrices are all zeros. Was it trained?")
    save_adapter(bundle, name, Path(checkpoint.source.model).name, digest, packed)


def _check_base(bundle: Bundle, checkpoint: Checkpoint, base: Source) -> str:
    """Refuses an adapter whose base is not the bundle's source. Returns the digest of those weights."""
    source = bundle.manifest.source
    if source.base:
        raise NeedsMergingError(f"this bundle already has the adapter {source.model} merged into its weights")
    digest = weights_digest(ModelFiles(base, checkpoint.files.checkpoint))
    if source.sha256 is None:
        check_source(bundle, base.model)
    elif digest != source.sha256:
        raise DsaEdgeError(
            f"The adapter was made for {base.model}, whose weights are not those of this bundle's source, "
            f"{source.model}. Add it to a bundle of its own base. If it names the wrong one, give --base."
        )
    return digest


def _check_text(bundle: Bundle, checkpoint: Checkpoint) -> None:
    """Refuses an adapter whose own tokenizer or template would write a conversation in other tokens."""
    ours = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    theirs = Tokenizer(checkpoint.text, checkpoint.template_tokens)
    if theirs.has_template and not (ours.has_template and ours.encode_chat(_PROBE) == theirs.encode_chat(_PROBE)):
        raise NeedsMergingError("its chat template or its tokenizer differs from the bundle's")


class _Converter:
    """Reads each lora_B as export reads the matrix that it belongs to, so that it gets the same folds."""

    def __init__(self, bundle: Bundle, checkpoint: Checkpoint, factors: dict[str, tuple[Tensor, Tensor]]) -> None:
        self._bundle = bundle
        self._checkpoint = checkpoint
        self._left = dict(factors)
        self._targets = adapter_targets(bundle.graph.decoder)
        self._source = TensorReader(checkpoint.weights_folder(), None, checkpoint.config)

    def convert(self, progress: Progress) -> dict[str, Packed]:
        packed = {}
        for block in progress.track(self._checkpoint.architecture.blocks, "Converting the adapter"):
            for node, (down, up) in self._of_block(block):
                if self._targets[node] != (down.shape[1], len(up)):
                    raise NeedsMergingError(f"it changes {node}, which this bundle has pruned")
                if len(down) > MAX_RANK:
                    raise NeedsMergingError(f"the ranks of {node} add up to {len(down):,}, and the most is {MAX_RANK}")
                if up.any():
                    packed[node] = pack(_in_fp16(node, down, up))
        if self._left:
            raise NeedsMergingError(f"it changes {min(self._left)}, which is not a projection that every token takes")
        return packed

    def _of_block(self, block: Block) -> Iterator[tuple[str, Factors]]:
        config = self._checkpoint.config
        modules = config.modules_of(block)
        gains = None
        if isinstance(block, Experts):
            return
        for projection in block.projections:
            if joined := self._joined(block, modules[projection.name], projection.inputs):
                up = BlockReader(config, joined.take, block).read(projection, "weight", len(joined.down))
                factors = Factors(to_numpy(joined.down), to_numpy(up))
                if isinstance(block, Attention):
                    gains = self._fp16_gains(block) if gains is None else gains
                    factor = 1 / gains[2] if projection.residual else np.repeat(gains, block.qkv_sizes)[:, None]
                    factors = factors._replace(up=factors.up * factor)
                yield f"{block.prefix}.{projection.name}", factors
        node = f"{block.prefix}.{block.kind}"
        if node in self._targets and (joined := self._joined(block, modules[block.kind], block.hidden)):
            (gates,) = (spec for key, spec in block.own_tensors().items() if key == f"{block.kind}.gates")
            shape = gates.shape[0] // len(joined.modules), len(joined.down)
            up = torch.cat([joined.take(f"{module}.weight", shape) for module in joined.modules])
            up = functional.pad(up, (0, 0, 0, self._targets[node].outputs - len(up)))
            yield node, Factors(to_numpy(joined.down), to_numpy(up))

    def _joined(self, block: Block, names: str | tuple[str, ...], inputs: int) -> "_Joined | None":
        modules = [f"model.layers.{block.layer}.{name}" for name in ([names] if isinstance(names, str) else names)]
        factors = {module: self._left.pop(module) for module in modules if module in self._left}
        return _Joined(modules, factors, inputs) if factors else None

    def _fp16_gains(self, block: Attention) -> Array:
        """Finds the powers of two by which export's `within_fp16` scaled each run of the outputs of `qkv`."""
        gains = np.ones(len(block.qkv_sizes), np.float32)
        qkv = block.projections[0]
        source = BlockReader(self._checkpoint.config, self._source.take, block).read(qkv, "weight", qkv.inputs)
        runs = np.cumsum([0, *block.qkv_sizes])
        stored = self._stored_matrix(f"{block.prefix}.{qkv.name}")
        for index, (start, end) in enumerate(pairwise(runs)):
            if length := float(source[start:end].norm()):
                gains[index] = np.exp2(np.round(np.log2(np.linalg.norm(stored[:, start:end]) / length)))
        return gains

    def _stored_matrix(self, name: str) -> Array:
        weights = self._bundle.graph.weights
        projection = self._bundle.manifest.architecture.projections[name]
        stored = {key: in_memory(array) for key, array in weights.items() if key.startswith(f"{name}.")}
        return projection.format.matrix(stored, name)


class _Joined:
    """The factors of the checkpoint's matrices that make one projection. Each has a run of whole tiles of ranks."""

    def __init__(self, modules: Sequence[str], factors: dict[str, tuple[Tensor, Tensor]], inputs: int) -> None:
        self.modules = modules
        self._ups = {}
        downs = []
        start = 0
        for module, (down, up) in factors.items():
            if down.shape[1] != inputs:
                raise _misfit(module)
            downs.append(functional.pad(down, (0, 0, 0, round_up(len(down), RANKS) - len(down))))
            self._ups[f"{module}.weight"] = start, up
            start += len(downs[-1])
        self.down = torch.cat(downs)

    def take(self, name: str, shape: tuple[int, ...], /, mapped: bool = False) -> Tensor:
        """Returns a matrix's `up`, with a column for each rank of `down`."""
        whole = torch.zeros(shape)
        if name in self._ups:
            start, up = self._ups[name]
            if len(up) != shape[0]:
                raise _misfit(name)
            whole[:, start : start + up.shape[1]] = up
        return whole


def _misfit(module: str) -> DsaEdgeError:
    return DsaEdgeError(
        f"The adapter's {module} has other sizes than its base's. Check that it was trained on that base."
    )


def _in_fp16(node: str, down: Array, up: Array) -> Factors:
    """Rounds factors, once a power of two has brought each rank's row and column to the same size."""
    rows = np.abs(down).max(axis=1).clip(1e-30)
    columns = np.abs(up).max(axis=0).clip(1e-30)
    if (rows * columns).max() > 1e9:
        raise DsaEdgeError(f"The adapter's values for {node} are huge. Use an earlier step of its training.")
    shifts = np.exp2(np.round(np.log2(columns.astype(np.float64) / rows) / 2))
    return Factors((down * shifts[:, None]).astype(np.float16), (up / shifts).astype(np.float16))
