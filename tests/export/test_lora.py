"""A merged adapter is the model that PEFT runs, for export and for the reference that `eval` compares with."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dsa_edge import DsaEdgeError
from dsa_edge.bundle.manifest import Source
from dsa_edge.bundle.store import open_bundle
from dsa_edge.export import pipeline
from dsa_edge.export.source.checkpoint import open_checkpoint
from tests.support.adapters import assert_merged, save_adapter
from tests.support.tiny import TEMPLATE, TEXT, Listening, byte_tokenizer, edit_json, save_checkpoint

pytestmark = pytest.mark.usefixtures("one_draft_pass")

TABLES = ["embed_tokens", "lm_head"]
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
# The settings, and whether a tied base is still tied with them.
KINDS = {
    "plain": ({}, True),
    "rsLoRA": ({"use_rslora": True, "target_modules": "all-linear"}, True),
    "DoRA": ({"use_dora": True, "target_modules": "all-linear"}, True),
    "patterns": ({"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp.down_proj": 3, "proj": 99}}, True),
    "biases": ({"bias": "all", "lora_bias": True}, True),
    "saved norms": ({"modules_to_save": ["input_layernorm", "model.norm"], "layers_to_transform": [1]}, True),
    "saved tables": ({"modules_to_save": TABLES}, False),
    "saved embedding": ({"modules_to_save": TABLES[:1]}, False),
    "saved head": ({"modules_to_save": TABLES[1:]}, False),
    "saved and kept tied": ({"modules_to_save": TABLES[:1], "ensure_weight_tying": True}, True),
    "adapted tables": ({"target_modules": TABLES, "use_dora": True}, False),
    "adapted and kept tied": ({"target_modules": TABLES[:1], "ensure_weight_tying": True}, False),
    "new tokens": ({"vocabulary": 264}, True),
    "new tokens, saved tables": ({"vocabulary": 264, "modules_to_save": TABLES}, False),
    "new tokens, saved embedding": ({"vocabulary": 264, "modules_to_save": TABLES[:1]}, False),
    "new tokens, adapted tables": ({"vocabulary": 264, "target_modules": TABLES}, False),
    "trained tokens": ({"trainable_token_indices": [258, 7]}, True),
    "new trained tokens": ({"vocabulary": 264, "trainable_token_indices": {"embed_tokens": [7, 263]}}, True),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folders = {tied: tmp_path_factory.mktemp("base") for tied in (True, False)}
    for tied, folder in folders.items():
        save_checkpoint(folder, tie_word_embeddings=tied, attention_bias=True, mlp_bias=True)
    return folders


@pytest.fixture
def adapter(checkpoint_copy, tmp_path):
    return tmp_path / "adapter", save_adapter(checkpoint_copy, tmp_path / "adapter")


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_pefts_logits(bases, tmp_path, kind, tied):
    settings, stays_tied = KINDS[kind]
    expected = save_adapter(bases[tied], tmp_path, **settings)
    opened = open_checkpoint(str(tmp_path), progress := Listening())
    assert progress.notes == [f"Merging the adapter {tmp_path} into {bases[tied]}."]
    assert opened.architecture.tied == (tied and stays_tied)
    assert_merged(opened, expected)


@pytest.mark.parametrize("by_name", [False, True])
def test_the_base_is_found_by_its_name(adapter, checkpoint_copy, hub, by_name):
    folder, expected = adapter
    edit_json(folder / "adapter_config.json", base_model_name_or_path="owner/checkpoint")
    # Some trainers leave the base's config beside an adapter, without the weights.
    shutil.copytree(checkpoint_copy, folder, dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"])
    assert_merged(open_checkpoint("owner/adapter" if by_name else str(folder)), expected)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("merged", [False, True])
def test_an_adapter_beside_weights_is_ambiguous_until_the_base_is_named(adapter, checkpoint_copy, hub, merged, by_name):
    folder, expected = adapter
    shutil.copytree(checkpoint_copy, folder, dirs_exist_ok=True)
    if merged:
        base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint_copy)
        peft.PeftModel.from_pretrained(base, folder).merge_and_unload().save_pretrained(folder)
    model = "owner/adapter" if by_name else str(folder)
    with pytest.raises(DsaEdgeError, match=f"is ambiguous.*--base {model}"):
        open_checkpoint(model)
    base = Source(model=str(checkpoint_copy) if merged else model, revision=None)
    assert_merged(open_checkpoint(model, base=base), expected)


def test_the_adapters_tokenizer_and_template_replace_the_bases(checkpoint, tmp_path):
    save_adapter(checkpoint, tmp_path, vocabulary=260, modules_to_save=TABLES)
    assert open_checkpoint(str(tmp_path)).text.template == TEMPLATE
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|done|>", "chat_template": "mine"}))
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|call|>", "<|done|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    opened = open_checkpoint(str(tmp_path))
    assert (opened.text.template, opened.stop_tokens, opened.architecture.vocabulary) == ("mine", [257, 259], 260)


def test_each_text_file_that_an_adapter_lacks_is_the_bases(adapter, checkpoint_copy):
    folder = adapter[0]
    (checkpoint_copy / "chat_template.jinja").write_text("the base's")
    (checkpoint_copy / "additional_chat_templates").mkdir()
    (checkpoint_copy / "additional_chat_templates/tool_use.jinja").write_text("for tools")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    def found():
        opened = open_checkpoint(str(folder))
        assert opened.text.tokenizer == (folder / "tokenizer.json").read_text()
        return opened.text.template, opened.text.tool_template, opened.template_tokens["eos_token"]

    assert found() == ("the base's", "for tools", "<|e|>")
    (folder / "tokenizer_config.json").write_text(json.dumps({"padding_side": "left"}))
    edit_json(folder / "adapter_config.json", merge_weights=True, unsloth_fixed=True, loraplus_lr_ratio=16)
    assert found() == ("the base's", "for tools", "<|e|>")
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|call|>"}}))
    assert found() == ("the base's", "for tools", "<|call|>")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|s|>"}))
    assert found() == ("the base's", "for tools", "<|s|>")
    edit_json(folder / "tokenizer_config.json", chat_template="mine")
    assert found() == ("mine", "for tools", "<|s|>")


def test_the_bases_sampling_defaults_hold_unless_the_adapter_has_its_own(adapter, checkpoint_copy):
    for folder, temperature in ((checkpoint_copy, 0.6), (adapter[0], 0.3)):
        (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": temperature}))
        assert open_checkpoint(str(adapter[0])).sampling.temperature == temperature


def test_export_eval_and_tune_all_use_the_merged_model(adapter, checkpoint_copy, recipe, tmp_path, command):
    folder, out = adapter[0], tmp_path / "bundle"
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/trained/elsewhere")
    assert "export --base" in command("export", folder, "-o", out).stderr
    assert (
        "--base is for a LoRA adapter alone" in command("export", checkpoint_copy, "--base", folder, "-o", out).stderr
    )
    assert command("export", folder, "--base", checkpoint_copy, "-o", out, "--recipe", recipe).exit_code == 0
    source = open_bundle(out).manifest.source
    assert (source.model, source.base.model) == (str(folder), str(checkpoint_copy))
    words = ("eval", out, "--text", TEXT, "--windows", 1, "--window", 64, "--mode", "dense", "--json")
    recorded = open_bundle(out).manifest.ladder[0].kl
    assert json.loads(command(*words).stdout)["kl"] < 2 * recorded
    assert "is of an adapter" in command(*words, "--reference", checkpoint_copy).stderr
    with pytest.raises(DsaEdgeError, match="is of an adapter"):
        pipeline.tune(out, tmp_path / "tuned", reference=str(checkpoint_copy))
    tuned = pipeline.tune(out, tmp_path / "tuned", TEXT, 2560, reference=str(folder.rename(tmp_path / "moved")))
    assert (tuned.source.base, tuned.source.sha256) == (source.base, source.sha256)
    assert tuned.ladder[0].kl < 2 * recorded
    together = shutil.copytree(tmp_path / "moved", checkpoint_copy.rename(tmp_path / "both"), dirs_exist_ok=True)
    assert json.loads(command(*words, "--reference", together).stdout)["kl"] < 2 * recorded


def test_a_changed_adapter_is_not_resumed_from(adapter):
    before = repr(open_checkpoint(str(adapter[0])).fingerprint())
    assert repr(open_checkpoint(str(adapter[0])).fingerprint()) == before
    edit_json(adapter[0] / "adapter_config.json", lora_alpha=1)
    assert repr(open_checkpoint(str(adapter[0])).fingerprint()) != before


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights = 'pissa_niter_4'"),
        ({"layer_replication": [[0, 2]]}, {}, "layer_replication"),
        ({"use_twist": True, "unset": None}, {}, "use_twist = True, which dsa-edge does not merge"),
        ({"base_model_name_or_path": None}, {}, "does not name its base"),
        ({"alpha_pattern": {"(": 2}}, {}, "not a regular expression"),
        ({"r": 8}, {}, r"lora_A.weight is \[4, 96\], but .* imply \[8, 96\]"),
        ({"use_dora": True}, {}, "not those of DoRA"),
        ({}, {f"{Q_PROJ}.lora_B.weight": None}, "not those of LoRA"),
        ({}, {f"{Q_PROJ}.lora_B.weight": torch.full((192, 4), torch.nan)}, "NaN"),
        ({}, {f"{Q_PROJ}.lora_E": torch.ones(4)}, "lora_E, which dsa-edge does not merge"),
        ({}, {f"{Q_PROJ}.lora_B.bias": torch.ones(192)}, "base has no model.layers.0.self_attn.q_proj.bias"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 96)}, "base has no score.weight"),
    ],
)
def test_what_cannot_be_merged_is_named(adapter, settings, tensors, message):
    path = adapter[0] / "adapter_model.safetensors"
    edit_json(adapter[0] / "adapter_config.json", **settings)
    save_file({name: t.clone() for name, t in (load_file(path) | tensors).items() if t is not None}, path)
    with pytest.raises(DsaEdgeError, match=message):
        open_checkpoint(str(adapter[0])).load()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut or damaged"),
        (lambda path: save_file({}, path), "no tensor for the language model"),
        (lambda path: path.rename(path.with_suffix(".bin")), "safetensors only"),
    ],
)
def test_a_cut_empty_or_pickled_adapter_is_refused(adapter, harm, message):
    harm(adapter[0] / "adapter_model.safetensors")
    with pytest.raises(DsaEdgeError, match=message):
        open_checkpoint(str(adapter[0]))


def test_the_quantized_base_of_a_qlora_is_to_be_replaced(adapter, checkpoint_copy):
    edit_json(checkpoint_copy / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(DsaEdgeError, match=r"already quantized with BITSANDBYTES.*export --base"):
        open_checkpoint(str(adapter[0]))
