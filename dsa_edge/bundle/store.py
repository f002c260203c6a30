"""Opening and writing a bundle."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from dsa_edge.bundle.lift import lift
from dsa_edge.bundle.manifest import FORMAT_VERSION, Expected, Manifest
from dsa_edge.bundle.sealed import FolderFormat, short_id
from dsa_edge.description.cache import cache_type
from dsa_edge.description.tensors import prefixed
from dsa_edge.description.weights import table_tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.graph import GRAPH_FILE, Graph, load_weights, make_graph
from dsa_edge.ops.mapping import WEIGHTS_FILE

TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "tool_use_template.jinja"
EXPECTED_FILE = "expected.json"
ENGINE_FILE = "model.engine"
ENGINE_RECORD_FILE = "engine.json"
PROFILES_FOLDER = "profiles"
ADAPTERS_FOLDER = "adapters"

BUNDLE = FolderFormat(
    noun="bundle",
    command="export",
    index="manifest.json",
    version=FORMAT_VERSION,
    content=Manifest,
    members=frozenset({GRAPH_FILE, WEIGHTS_FILE, TOKENIZER_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE, EXPECTED_FILE}),
    derived=frozenset({ENGINE_FILE, ENGINE_RECORD_FILE}),
    folders=frozenset({PROFILES_FOLDER, ADAPTERS_FOLDER}),
)


@dataclass(frozen=True)
class TextAssets:
    """The tokenizer's JSON and the chat template. A base model has no template."""

    tokenizer: str
    template: str | None
    tool_template: str | None = None  # a second template, for conversations that have tools

    def save(self, folder: Path) -> None:
        (folder / TOKENIZER_FILE).write_bytes(self.tokenizer.encode())
        for name, template in ((TEMPLATE_FILE, self.template), (TOOL_TEMPLATE_FILE, self.tool_template)):
            if template is not None:
                (folder / name).write_bytes(template.encode())

    @classmethod
    def load(cls, folder: Path, files: dict[str, int]) -> "TextAssets":
        templates = [
            (folder / name).read_bytes().decode() if name in files else None
            for name in (TEMPLATE_FILE, TOOL_TEMPLATE_FILE)
        ]
        return cls((folder / TOKENIZER_FILE).read_bytes().decode(), *templates)


@dataclass(frozen=True)
class Snapshot:
    """Which folder a bundle was opened from, and the small files that are wanted after that folder may be gone."""

    inode: int
    index: bytes
    expected: bytes

    @classmethod
    def take(cls, folder: Path) -> "Snapshot":
        return cls(folder.stat().st_ino, (folder / BUNDLE.index).read_bytes(), (folder / EXPECTED_FILE).read_bytes())

    def sha256(self, name: str) -> str:
        return str(json.loads(self.index)["files"][name]["sha256"])

    def describes(self, folder: Path) -> bool:
        try:
            index = json.loads((folder / BUNDLE.index).read_bytes())
            return folder.stat().st_ino == self.inode and bool(index == json.loads(self.index))
        except (OSError, ValueError):
            return False


@dataclass(frozen=True)
class Bundle:
    """One version of a bundle, whatever becomes of its folder."""

    path: Path  # with no link in it, since a link may be pointed at another version
    manifest: Manifest
    files: dict[str, int]  # bytes by name
    graph: Graph
    text: TextAssets
    snapshot: Snapshot | None = None  # None if `open_bundle` did not make it

    @property
    def id(self) -> str:
        """Twelve hex digits that every copy of this bundle shares, whatever files it has gained."""
        return short_id(json.loads(self.as_opened().index))

    def as_opened(self) -> Snapshot:
        return self.snapshot or Snapshot.take(self.path)

    def expected(self) -> Expected:
        return Expected.model_validate_json(self.as_opened().expected)

    def is_in_place(self) -> bool:
        """Whether the folder at `path` was not moved, deleted, or replaced by another bundle."""
        return self.snapshot is None or self.snapshot.describes(self.path)

    def check_in_place(self) -> None:
        if not self.is_in_place():
            raise DsaEdgeError(
                f"{self.path} was moved or replaced after it was opened. Start again to use what is there."
            )

    def weight_bytes(self) -> dict[str, int]:
        """Returns the weights' sizes, by part of the model."""
        architecture = self.manifest.architecture
        parts = {name: block.part for block in architecture.blocks for name in block.tensors()}
        parts |= dict.fromkeys(prefixed("embedding", table_tensors(0, 0)), "embedding")
        parts |= dict.fromkeys(architecture.host_tensors(), "layer embeddings, on disk")
        parts |= dict.fromkeys(architecture.draft_tensors(), "draft")
        parts |= dict.fromkeys(architecture.vision_tensors(), "vision")
        sizes = dict.fromkeys(("attention", "ffn", "router", "embedding", "head"), 0)
        for name, spec in architecture.tensors().items():
            part = "router" if spec.role == "router" else parts.get(name, "head")
            sizes[part] = sizes.get(part, 0) + spec.nbytes
        return sizes


def open_bundle(path: str | Path, cache: str | None = None) -> Bundle:
    """Opens a bundle, having checked its version and every checksum. `cache` replaces the type of its KV cache."""
    dtype = None if cache is None else cache_type(cache)
    folder = Path(os.path.realpath(Path(path).expanduser()))  # Path.resolve raises for a loop of links
    with BUNDLE.unchanged(folder):
        manifest, files = BUNDLE.open(folder)
        weights, mapping = load_weights(folder)
        manifest = lift(manifest, weights)
        if dtype:
            manifest = manifest.model_copy(
                update={"architecture": manifest.architecture.with_options(cache_type=dtype)}
            )
        graph = make_graph(manifest.architecture, weights, mapping)
        return Bundle(folder, manifest, files, graph, TextAssets.load(folder, files), Snapshot.take(folder))


def write_bundle(folder: Path, manifest: Manifest, graph: Graph, text: TextAssets, expected: Expected) -> None:
    """Fills an empty folder, normally one from `atomic.staged_folder`."""
    graph.save(folder)
    text.save(folder)
    (folder / EXPECTED_FILE).write_text(expected.model_dump_json(), encoding="utf-8")
    BUNDLE.seal(folder, manifest)
