"""Today's bundles and quantized folders, written again as version 0.1.0 would have written them."""

import json
import shutil
from pathlib import Path

from safetensors.numpy import load_file, save_file

from dsa_edge.bundle.store import BUNDLE
from dsa_edge.export.output import QUANTIZED


def older_bundle(bundle, folder, tokens):
    """A copy with no digest of its source, whose expected.json holds `tokens`."""
    shutil.copytree(bundle.path, folder)
    expected = bundle.expected().model_dump() | {"tokens": list(map(int, tokens))}
    (folder / "expected.json").write_text(json.dumps(expected))
    return _without_digest(BUNDLE, folder)


def older_quantized(quantized, folder, windows):
    """A copy with no digest of its source, which holds `windows` in place of the router."""
    path = shutil.copytree(quantized, folder) / "quantized.safetensors"
    tensors = {name: array for name, array in load_file(path).items() if "router" not in name}
    save_file(tensors | {"calibration.windows": windows}, path)
    return _without_digest(QUANTIZED, folder)


def _without_digest(kind, folder):
    index = json.loads((folder / kind.index).read_text())
    (folder / kind.index).unlink()
    source = {"model": str(Path(index["source"]["model"]).expanduser())}
    index["source"] |= source | {"sha256": None}
    index["template_tokens"]["use_auth_token"] = "hf_secret"  # as from a tokenizer_config.json that had it
    kind.seal(folder, kind.content.model_validate({key: index[key] for key in index.keys() - {"files", "checksum"}}))
    return folder
