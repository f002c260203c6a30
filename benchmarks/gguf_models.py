"""A GGUF file as a model of transformers', in FP32, and the bytes that a token reads from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFReader, dequantize
from transformers import AutoModelForCausalLM

from dsa_edge.description.tensors import Array

_GRANITE_LAYER = {
    "self_attn.q_proj.weight": ["attn_q"],
    "self_attn.k_proj.weight": ["attn_k"],
    "self_attn.v_proj.weight": ["attn_v"],
    "self_attn.o_proj.weight": ["attn_output"],
    "block_sparse_moe.experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "block_sparse_moe.experts.down_proj": ["ffn_down_exps"],
}


def gguf_bytes(path: Path) -> int:
    """Counts every tensor, except an embedding that is not also the head, and the experts that are not chosen."""
    reader = GGUFReader(path)
    counts = {name.rpartition(".")[2]: field for name, field in reader.fields.items()}
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in reader.tensors}
    for name in filter(lambda name: "_exps" in name, sizes):
        sizes[name] = sizes[name] * counts["expert_used_count"].contents() // counts["expert_count"].contents()
    return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)


def gguf_logits(path: Path, checkpoint: Path) -> Callable[[list[int]], Array]:
    reader = GGUFReader(path)
    if reader.fields["general.architecture"].contents() == "granitemoe":
        model = _granite_mixture(reader, checkpoint)
    else:
        model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0].numpy())


@torch.no_grad()
def _granite_mixture(reader: GGUFReader, checkpoint: Path) -> Any:
    """Puts the file's rounded matrices into the checkpoint's model, since transformers reads no such file."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    stored = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    head_size = model.config.hidden_size // model.config.num_attention_heads

    def read(name: str) -> torch.Tensor:
        matrix = torch.tensor(dequantize(stored[name].data, stored[name].tensor_type))
        if name.endswith(("attn_q", "attn_k")):  # llama.cpp keeps the two channels of each RoPE pair side by side
            matrix = matrix.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return matrix

    model.get_input_embeddings().weight.copy_(read("token_embd"))
    for index, layer in enumerate(model.model.layers):
        for name, parts in _GRANITE_LAYER.items():
            layer.get_parameter(name).copy_(torch.cat([read(f"blk.{index}.{part}") for part in parts], dim=-2))
    return model
