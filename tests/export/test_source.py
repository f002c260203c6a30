"""`tune` and `eval` take no other weights than those that a bundle was made from."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsa_edge import DsaEdgeError
from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.checkpoint_weights import weights_digest
from dsa_edge.evaluate import reference
from dsa_edge.evaluate.quality import measure_quality, text_windows
from dsa_edge.export import pipeline
from dsa_edge.export.source.checkpoint import open_checkpoint
from dsa_edge.export.source.origin import bias_misfit
from dsa_edge.ops.step import Sparsity
from tests.support.adapters import save_adapter
from tests.support.older import older_bundle
from tests.support.tiny import TEXT, Listening, edit_json, save_checkpoint

MATRIX = "model.layers.1.self_attn.v_proj.weight"


def digest(folder):
    return weights_digest(open_checkpoint(str(folder)).files)


def train(path, name, step):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name] += step * torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0))
    save_file(tensors, path, {"format": "pt"})


def refusals(command, bundle, *options):
    """What `tune` in place and `eval` say. Both must fail, and leave the bundle as it was."""
    before = open_bundle(bundle).id
    lines = ["tune", bundle, "-o", bundle, "--tokens", 64], ["eval", bundle, "--text", TEXT, "--windows", 1]
    results = [command(*words, *options) for words in lines]
    assert [result.exit_code for result in results] == [1, 1] and open_bundle(bundle).id == before
    return [result.stderr for result in results]


def test_the_digest_is_of_the_values_however_they_are_stored(tmp_path):
    model = save_checkpoint(tmp_path / "a", dtype=torch.bfloat16, shard_size="100KB")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("model*"))
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, tmp_path / "b/model.safetensors")
    assert digest(tmp_path / "a") == digest(tmp_path / "b")
    train(tmp_path / "b/model.safetensors", MATRIX, 1e-6)
    assert digest(tmp_path / "a") != digest(tmp_path / "b")


def test_the_digest_keeps_its_definition(checkpoint_copy):
    """Manifests store it."""
    save_file({"b": torch.arange(6.0).view(2, 3), "a": torch.ones(2).half()}, checkpoint_copy / "model.safetensors")
    adapter = checkpoint_copy.parent / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(checkpoint_copy)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    save_file({"base_model.model.b.lora_A.weight": torch.ones(2, 3)}, adapter / "adapter_model.safetensors")
    assert digest(checkpoint_copy)[:16] == "a0b112f78ab17c51"
    assert digest(adapter)[:16] == "17f73e650301cf5f"


def test_an_adapter_that_was_trained_again_or_rescaled_is_refused(command, checkpoint, quick_recipe, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(checkpoint, adapter)
    pipeline.export(str(adapter), tmp_path / "bundle", quick_recipe)
    exported = digest(adapter)
    edit_json(adapter / "adapter_config.json", lora_alpha=13)
    assert digest(adapter) != exported
    edit_json(adapter / "adapter_config.json", lora_alpha=12.0, lora_dropout=0.1)
    assert digest(adapter) == exported
    train(adapter / "adapter_model.safetensors", "base_model.model.model.layers.1.mlp.down_proj.lora_B.weight", 1e-3)
    assert all(
        "its weights differ from those that were exported" in said for said in refusals(command, tmp_path / "bundle")
    )


def test_another_fine_tune_or_another_rope_is_refused(command, bundle_copy, checkpoint_copy):
    edit_json(checkpoint_copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    with pytest.raises(DsaEdgeError, match="is not this bundle's source"):
        pipeline.tune(bundle_copy, bundle_copy, reference=str(checkpoint_copy))
    train(checkpoint_copy / "model.safetensors", MATRIX, 1e-4)
    assert all("its weights differ" in said for said in refusals(command, bundle_copy, "--reference", checkpoint_copy))


@pytest.mark.parametrize(("calibration", "step"), [("built in", 0.02), ("the user's", 0.12)])
def test_an_older_bundle_tells_its_source_by_the_recorded_kl(
    command, bundle, checkpoint_copy, tmp_path, calibration, step
):
    """Without the calibration text, the check has only the 64 tokens of expected.json, and must allow more."""
    windows = text_windows(bundle, TEXT, 64, 1)
    if calibration != "built in":
        record = bundle.manifest.calibration.model_copy(update={"sha256": "0" * 64})
        shutil.copytree(bundle.path, tmp_path / "own", ignore=shutil.ignore_patterns("manifest.json"))
        BUNDLE.seal(tmp_path / "own", bundle.manifest.model_copy(update={"calibration": record}))
        bundle = open_bundle(tmp_path / "own")
    old = older_bundle(bundle, tmp_path / "old", windows[0])
    words = "eval", old, "--text", TEXT, "--window", 64, "--windows", 1, "--mode", "dense", "--json"
    assert json.loads(command(*words, "--reference", checkpoint_copy).stdout)["kl"] < 0.1
    train(checkpoint_copy / "model.safetensors", "model.layers.1.mlp.down_proj.weight", step)  # which no bias shows
    recorded = f"where {bundle.manifest.ladder[0].kl:.3f} was recorded"
    assert all(recorded in said for said in refusals(command, old, "--reference", checkpoint_copy))


def test_an_older_bundle_tells_even_a_light_fine_tune_by_its_biases(command, bundle, checkpoint_copy, tmp_path):
    old = older_bundle(bundle, tmp_path / "old", text_windows(bundle, TEXT, 64, 1)[0])
    (checkpoint_copy / "tokenizer.json").unlink()
    assert command("eval", old, "--text", TEXT, "--windows", 1, "--reference", checkpoint_copy).exit_code == 0
    train(checkpoint_copy / "model.safetensors", MATRIX, 1e-3)
    assert all("its weights differ" in said for said in refusals(command, old, "--reference", checkpoint_copy))


def test_the_right_source_of_an_older_bundle_passes_though_it_was_scaled_and_fitted_to_logs(command, recipe, tmp_path):
    def beyond_fp16(layers):
        layers[0].self_attn.v_proj.weight *= 3e3
        layers[0].self_attn.o_proj.weight /= 3e3

    save_checkpoint(tmp_path / "model", family="qwen2", edit=beyond_fp16)
    logs = tmp_path / "logs.txt"
    logs.write_text("".join(f"[{line:06d}] INFO motor ok\n" for line in range(16)))
    pipeline.export(str(tmp_path / "model"), tmp_path / "new", recipe, logs)
    bundle = open_bundle(tmp_path / "new")
    network = open_checkpoint(str(tmp_path / "model")).load()
    assert bias_misfit(bundle.graph.weights, network) < 1e-5
    written = torch.randint(256, (64,), generator=torch.Generator().manual_seed(0))  # as a random model writes
    old = older_bundle(bundle, tmp_path / "old", written)
    assert command("eval", old, "--text", TEXT, "--windows", 1).exit_code == 0


@pytest.mark.parametrize(("free", "device"), [(3e9, "cuda"), (2e9, "cpu")])
def test_eval_puts_the_source_on_a_gpu_that_has_room(bundle, monkeypatch, free, device):
    """The GPU is a stand-in, so the model is only asked to move, and the run ends there."""
    moves = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 8e9))
    load = reference._load

    def loaded(*arguments):
        model = load(*arguments)
        model.to = moves.append
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        return model

    def stop(self, tokens):
        raise KeyboardInterrupt

    monkeypatch.setattr(reference, "_load", loaded)
    monkeypatch.setattr(reference.Reference, "hidden", stop)
    with pytest.raises(KeyboardInterrupt):
        measure_quality(bundle, text_windows(bundle, TEXT, 64, 1), Sparsity(), "onnxruntime", None, seen := Listening())
    assert moves == (["cuda"] if device == "cuda" else [])
    assert seen.notes == [f"The source runs on the {'GPU' if device == 'cuda' else 'CPU'}."]
