"""Nothing that export, `tune` or `profile add` writes holds a run of the user's text, or the home folder's path."""

import json
import random
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from dsa_edge.bundle.store import open_bundle
from dsa_edge.evaluate.profiling import add_profile
from dsa_edge.export import pipeline
from dsa_edge.export.tuning.stages import Verdict
from tests.support.older import older_bundle, older_quantized
from tests.support.seeing import save_seeing
from tests.support.tiny import TEXT, Listening, byte_tokenizer, save_checkpoint

pytestmark = pytest.mark.usefixtures("one_draft_pass")

RUN = 8  # characters, each of which is one token
_draw = random.Random(0)
LINES = [" ".join("".join(_draw.choices("bdgkpqxzaeiou", k=7)) for _ in range(20)) for _ in range(8)]
MARKED = " ".join(LINES)
TOKENS = np.array(byte_tokenizer().encode(MARKED).ids)
RECIPE = """\
calibration: {window: 96, windows: 3, held_out: 1, gradient_windows: 1}
pictures: 1
ladder: [0.62]
modes: {conservative: {rate: 0.62}, adaptive: {rate: 0.62}}
router: {length: 32, steps: 1}
tuning: {ladder: [0.74], modes: {adaptive: {rate: 0.74}, aggressive: {rate: 0.74}}}
"""


def decodings(path):
    """The file's bytes, each member of an archive, and of JSON its unescaped text and its whole numbers."""
    data = path.read_bytes()
    yield data
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    if path.suffix == ".json":
        yield json.dumps(json.loads(data), ensure_ascii=False).encode()
        yield np.array([int(digits) for digits in re.findall(rb"\b\d{1,9}\b", data)], np.int64).tobytes()


def leaks(folder, text=MARKED):
    """The files that hold a run of the text, as characters or as tokens of any width, or the home folder's path."""
    tokens = np.array(byte_tokenizer().encode(text).ids)
    forms = [np.frombuffer(text.encode(), np.uint8).astype(kind) for kind in ("u1", "u2")]
    forms += [tokens.astype(kind) for kind in ("u1", "u2", "i4", "i8", "f2", "f4", "f8")]
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return sorted(path.name for path in files if any(holds(data, forms) for data in decodings(path)))


def holds(data, forms):
    """Finds where the first eight bytes of a run match, and then compares the whole of it."""
    words = np.ndarray(max(len(data) - 7, 0), np.uint64, data, strides=1)
    runs = [form[at : at + RUN].tobytes() for form in forms for at in range(len(form) - RUN)]
    starts = np.array([int.from_bytes(run[:8], "little") for run in runs], np.uint64)
    found = {runs[index] for index in np.flatnonzero(np.isin(starts, np.unique(words)))}
    return bytes(Path.home()) in data or any(run in data for run in found)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """It is reached through a link. It holds the marked text, the same as chats, and a recipe."""
    (tmp_path / "disk/lovelace").mkdir(parents=True)
    (tmp_path / "home").symlink_to(tmp_path / "disk")
    home = tmp_path / "disk/lovelace"
    monkeypatch.setenv("HOME", str(tmp_path / "home/lovelace"))
    monkeypatch.setenv("DSA_EDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Verdict, "compare", lambda *_: [])  # so short a tuning gains nothing
    (home / "notes.txt").write_text(MARKED)
    chats = [json.dumps({"messages": [{"role": "user", "content": line}]}) for line in LINES]
    (home / "chats.jsonl").write_text("\n".join(chats))
    (home / "recipe.yaml").write_text(RECIPE)
    return home


def test_the_search_finds_the_text_in_what_version_0_1_0_wrote():
    released = Path(__file__).parents[1] / "bundle/released"
    assert "expected.json" in leaks(released / "bundle-1", TEXT.read_text())
    assert "quantized.safetensors" in leaks(released / "quantized-1", TEXT.read_text())


@pytest.mark.parametrize(("family", "name"), [("llama", "chats.jsonl"), ("idefics3", "notes.txt")])
def test_no_stage_leaves_the_text_in_its_output_or_in_its_journal(home, tmp_path, family, name):
    save_checkpoint(home / "model") if family == "llama" else save_seeing(home / "model", family)
    model, recipe, text, out = str(home / "model"), str(home / "recipe.yaml"), home / name, tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        pipeline.quantize(model, out / "quantized", recipe, text, progress=Listening("Quantizing the layers"))
    assert leaks(tmp_path / "cache") == []
    pipeline.quantize(model, out / "quantized", recipe, text, progress=(resumed := Listening()))
    assert "Calibrating" not in resumed.events
    assert pipeline.export(str(out / "quantized"), out / "bundle").source.model == "~/model"
    add_profile(open_bundle(out / "bundle"), "mine", text)
    with pytest.raises(KeyboardInterrupt):
        pipeline.tune(out / "bundle", out / "tuned", text, 4 * 96, progress=Listening("Tuning"))
    assert leaks(tmp_path / "cache") == []
    pipeline.tune(out / "bundle", out / "tuned", text, 4 * 96)
    assert (out / "tuned/profiles/mine.npz").exists() and leaks(out) == []
    assert not [path for path in out.rglob("*.json") if "lovelace" in path.read_text()]


def test_what_is_made_from_an_older_folder_or_bundle_loses_the_text_and_the_path(home, checkpoint, tmp_path):
    model, recipe, text = shutil.copytree(checkpoint, home / "model"), str(home / "recipe.yaml"), home / "notes.txt"
    pipeline.quantize(str(model), tmp_path / "quantized", recipe, text)
    one_step = pipeline.export(str(model), tmp_path / "new/one-step", recipe, text)
    assert pipeline.export(str(tmp_path / "quantized"), tmp_path / "new/two-steps") == one_step
    quantized = older_quantized(tmp_path / "quantized", tmp_path / "old/quantized", TOKENS[: 3 * 96].reshape(3, 96))
    bundle = older_bundle(open_bundle(tmp_path / "new/one-step"), tmp_path / "old/bundle", TOKENS[:64])
    assert {"expected.json", "quantized.safetensors"} <= set(leaks(tmp_path / "old"))
    assert pipeline.export(str(quantized), tmp_path / "new/exported").source == one_step.source
    assert pipeline.tune(bundle, tmp_path / "new/tuned", tokens=96).source == one_step.source
    assert not [path for path in (tmp_path / "new").rglob("*.json") if "hf_secret" in path.read_text()]
    assert one_step.source.model == "~/model" and leaks(tmp_path / "new") == []
