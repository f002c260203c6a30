import json

import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.bundle.store import open_bundle
from tests.support.tiny import edit_json

FILES = ["manifest.json", "model.onnx", "weights.bin", "tokenizer.json", "chat_template.jinja", "expected.json"]


def test_a_bundle_is_these_files_alone(bundle):
    assert sorted(path.name for path in bundle.path.iterdir()) == sorted(FILES)
    assert [path.name for path in bundle.path.parent.iterdir()] == [bundle.path.name]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["cut", "emptied", "flipped", "removed"])
def test_damage_is_refused_by_the_name_of_the_file(bundle_copy, name, damage):
    path = bundle_copy / name
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes({"cut": data[: len(data) // 2], "flipped": data}.get(damage, b""))
    if damage == "removed":
        path.unlink()
    with pytest.raises(DsaEdgeError, match=f"{name}.*dsa-edge export"):
        open_bundle(bundle_copy)


def test_an_edited_manifest_is_refused(bundle_copy):
    edit_json(bundle_copy / "manifest.json", stop_tokens=[5])
    with pytest.raises(DsaEdgeError, match=r"manifest\.json was altered"):
        open_bundle(bundle_copy)


def test_a_newer_format_asks_for_an_upgrade(bundle_copy):
    edit_json(bundle_copy / "manifest.json", format_version=5, new_key=1)
    with pytest.raises(DsaEdgeError, match=r"format version 5.*Upgrade dsa-edge"):
        open_bundle(bundle_copy)


def test_a_manifest_saved_again_by_an_editor_is_the_same(bundle, bundle_copy):
    path = bundle_copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True), "utf-8-sig", newline="\r\n")
    assert open_bundle(bundle_copy).manifest == bundle.manifest


def test_a_rate_between_rungs_gets_a_threshold_between_theirs(bundle):
    high, low = bundle.manifest.ladder[1:3]
    sparsity = bundle.manifest.sparsity("dense", (high.rate + low.rate) / 2, 64)
    assert sparsity.threshold == pytest.approx((high.threshold + low.threshold) / 2)
    assert sparsity.attention_budget == 64
    assert bundle.manifest.sparsity("dense").threshold == 0
