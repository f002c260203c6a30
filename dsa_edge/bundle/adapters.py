"""A bundle's run-time adapters: one file each in its folder `adapters`, beside what export sealed."""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dsa_edge.bundle.added import DAMAGE, AddedFiles
from dsa_edge.bundle.store import ADAPTERS_FOLDER, Bundle
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.adapter import RANKS, WIDTH, Adapter, Packed, Target, lay_out
from dsa_edge.ops.low_rank import adapter_targets
from dsa_edge.ops.mapping import in_memory
from dsa_edge.records import Record

VERSION = 1
ADAPTERS = AddedFiles(ADAPTERS_FOLDER, "adapter", "an")


class AdapterRecord(Record):
    version: int = VERSION
    origin: str  # the name of the folder or the repository that it came from
    source: str  # the digest of the weights that it was trained on
    bundle: str  # the id of the bundle that it was added to, which stands for that digest where a manifest has none
    sha256: str  # of its values
    ranks: dict[str, int]  # by node, in the order of its values
    sizes: dict[str, Target]
    magnitudes: dict[str, list[float]]  # as `attention_magnitudes` gave them


def save_adapter(bundle: Bundle, name: str, origin: str, source: str, packed: Mapping[str, Packed]) -> None:
    ranges = np.concatenate([one.ranges for one in packed.values()])
    tiles = np.concatenate([one.tiles for one in packed.values()])
    ranks = {node: one.rank for node, one in packed.items()}
    targets = adapter_targets(bundle.graph.decoder)
    digest = hashlib.sha256(json.dumps(ranks).encode() + ranges.tobytes())
    digest.update(tiles.data)
    record = AdapterRecord(
        origin=origin,
        source=source,
        bundle=bundle.id,
        sha256=digest.hexdigest(),
        ranks=ranks,
        sizes={node: targets[node] for node in packed},
        magnitudes=attention_magnitudes(bundle),
    )
    data = io.BytesIO()
    np.savez(data, record=np.frombuffer(record.model_dump_json().encode(), np.uint8), ranges=ranges, tiles=tiles)
    ADAPTERS.write(bundle, name, data.getvalue())


def open_adapter(bundle: Bundle, name: str) -> tuple[AdapterRecord, Adapter]:
    """Verifies an adapter. Its file stays open, so it can still be read after another has taken its name."""
    try:
        return _open(bundle, name)
    finally:  # afterwards, so that a folder replaced during the read is noticed too
        bundle.check_in_place()


def open_adapters(bundle: Bundle) -> dict[str, Adapter]:
    return {name: open_adapter(bundle, name)[1] for name in ADAPTERS.names(bundle.path)}


def adapter_faults(bundle: Bundle) -> dict[str, str]:
    """Says why each adapter that would keep the daemon from starting cannot be used."""
    return ADAPTERS.faults(bundle, open_adapter)


def attention_magnitudes(bundle: Bundle) -> dict[str, list[float]]:
    """Returns the base-2 logarithm of the typical scale of each attention block's queries, keys and values.

    Export may multiply those by powers of two that depend on its calibration text, and an adapter has them too.
    """
    magnitudes = {}
    for block in bundle.manifest.architecture.blocks_of(Attention):
        name = f"{block.prefix}.qkv"
        keys = bundle.graph.weights.keys() & {f"{name}.scales", f"{name}.scale_units"}
        scales = block.format.unpack_scales({key: in_memory(bundle.graph.weights[key]) for key in keys}, name)
        runs = np.split(np.abs(scales).mean(axis=0), np.cumsum(block.qkv_sizes))[:3]
        magnitudes[name] = [float(np.log2(run.mean() + 1e-30)) for run in runs if run.size]
    return magnitudes


def _open(bundle: Bundle, name: str) -> tuple[AdapterRecord, Adapter]:
    path = ADAPTERS.existing(bundle.path, name)
    with _reading(path):
        stored = np.load(path, allow_pickle=False)  # a zip file, with CRCs
        text = stored["record"].tobytes()
        if (version := json.loads(text).get("version", VERSION)) > VERSION:
            raise DsaEdgeError(f"The adapter {name} has format version {version}. Upgrade dsa-edge.")
        record = AdapterRecord.model_validate_json(text)
        if not _belongs(record, bundle):
            raise DsaEdgeError(f"The adapter {name} was made for another model. {_again(path)}")
        parts = lay_out(record.sizes, record.ranks, stored["ranges"])
        if not (parts and all(part.is_sound() for part in parts.values())):
            raise ValueError

    def read() -> Array:
        with _reading(path):
            tiles: Array = stored["tiles"]
            if (tiles.dtype.name, tiles.shape) != ("float16", (count, RANKS * WIDTH)):
                raise ValueError
        return tiles

    adapter = Adapter(name, record.sha256, parts, read)
    count = adapter.tiles
    read()
    return record, adapter


def _belongs(record: AdapterRecord, bundle: Bundle) -> bool:
    """Whether it suits this bundle, which may be another export of the same source, or a tuned one."""
    if record.bundle == bundle.id:
        return True
    if record.source != bundle.manifest.source.sha256:
        return False
    if not record.sizes.items() <= adapter_targets(bundle.graph.decoder).items():
        return False
    magnitudes = attention_magnitudes(bundle).items()
    return all(np.allclose(own, record.magnitudes[name], rtol=0, atol=0.5) for name, own in magnitudes)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DsaEdgeError(f"Cannot read {path}: {error.strerror}. {_again(path)}") from error
    except (*DAMAGE, IndexError) as error:
        raise DsaEdgeError(f"The adapter {path.stem} is damaged or was overwritten. {_again(path)}") from error


def _again(path: Path) -> str:
    return f"Add it again with `dsa-edge adapter add --replace`, or delete {path}."
