"""A bundle's files change while it is in use."""

import shutil

import numpy as np
import pytest

from dsa_edge import DsaEdgeError
from dsa_edge.backends.cuda import CudaBackend
from dsa_edge.backends.ort import OrtBackend
from dsa_edge.backends.running import prefill
from dsa_edge.bundle import sealed
from dsa_edge.bundle.atomic import staged_folder
from dsa_edge.bundle.profiles import bundle_digest, read_profile, read_profiles
from dsa_edge.bundle.store import open_bundle
from dsa_edge.ops.mapping import WeightsChangedError, in_memory, read_rows
from dsa_edge.runtime.drift import head_inputs
from tests.support.released import copy_bundle, save_plain_profile
from tests.support.rows import Row, decode, run
from tests.support.serving import serving


def overwrite(bundle):
    with (bundle.path / "weights.bin").open("r+b") as file:
        file.write(b"\x11" * bundle.files["weights.bin"])


def cut(bundle):
    (bundle.path / "weights.bin").write_bytes(b"")


@pytest.fixture
def opened(tmp_path):
    return copy_bundle(tmp_path / "bundle", "mine")


def check_that_it_goes_on(bundle, backend):
    def results():
        profile = read_profile(bundle, "mine")[1]
        found = [prefill(backend, [5, 6, 7], 0)]
        found += [decode(backend, 8, 3, bundle.manifest.sparsity(profile=one))[0] for one in (profile, None)]
        return [*found, head_inputs(bundle, run(backend, [Row(8, 3)]).hidden), bundle_digest(bundle)]

    before = results()
    for damage in (overwrite, cut):  # in this order, a use of the file fails the test before it can raise SIGBUS
        damage(bundle)
        np.testing.assert_equal(results(), before)


def test_a_model_on_a_gpu_goes_on_when_its_weights_file_is_overwritten_or_cut(opened, gpu):
    check_that_it_goes_on(opened, CudaBackend(opened.graph, 8, gpu))


def test_a_model_on_onnx_runtime_goes_on_when_its_weights_file_is_overwritten_or_cut(opened):
    check_that_it_goes_on(opened, OrtBackend(opened.graph, 8))


@pytest.mark.parametrize("damage", [overwrite, cut])
def test_a_change_during_an_upload_is_an_error(opened, damage):
    pieces = opened.graph.pieces(evict=True)
    next(pieces)
    damage(opened)
    with pytest.raises(WeightsChangedError, match=r"weights\.bin was cut or overwritten"):
        list(pieces)


def test_a_change_before_onnx_runtime_has_its_copy_is_an_error(opened):
    overwrite(opened)
    with pytest.raises(WeightsChangedError):
        OrtBackend(opened.graph, 8)


@pytest.mark.parametrize("name", ["weights.bin", "model.onnx", "tokenizer.json", "expected.json"])
def test_a_cut_between_the_checksums_and_the_load_is_an_error(opened, monkeypatch, name):
    verify = sealed.FolderFormat.open
    monkeypatch.setattr(sealed.FolderFormat, "open", lambda *a: (verify(*a), (opened.path / name).write_text(""))[0])
    with pytest.raises(DsaEdgeError, match=f"{name} changed while it was read"):
        open_bundle(opened.path)


def test_a_table_is_held_at_most_once_and_only_while_it_is_used(opened):
    table, wanted, copies = (
        opened.graph.weights["embedding.rows"],
        np.array([258, 0, 7]),
        opened.graph.mapping.copies,
    )
    vectors, rows = len(copies), np.array(table[wanted])
    np.testing.assert_array_equal(read_rows(table, wanted), rows)
    assert max(len(copies) for _ in opened.graph.pieces(evict=False)) == vectors + 1 and len(copies) == vectors
    held = in_memory(table)
    assert np.shares_memory(held, in_memory(table)) and not np.shares_memory(held, table)
    overwrite(opened)
    np.testing.assert_array_equal(read_rows(table, wanted), rows)


def test_sighup_after_a_link_is_swapped_still_reads_the_folder_that_was_opened(opened, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(opened.path)
    with serving(open_bundle(link)) as served:
        link.unlink()
        link.symlink_to(copy_bundle(tmp_path / "next", "theirs").path)
        save_plain_profile(opened, "later")
        assert served.daemon.reload().result()
        assert [served.post(profile=name).status_code for name in ("mine", "later", "theirs")] == [200, 200, 400]


@pytest.mark.parametrize("profiles", [["theirs"], ["mine"], []])
@pytest.mark.parametrize("how", ["mv", "export"])
def test_nothing_is_taken_from_a_folder_that_replaced_the_bundle(opened, tmp_path, how, profiles):
    expected, weights = opened.expected(), [piece for *_, piece in opened.graph.pieces(evict=False)]
    new = copy_bundle(tmp_path / "next", *profiles).path
    if how == "mv":
        opened.path.rename(tmp_path / "old")
        new.rename(opened.path)
    else:
        with staged_folder(opened.path) as folder:
            shutil.copytree(new, folder, dirs_exist_ok=True)
    (opened.path / "expected.json").write_text("{}")
    for use in (read_profiles, lambda b: read_profile(b, "mine"), lambda b: save_plain_profile(b, "late")):
        with pytest.raises(DsaEdgeError, match="was moved or replaced after it was opened"):
            use(opened)
    assert opened.expected() == expected
    np.testing.assert_equal([piece for *_, piece in opened.graph.pieces(evict=True)], weights)


@pytest.mark.parametrize("profiles", [["theirs"], []])
def test_sighup_after_the_folder_is_replaced_leaves_everything_as_it_was(opened, tmp_path, caplog, profiles):
    with serving(opened) as served:
        opened.path.rename(tmp_path / "old")
        copy_bundle(opened.path, *profiles)
        assert not served.daemon.reload().result() and "was moved or replaced" in caplog.text
        assert [served.post(profile=name).status_code for name in ("mine", "theirs")] == [200, 400]
