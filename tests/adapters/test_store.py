"""`adapter add`, `list` and `remove`, and the files that they keep."""

import json
import shutil

import numpy as np
import pytest

import dsa_edge
from dsa_edge import DsaEdgeError
from dsa_edge.bundle.adapters import ADAPTERS, open_adapter
from dsa_edge.bundle.store import open_bundle
from dsa_edge.export.pipeline import export
from tests.support.adapters import save_adapter
from tests.support.tiny import save_checkpoint


def test_an_adapter_is_added_listed_run_and_removed(bundle_copy, checkpoint, tmp_path, command):
    save_adapter(checkpoint, tmp_path / "my lora", size=0.1)
    before = open_bundle(bundle_copy).id
    assert command("adapter", "add", bundle_copy, "dock", tmp_path / "my lora").exit_code == 0
    (listed,) = json.loads(command("adapter", "list", bundle_copy, "--json").stdout)["adapters"]
    assert (listed["name"], listed["origin"], listed["projections"]) == ("dock", "my lora", 4)
    inspected = json.loads(command("inspect", bundle_copy, "--json").stdout)
    assert (inspected["adapters"], open_bundle(bundle_copy).id) == (["dock"], before)
    assert "add --replace" in command("adapter", "add", bundle_copy, "dock", tmp_path / "my lora").stderr

    plain, adapted = (
        command("run", bundle_copy, "Hi", "--max-tokens", 8, *more) for more in ([], ["--adapter", "dock"])
    )
    with dsa_edge.load(bundle_copy, adapter="dock") as model:
        answers = [model.generate("Hi", max_tokens=8, **options) for options in ({}, {"adapter": ""})]
    assert [adapted.stdout.strip(), plain.stdout.strip()] == [answer.strip() for answer in answers]
    assert answers[0].usage.tokens != answers[1].usage.tokens
    assert "has no adapter 'door'. Choose one of dock" in command("run", bundle_copy, "Hi", "--adapter", "door").stderr
    assert command("adapter", "remove", bundle_copy, "dock").exit_code == 0
    assert not (bundle_copy / "adapters").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "it is a DoRA"),
        ({"modules_to_save": ["embed_tokens"], "vocabulary": 264}, "it has its own"),
        ({"target_modules": ["q_proj", "lm_head"]}, "it has its own"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight, which is not one of a pair"),
        ({"lora_bias": True}, "lora_B.bias, which is not one of a pair"),
        ({"r": 400}, "add up to 800"),
    ],
)
def test_what_cannot_be_applied_is_refused_with_the_command_that_merges_it(
    bundle_copy, checkpoint, tmp_path, command, settings, cause
):
    save_adapter(checkpoint, tmp_path / "lora", **settings)
    refusal = " ".join(command("adapter", "add", bundle_copy, "x", tmp_path / "lora").stderr.split())
    assert cause in refusal and f"`dsa-edge export {tmp_path / 'lora'} -o NEW`" in refusal
    assert ADAPTERS.names(bundle_copy) == []


def test_an_adapter_with_another_template_must_be_merged(bundle_copy, checkpoint, tmp_path, command):
    save_adapter(checkpoint, tmp_path / "lora")
    template = (bundle_copy / "chat_template.jinja").read_text()
    (tmp_path / "lora/chat_template.jinja").write_text("{# the same #}" + template)
    assert command("adapter", "add", bundle_copy, "same", tmp_path / "lora").exit_code == 0
    (tmp_path / "lora/chat_template.jinja").write_text("Obey. " + template)
    assert "chat template" in command("adapter", "add", bundle_copy, "other", tmp_path / "lora").stderr


def test_an_adapter_of_other_weights_is_refused(
    bundle_copy, checkpoint, with_adapters, tmp_path, command, quick_recipe
):
    save_checkpoint(tmp_path / "other", edit=lambda layers: layers[1].mlp.up_proj.weight.mul_(1.01))
    save_adapter(tmp_path / "other", tmp_path / "lora")
    refusal = command("adapter", "add", bundle_copy, "x", tmp_path / "lora").stderr
    assert "whose weights are not those of this bundle's source" in refusal
    assert "is a whole model" in command("adapter", "add", bundle_copy, "x", checkpoint).stderr
    assert command("adapter", "add", bundle_copy, "x", tmp_path / "lora", "--base", checkpoint).exit_code == 0

    export(str(tmp_path / "other"), tmp_path / "theirs", quick_recipe)
    ADAPTERS.copy_all(with_adapters.path, tmp_path / "theirs")
    with pytest.raises(DsaEdgeError, match="The adapter one was made for another model"):
        open_adapter(open_bundle(tmp_path / "theirs"), "one")


def test_an_adapter_fits_another_export_of_its_source_but_for_pruned_projections(
    with_adapters, checkpoint, tmp_path, command, quick_recipe
):
    export(str(checkpoint), tmp_path / "plain", quick_recipe, bits=4)
    ADAPTERS.copy_all(with_adapters.path, tmp_path / "plain")
    assert command("adapter", "list", tmp_path / "plain").exit_code == 0
    assert "holds adapters" in command("export", checkpoint, "-o", tmp_path / "plain").stderr

    export(str(checkpoint), tmp_path / "pruned", quick_recipe, keep=0.7)
    assert "has pruned" in command("adapter", "add", tmp_path / "pruned", "x", with_adapters.path.parent / "two").stderr
    save_adapter(checkpoint, tmp_path / "lora", target_modules=["q_proj", "o_proj"])
    assert command("adapter", "add", tmp_path / "pruned", "x", tmp_path / "lora").exit_code == 0
    shutil.copy(with_adapters.path / "adapters/two.npz", tmp_path / "pruned/adapters")
    assert "two was made for another model" in command("adapter", "list", tmp_path / "pruned").stderr


def test_any_damage_to_the_file_is_named(own_copy, command):
    path = own_copy.path / "adapters/one.npz"
    whole = path.read_bytes()
    with np.load(path) as stored:
        arrays = dict(stored)
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    for data in (b"", b"text", whole[:-100], flipped):
        path.write_bytes(data)
        with pytest.raises(DsaEdgeError, match="The adapter one is damaged"):
            open_adapter(own_copy, "one")
    for change in ({"ranges": arrays["ranges"] + 1}, {"ranges": arrays["ranges"][1:]}, {"tiles": arrays["tiles"][1:]}):
        np.savez(path, **arrays | change)
        with pytest.raises(DsaEdgeError, match="The adapter one is damaged"):
            open_adapter(own_copy, "one")
    assert "`dsa-edge serve` would refuse" in command("inspect", own_copy.path).stderr
    assert command("run", own_copy.path, "Hi", "--max-tokens", 1, "--adapter", "two").exit_code == 0
