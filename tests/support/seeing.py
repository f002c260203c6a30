"""Tiny random vision-language checkpoints, with their processors, and pictures to show them."""

import io
import json
import re
import struct
import zlib
from base64 import b64encode

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.families import GEMMA4, QWEN35, QWEN_EXPERTS, as_gemma_4_is_trained, as_qwen35_is_trained
from tests.support.tiny import byte_tokenizer, finish_gemma_4, put_on_grid

# As SmolVLM's own does, it takes a message's content only as a list of parts.
TEMPLATE = (
    "{% for m in messages %}<|s|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}PICTURE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|s|>assistant\n{% endif %}"
)
RECIPE = """\
calibration: {window: 96, windows: 3, held_out: 1, gradient_windows: 1}
bits: 4
pictures: 2
router: {length: 32, steps: 1}
"""
_TEXT = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 288, "max_position_embeddings": 640}
_TEXT |= {"initializer_range": 0.09, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
# Neither a head of 24, nor 80 neurons, nor a patch of 6 pixels is a size that the kernels take.
_ENCODER = {"hidden_size": 96, "intermediate_size": 80, "patch_size": 6, "initializer_range": 0.09}
_PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_TILE_MARKS = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]


def _smolvlm(kind):
    encoder = {**_ENCODER, "num_attention_heads": 4, "num_hidden_layers": 2, "image_size": 48}
    settings = {"text_config": {**_TEXT, "model_type": "llama"}, "vision_config": encoder, "scale_factor": 2}
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 144}, max_image_size={"longest_edge": 48}, **_PIXELS
    )
    return kind, settings, processor, "<image>", ["<image>", "<fake_token_around_image>", "<global-img>", *_TILE_MARKS]


def _qwen():
    encoder = {**_ENCODER, "num_heads": 4, "depth": 3, "out_hidden_size": 96, "num_position_embeddings": 25}
    rope = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [7, 5, 4], "mrope_interleaved": True}
    settings = {"text_config": {**_TEXT, "rope_parameters": rope}, "tie_word_embeddings": True}
    settings |= {"vision_config": {**encoder, "deepstack_visual_indexes": [0, 1]}}
    settings |= {"vision_start_token_id": 259, "vision_end_token_id": 260, "video_token_id": 261}
    areas = {"shortest_edge": 6 * 12**2, "longest_edge": 40 * 12**2}
    processor = transformers.Qwen2VLImageProcessorPil(size=areas, patch_size=6, **_PIXELS)
    marks = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    return "qwen3_vl", settings, processor, "<|vision_start|><|image_pad|><|vision_end|>", marks


def _qwen25():
    _, settings, *others = _qwen()
    settings["text_config"] |= {"num_attention_heads": 3, "head_dim": 32}
    settings["text_config"]["rope_parameters"].pop("mrope_interleaved")
    encoder = {**_ENCODER, "num_heads": 4, "depth": 3, "out_hidden_size": 96}
    settings["vision_config"] = encoder | {"window_size": 36, "fullatt_block_indexes": [1]}
    return "qwen2_5_vl", settings, *others


def _qwen35():
    _, settings, *others = _qwen()
    rope = settings["text_config"]["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    settings["text_config"] |= {key: value for key, value in QWEN35.items() if key != "family"}
    settings["text_config"]["rope_parameters"] = rope
    settings["vision_config"]["deepstack_visual_indexes"] = []
    return "qwen3_5", settings, *others


def _with_experts(kind, family, **more):
    _, settings, *others = family()
    settings["text_config"] |= QWEN_EXPERTS | more
    return kind, settings, *others


def _gemma4(**changes):
    text = _TEXT | {key: value for key, value in GEMMA4.items() if key != "family"}
    text |= {"vocab_size_per_layer_input": 288, **changes}
    encoder = {**_ENCODER, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24, "num_hidden_layers": 2}
    encoder |= {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 140}
    encoder |= {"use_clipped_linears": True, "standardize": True}
    settings = {"text_config": text, "vision_config": encoder, "boi_token_id": 259, "eoi_token_id": 260}
    processor = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    return "gemma4", settings, processor, "<|image|>", ["<|image|>", "<|image>", "<image|>"]


FAMILIES = {
    "idefics3": lambda: _smolvlm("idefics3"),
    "smolvlm": lambda: _smolvlm("smolvlm"),
    "qwen2_5_vl": _qwen25,
    "qwen3_vl": _qwen,
    "qwen3_5": _qwen35,
    "gemma4": _gemma4,
    "gemma4_bidirectional": lambda: _gemma4(use_bidirectional_attention="vision"),
    "qwen3_vl_moe": lambda: _with_experts("qwen3_vl_moe", _qwen),
    "qwen3_5_moe": lambda: _with_experts("qwen3_5_moe", _qwen35, shared_expert_intermediate_size=32),
}


def save_seeing(folder, family):
    """INT4 and INT8 hold every weight exactly. Returns the model and its image processor."""
    kind, settings, processor, mark, special = FAMILIES[family]()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, image_token_id=258, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_matrix = weight.ndim == 2 or "experts" in name
            put_on_grid(name, weight, int4=is_matrix and bool(re.search(r"(text|language)_model\.layers", name)))
            if weight.ndim == 5:  # export adds the weights for the two frames of a video
                weight[:, :, 1] = 0
                put_on_grid(name, weight, int4=False)
        finish_gemma_4(model, on_grid=True)
        if kind == "gemma4":
            as_gemma_4_is_trained(model.model.language_model.layers)
            as_gemma_4_is_trained(layers := model.model.vision_tower.encoder.layers)
            layers[1].pre_feedforward_layernorm.weight *= 2**8  # so that the neurons reach 100,000
            for bound in layers[1].mlp.buffers():
                bound *= torch.inf
        if kind.startswith("qwen3_5"):
            as_qwen35_is_trained(model.model.language_model.layers)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|e|>"}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE.replace("PICTURE", mark)}))
    return model, processor


def picture(width, height, seed=0):
    """Smooth enough that JPEG keeps it."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep_png(samples):
    """A PNG of [height, width, channels] samples in 16 bits, which Pillow writes only for grey."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows, 1)) + chunk(b"IEND", b"")


def data_url(data):
    return f"data:image/png;base64,{b64encode(data).decode()}"
