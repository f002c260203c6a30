"""Tiny random checkpoints, which go through the real export in seconds."""

import json
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

from dsa_edge.export.pipeline import export
from dsa_edge.files import RECIPES
from dsa_edge.progress import Progress

TEMPLATE = (
    "{% for m in messages %}<|s|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|s|>assistant\n{% endif %}"
)
RECIPE = """\
calibration: {window: 64, windows: 24, held_out: 2, gradient_windows: 2}
recovery_steps: 10
cache: int8
router: {length: 128, steps: 30}
"""
TEXT = RECIPES / "calibration.txt"


class Listening(Progress):
    """Keeps the notes, and in `events` the stages too. Interrupts the export at the second layer of a stage."""

    def __init__(self, stop_at=None):
        self.stop_at, self.notes, self.events = stop_at, [], []

    def track(self, items, label):
        self.events.append(label)
        for index, item in enumerate(items):
            if (label, index) == (self.stop_at, 1):
                raise KeyboardInterrupt
            yield item

    def note(self, message):
        self.notes.append(message)
        self.events.append(message)


def byte_tokenizer():
    """One token for each byte, so that most characters beyond ASCII span several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|s|>", "<|e|>"])
    return tokenizer


def put_on_grid(name, weight, int4, bits=4):
    """Gives a matrix values that 4 or 6 bits, or else INT8, hold exactly. A vector gets random ones."""
    if name.endswith("bias"):
        weight.normal_(0, 0.3)
    elif weight.ndim == 1:
        weight.uniform_(0.7, 1.3)
    elif int4:
        levels = torch.randint(-7, 8, (weight.numel() // 32, 32))
        levels[range(len(levels)), torch.randint(32, (len(levels),))] = -8
        if bits == 6:
            levels = levels + (torch.randint(4, levels.shape) * (levels > -8) - 1.5) / 4
        scales = torch.randint(12, 28, (len(levels), 1)) * (2 * torch.randint(2, (len(levels), 1)) - 1)
        weight.copy_((levels * scales / 1024).view_as(weight))
    else:
        rows = weight.flatten(1)
        weight.copy_(
            ((rows / rows.abs().amax(dim=1, keepdim=True).clamp_min(1e-9) * 127).round() / 512).view_as(weight)
        )


def finish_gemma_4(model, on_grid):
    """Gives its buffers values that matter. With `on_grid`, INT8 holds each token's per-layer embeddings exactly."""
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_scale")):
            buffer.uniform_(0.4, 1.1)
        elif name.endswith(("put_min", "put_max", "std_bias")):
            buffer.uniform_(1, 3).mul_(-1 if name.endswith("min") else 1)
    text = getattr(model.model, "language_model", model.model)
    if on_grid and getattr(text, "hidden_size_per_layer_input", 0):
        table, width = text.embed_tokens_per_layer.weight, text.hidden_size_per_layer_input
        sums = torch.randn(table.numel() // width, width)
        put_on_grid("sums", sums, int4=False)
        projected = text.project_per_layer_inputs(text.embed_tokens(torch.arange(len(table))))
        table.copy_((8 * sums.view_as(table) - projected.flatten(1)) / width**0.5)


def save_checkpoint(folder, on_grid=0, dtype=torch.float32, shard_size="1GB", family="llama", edit=None, **changes):
    """With `on_grid`, so many bits and INT8 hold each weight exactly. `edit` changes the layers. Returns the model."""
    settings = {
        "hidden_size": 96,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": 259,
        "max_position_embeddings": 640,
        "initializer_range": 0.09,
        "tie_word_embeddings": True,
        "bos_token_id": 256,
        "eos_token_id": 257,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings | changes)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if on_grid or weight.ndim == 1:
                put_on_grid(name, weight, "layers" in name and (weight.ndim == 2 or "experts" in name), on_grid)
        finish_gemma_4(model, bool(on_grid))
        if edit:
            edit(model.model.layers)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|e|>", "chat_template": TEMPLATE}))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def export_tiny(folder, **changes):
    with tempfile.TemporaryDirectory() as scratch:
        save_checkpoint(Path(scratch), **changes)
        Path(scratch, "tiny.yaml").write_text(RECIPE)
        export(scratch, folder, f"{scratch}/tiny.yaml")


if __name__ == "__main__":
    export_tiny(Path(sys.argv[1]))
