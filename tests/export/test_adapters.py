"""No weight is left out silently, by export or by the reference that `eval` compares with."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsa_edge import DsaEdgeError
from dsa_edge.bundle.manifest import Source
from dsa_edge.evaluate.reference import Reference
from dsa_edge.export.source.checkpoint import open_checkpoint
from tests.support.tiny import Listening

LORA = {"model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(4, 96)}
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


def add(folder, names):
    for path in (folder / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"peft_type": "LORA"}') if path.suffix == ".json" else save_file(LORA, path)


@pytest.fixture(params=["export", "reference"])
def read(request, checkpoint):
    architecture = open_checkpoint(str(checkpoint)).architecture
    if request.param == "export":
        return lambda model: open_checkpoint(str(model)).load()
    return lambda model: Reference(Source(model=str(model), revision=None), architecture)


@pytest.mark.parametrize("name", ["adapter_model.bin", "adapters.safetensors", "pytorch_lora_weights.safetensors"])
def test_an_adapter_that_is_not_pefts_is_refused(read, checkpoint_copy, name):
    add(checkpoint_copy, [name])
    with pytest.raises(DsaEdgeError, match=f"holds a LoRA.*{name}.*without PEFT's adapter_config.json"):
        read(checkpoint_copy)


@pytest.mark.parametrize(
    "config", [None, {"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}, {"rank": 8, "alpha": 0.1}]
)
def test_an_adapter_of_mlx_lm_is_to_be_fused(read, tmp_path, config):
    add(tmp_path, ["0000100_adapters.safetensors"])
    if config:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(DsaEdgeError, match=r"mlx-lm adapter.*`mlx_lm\.fuse ") as refused:
        read(tmp_path)
    assert "merge_and_unload" not in str(refused.value)


def test_an_adapter_is_refused_that_comes_with_the_weights_of_a_name(read, checkpoint_copy, hub):
    add(checkpoint_copy, ADAPTER[1:])
    with pytest.raises(DsaEdgeError, match="owner/checkpoint holds a LoRA"):
        read("owner/checkpoint")


@pytest.mark.parametrize("by_name", [False, True])
def test_an_adapter_in_a_subfolder_is_pointed_to(read, tmp_path, hub, by_name):
    add(tmp_path / "tuned", [f"robot/{name}" for name in ADAPTER])
    with pytest.raises(DsaEdgeError, match=r"adapter in a subfolder \(robot/"):
        read("owner/tuned" if by_name else tmp_path / "tuned")


def test_an_adapter_that_cannot_be_merged_spares_the_download(read, checkpoint_copy, hub):
    (checkpoint_copy / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    with pytest.raises(DsaEdgeError, match=r"peft_type = 'IA3'.*merge_and_unload"):
        read("owner/checkpoint")
    assert not (hub / "owner/checkpoint/model.safetensors").exists()


@pytest.mark.parametrize("model", ["{}/Tiny-GGUF", "{}/Tiny-GGUF/q4.gguf", "owner/Tiny-GGUF", "owner/Tiny-GGUF:Q4_K_M"])
@pytest.mark.parametrize("config", [None, '{"model_type": "llama"}'])
def test_gguf_is_refused_with_what_to_bring(read, tmp_path, hub, model, config):
    (tmp_path / "Tiny-GGUF").mkdir()
    (tmp_path / "Tiny-GGUF/q4.gguf").write_bytes(b"GGUF")
    if config:
        (tmp_path / "Tiny-GGUF/config.json").write_text(config)
    with pytest.raises(DsaEdgeError, match=r"GGUF format.*BF16 safetensors"):
        read(model.format(tmp_path))


def test_a_gguf_beside_the_checkpoint_does_no_harm(checkpoint_copy):
    (checkpoint_copy / "q4.gguf").write_bytes(b"GGUF")
    assert open_checkpoint(str(checkpoint_copy)).load().architecture.layers == 2


@pytest.mark.parametrize(
    ("name", "settings", "method"),
    [
        ("config.json", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "AWQ"),
        ("config.json", {"quantization_config": {"quant_method": "gptq"}, "model_type": "other"}, "GPTQ"),
        ("quantize_config.json", {"bits": 4}, "GPTQ"),
        ("quant_config.json", {"w_bit": 4}, "AWQ"),
    ],
)
def test_awq_and_gptq_are_refused_before_their_weights_download(read, checkpoint_copy, hub, name, settings, method):
    (checkpoint_copy / name).write_text(json.dumps(settings))
    with pytest.raises(DsaEdgeError, match=f"already quantized with {method}.*BF16 safetensors"):
        read("owner/checkpoint")
    assert not (hub / "owner/checkpoint/model.safetensors").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (LORA, "lora_A.*merge_and_unload"),
        ({"v_head.weight": torch.ones(1, 96)}, "tensor v_head.weight"),
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
    ],
)
def test_a_tensor_too_many_or_too_few_is_refused(read, checkpoint_copy, changes, message):
    path = checkpoint_copy / "model.safetensors"
    save_file({name: t.clone() for name, t in (load_file(path) | changes).items() if t is not None}, path)
    with pytest.raises(DsaEdgeError, match=message):
        read(checkpoint_copy)


def shard(folder, *parts):
    names = [f"model-{number}.safetensors" for number in range(len(parts))]
    for name, part in zip(names, parts, strict=True):
        save_file(part, folder / name)
    index = {"metadata": {}, "weight_map": {key: n for n, part in zip(names, parts, strict=True) for key in part}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_weights_that_transformers_leaves_out_are_left_out_and_named(checkpoint_copy):
    tensors, progress = load_file(checkpoint_copy / "model.safetensors"), Listening()
    shard(checkpoint_copy, {name: 2 * tensor for name, tensor in tensors.items()})
    add(checkpoint_copy, ["flora.safetensors", "consolidated.safetensors", "step-500/adapter_config.json"])
    assert open_checkpoint(str(checkpoint_copy)).load(progress).norm.equal(tensors["model.norm.weight"])
    assert "leaves out flora.safetensors, model-0.safetensors, step-500/adapter_config.json," in progress.notes[0]


def test_a_tensor_in_two_shards_is_refused(checkpoint_copy):
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint_copy / "model.safetensors").items()}
    (checkpoint_copy / "model.safetensors").unlink()
    shard(checkpoint_copy, tensors, {"model.norm.weight": torch.ones(96)})
    with pytest.raises(DsaEdgeError, match=r"model\.norm\.weight is in both"):
        open_checkpoint(str(checkpoint_copy)).load()
