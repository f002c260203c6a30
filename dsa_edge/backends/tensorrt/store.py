"""Engine files, each with a record of what it was built for. A stale or damaged one is never returned."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from dsa_edge import ops
from dsa_edge.backends.gpu import Gpu
from dsa_edge.backends.tensorrt import library
from dsa_edge.bundle.store import ENGINE_FILE, ENGINE_RECORD_FILE, Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import KERNEL_SOURCES, cache_folder, write_file
from dsa_edge.ops.graph import onnx_model
from dsa_edge.records import Record


class BuiltFor(Record):
    tensorrt: str
    gpu: str | None  # None where there was none
    kernels: str  # a digest of the CUDA sources, their launchers and the plugins
    graph: str  # a digest of the graph as it runs
    max_context: int

    @classmethod
    def here(cls, bundle: Bundle, gpu: Gpu | None) -> "BuiltFor":
        code = [*KERNEL_SOURCES.glob("*.cu*"), *Path(ops.__file__).parent.rglob("*.py")]
        code += [Path(__file__).with_name(name) for name in ("plugins.py", "builder.py")]
        return cls(
            tensorrt=library.version(),
            gpu=f"{gpu.name} ({gpu.arch})" if gpu else None,
            kernels=digest(b"".join(path.read_bytes() for path in sorted(code, key=lambda path: path.parts[-2:]))),
            graph=digest(onnx_model(bundle.graph.decoder).SerializeToString(deterministic=True)),
            max_context=bundle.manifest.architecture.max_context,
        )


class EngineRecord(Record):
    built_for: BuiltFor
    sha256: str
    layers: dict[str, int]  # how many of each plugin
    status: str  # "verified" or "unverified"
    detail: str  # what the run showed, or why there was none

    @property
    def verified(self) -> bool:
        return self.status == "verified"


@dataclass(frozen=True)
class Engine:
    path: Path
    data: bytes
    record: EngineRecord


class UnusableEngineError(DsaEdgeError):
    """There is an engine, but it is stale or damaged."""


def has_engine(bundle: Bundle) -> bool:
    return any((folder / ENGINE_FILE).exists() for folder in _folders(bundle))


def find_engine(bundle: Bundle, wanted: BuiltFor) -> Engine | None:
    """Returns a sound engine for this machine, a verified one if there is one. None if nothing was ever built."""
    sound = []
    faults = []
    for folder in _folders(bundle):
        if (folder / ENGINE_FILE).exists():
            try:
                sound.append(_open(folder, wanted))
            except UnusableEngineError as fault:
                faults.append(fault)
    if faults and not sound:
        raise faults[0]
    return max(sound, key=lambda engine: engine.record.verified, default=None)


def save_engine(bundle: Bundle, data: bytes, record: EngineRecord) -> Engine:
    """Saves an engine into the bundle, or into the cache if the bundle cannot be written or was replaced.

    A power cut between the two files leaves a record whose checksum is not the engine's.
    """
    failures = []
    for folder in _folders(bundle):
        try:
            write_file(folder / ENGINE_FILE, data)
            write_file(folder / ENGINE_RECORD_FILE, record.model_dump_json(indent=2).encode())
        except OSError as error:
            failures.append(f"{folder} ({error.strerror})")
        else:
            return Engine(folder / ENGINE_FILE, data, record)
    raise DsaEdgeError(f"Cannot write the engine to {' or '.join(failures)}. Set DSA_EDGE_CACHE to a writable folder.")


def _folders(bundle: Bundle) -> list[Path]:
    """Returns where its engine may lie. A folder that another bundle has taken over is neither read nor written."""
    cached = cache_folder() / "engines" / digest(bundle.as_opened().index)[:16]
    return [bundle.path, cached] if bundle.is_in_place() else [cached]


def _open(folder: Path, wanted: BuiltFor) -> Engine:
    path = folder / ENGINE_FILE
    try:
        data = path.read_bytes()
        record = EngineRecord.model_validate_json((folder / ENGINE_RECORD_FILE).read_bytes())
    except (OSError, ValidationError) as error:
        raise UnusableEngineError(f"{path} or its record {ENGINE_RECORD_FILE} is missing or unreadable") from error
    if digest(data) != record.sha256:
        raise UnusableEngineError(f"{path} is cut or altered")
    then = record.built_for
    now = wanted
    changes = {
        f"it was built for {then.tensorrt}, and this is {now.tensorrt}": then.tensorrt != now.tensorrt,
        f"it was built for {then.gpu or 'no GPU'}, and here there is {now.gpu or 'no GPU'}": then.gpu != now.gpu,
        "dsa-edge's kernels have changed": then.kernels != now.kernels,
        "it was built for another graph": (then.graph, then.max_context) != (now.graph, now.max_context),
    }
    if any(changes.values()):
        raise UnusableEngineError(f"{path} is stale: {'; '.join(text for text, changed in changes.items() if changed)}")
    return Engine(path, data, record)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
