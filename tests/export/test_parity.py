"""Export fails where its FP32 model is not transformers'."""

import json
import shutil

import pytest
import transformers
from transformers.models.llama import modeling_llama

from dsa_edge import DsaEdgeError
from dsa_edge.export import pipeline
from dsa_edge.export.families import keys
from dsa_edge.export.source import parity
from dsa_edge.export.source.checkpoint import open_checkpoint
from tests.support.adapters import save_adapter
from tests.support.tiny import edit_json, save_checkpoint


def check(folder):
    opened = open_checkpoint(str(folder))
    parity.check_parity(opened, opened.load())


def test_a_key_that_only_transformers_knows_fails_the_export(checkpoint_copy, tmp_path, monkeypatch):
    """As a later release of transformers might, this one scales the FFN of layers after the first by a new key."""
    real = modeling_llama.LlamaDecoderLayer.__init__

    def with_gain(self, config, layer_idx):
        real(self, config, layer_idx)
        self.mlp.register_forward_hook(lambda _, __, y: y * getattr(config, "depth_gain", 1) ** layer_idx)

    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "__init__", with_gain)
    edit_json(checkpoint_copy / "config.json", label="harmless")
    check(checkpoint_copy)
    edit_json(checkpoint_copy / "config.json", depth_gain=1.02)
    save_adapter(checkpoint_copy, tmp_path / "adapter", vocabulary=264, modules_to_save=["embed_tokens"])
    for model in (checkpoint_copy, tmp_path / "adapter"):
        with pytest.raises(DsaEdgeError, match=r"their logits differ by .* does not know label, depth_gain"):
            pipeline.export(str(model), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    edit_json(checkpoint_copy / "config.json", depth_gain=1)
    check(tmp_path / "adapter")


@pytest.mark.parametrize(("key", "value"), [("hidden_activation", "relu"), ("final_logit_softcapping", 5.0)])
def test_it_catches_what_the_list_of_keys_would_miss(tmp_path, monkeypatch, key, value):
    save_checkpoint(tmp_path, family="gemma3_text", **{key: value})
    monkeypatch.setattr(keys, "changes_arithmetic", lambda *_: [])
    with pytest.raises(DsaEdgeError, match="their logits differ"):
        check(tmp_path)


def test_only_the_first_layers_of_each_kind_run_and_one_at_a_time(tmp_path, monkeypatch):
    save_checkpoint(tmp_path, family="smollm3", pad_token_id=258, num_hidden_layers=13, intermediate_size=32)
    layers, ran = [], []
    kind = transformers.models.smollm3.modeling_smollm3.SmolLM3DecoderLayer
    forward = kind.forward

    def watched(self, *arguments, **options):
        layers.append(self)
        ran.append([layer.self_attn.layer_idx for layer in layers if not layer.mlp.up_proj.weight.is_meta])
        return forward(self, *arguments, **options)

    monkeypatch.setattr(kind, "forward", watched)
    check(tmp_path)
    assert ran == [[0], [1], [3], [7]]


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_vision_encoder_is_compared_too(export_seeing, family, tmp_path, monkeypatch):
    folder = shutil.copytree(
        open_checkpoint(export_seeing(family)[0].manifest.source.model).files.checkpoint, tmp_path / "m"
    )
    encoder = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=encoder | {"hidden_act": "relu"})
    monkeypatch.setattr("dsa_edge.export.families.vision.EncoderSizes.activations", ("relu",))
    with pytest.raises(DsaEdgeError, match="their image features differ"):
        check(folder)


def test_a_config_that_transformers_refuses_is_named_unless_only_a_label_is_at_fault(checkpoint_copy):
    edit_json(checkpoint_copy / "config.json", pad_token_id=999, use_cache=None, return_dict=False, dtype="auto")
    check(checkpoint_copy)
    edit_json(checkpoint_copy / "config.json", attention_dropout="none")
    with pytest.raises(DsaEdgeError, match=r"transformers .* cannot run"):
        check(checkpoint_copy)
