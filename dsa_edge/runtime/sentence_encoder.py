"""A sentence encoder in ONNX, on one core of the CPU. Its folder is laid out as sentence-transformers saves one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from pydantic import BaseModel, TypeAdapter, ValidationError

from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError, explain, require
from dsa_edge.files import read_json_value, read_text

WORK_BYTES = 256 << 20  # that embedding one text may take
_PROCESS_BYTES = 150 * 10**6  # of the daemon's process for an embedder, beside its weights
_USUAL_FILE = "model.onnx"
_WHOLE_OUTPUT = "sentence_embedding"  # of a graph that pools by itself
_USUAL_LENGTH = 512
_NO_LENGTH = 10**9  # transformers writes a larger number for no limit
_CHARACTERS_A_TOKEN = 64  # a text with more is refused without being tokenized

# Each pooling by its name, with the older key that chose it. Several are joined in the order of those keys.
_POOLINGS: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.max(axis=0)),
    "mean": ("mean_tokens", lambda states: states.mean(axis=0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(axis=0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda states: np.average(states, 0, np.arange(1, len(states) + 1))),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}


def find_graph(folder: Path) -> Path:
    """Finds the folder's only .onnx file, or else model.onnx, beside which repositories keep quantized ones."""
    if not folder.is_dir():
        raise DsaEdgeError(f"{folder} is no folder. Name the one that holds a sentence encoder's tokenizer.json.")
    found = [path for path in sorted(folder.rglob("*.onnx")) if not path.name.startswith("._")]
    chosen = found if len(found) == 1 else [path for path in found if path.name == _USUAL_FILE]
    if len(chosen) != 1:
        raise DsaEdgeError(f"{folder} holds {len(found)} .onnx files. It needs one, and tokenizer.json.")
    return chosen[0]


def embedder_bytes(folder: Path) -> int:
    """Estimates the memory that the daemon takes for an embedder, with any weights that lie beside the graph."""
    graph = find_graph(folder)
    files = [path for path in graph.parent.iterdir() if path.name.startswith(graph.name)]
    return sum(path.stat().st_size for path in files) + _PROCESS_BYTES


def unit(vectors: Array) -> Array:
    scaled: Array = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)
    return scaled


class SentenceEncoder:
    """The tokenizer and the graph. It runs one text at a time, so no text changes another's result."""

    def __init__(self, folder: Path) -> None:
        require("cpu", "A sentence encoder", "onnxruntime")
        import onnxruntime

        graph = find_graph(folder)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        try:
            self.tokenizer = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self.outputs = [value.name for value in self._session.get_outputs()]
            self.run(self.tokenizer.encode("A trial.").ids)
        except Exception as error:  # neither library has one class for its errors
            raise DsaEdgeError(f"{folder} is no sentence encoder: {' '.join(str(error).split())}") from error

    def run(self, tokens: Sequence[int], output: str | None = None) -> Array:
        """Returns the rows of an output, by default the first: one for each token, or one for the text."""
        ids = np.array([tokens], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        known["position_ids"] = np.arange(len(tokens))[None]
        inputs = {value.name: known[value.name] for value in self._session.get_inputs()}
        [states] = self._session.run([output or self.outputs[0]], inputs)
        rows: Array = states.reshape(-1, states.shape[-1]).astype(np.float32)
        return rows


class _Module(BaseModel):
    type: str
    path: str = ""


class _Settings(BaseModel, extra="allow"):
    """The keys that matter here, of all the folder's JSON files together."""

    max_seq_length: int | None = None
    model_max_length: float | None = None
    max_position_embeddings: int | None = None
    do_lower_case: bool = False
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _Layout(NamedTuple):
    modules: list[str]  # after the transformer
    settings: _Settings


def _read_layout(folder: Path) -> _Layout:
    """Reads how the model pools. A folder that does not say has the usual mean, normalized."""

    def read(name: str | Path, kind: Any, absent: Any) -> Any:
        path = folder / name
        try:
            return TypeAdapter(kind).validate_python(read_json_value(path)) if path.exists() else absent
        except ValidationError as error:
            raise DsaEdgeError(f"{path} is invalid: {explain(error)}. Download it again.") from error

    usual = [_Module(type="Pooling", path="1_Pooling"), _Module(type="Normalize")]
    modules = read("modules.json", list[_Module], usual)
    kinds = [module.type.rpartition(".")[2] for module in modules]
    values: dict[str, Any] = {}
    for name, key in (("config.json", "max_position_embeddings"), ("tokenizer_config.json", "model_max_length")):
        values[key] = read(name, dict[str, Any], {}).get(key)
    names = [Path("sentence_bert_config.json"), Path("config_sentence_transformers.json")]
    for module, kind in zip(modules, kinds, strict=True):
        if kind == "Pooling":
            names.append(Path(module.path, "config.json"))
            if modules is not usual and not (folder / names[-1]).exists():
                raise DsaEdgeError(f"{folder} lacks {names[-1]}, which says how it pools. Download that too.")
    for file in names:
        values |= read(file, _Settings, _Settings()).model_dump(exclude_unset=True)
    return _Layout([kind for kind in kinds if kind != "Transformer"], _Settings.model_validate(values))


class Embedder:
    """Embeds texts as sentence-transformers would, but refuses one that it would cut."""

    def __init__(self, folder: Path) -> None:
        self._encoder = SentenceEncoder(folder)
        modules, settings = _read_layout(folder)
        self._whole = _WHOLE_OUTPUT in self._encoder.outputs
        self._normalizes = "Normalize" in modules
        self._lowers = settings.do_lower_case
        self._prompt = settings.prompts.get(settings.default_prompt_name or "") or ""
        mode = settings.pooling_mode
        keyed = [name for name, (key, _) in _POOLINGS.items() if getattr(settings, f"pooling_mode_{key}", False)]
        self._poolings = [mode] if isinstance(mode, str) else mode or keyed or ["mean"]
        unknown = {*modules, *self._poolings} - {"Pooling", "Normalize", *_POOLINGS}
        if unknown and not self._whole:
            raise DsaEdgeError(
                f"{folder} ends in {min(unknown)}, which its graph lacks. Export it with {_WHOLE_OUTPUT}."
            )
        if self._prompt and not settings.include_prompt:
            raise DsaEdgeError(f"{folder} leaves its prompt out of the pooling, which is not supported.")
        limits = settings.model_max_length, settings.max_position_embeddings
        stated = [int(limit) for limit in limits if limit and 0 < limit < _NO_LENGTH]
        self.max_tokens = settings.max_seq_length or min(stated, default=_USUAL_LENGTH)
        self.dimensions = len(self.embed(self.tokenize("A trial.")))

    def tokenize(self, text: str) -> list[int]:
        """Returns a text's tokens. Its error is a predicate, such as "has 600 tokens, and ..."."""
        takes = f"the embedder takes {self.max_tokens:,} tokens. Split it."
        if len(text) > _CHARACTERS_A_TOKEN * self.max_tokens:
            raise DsaEdgeError(f"has {len(text):,} characters, and {takes}")
        text = self._prompt + text
        tokens: list[int] = self._encoder.tokenizer.encode(text.lower() if self._lowers else text).ids
        if len(tokens) > self.max_tokens:
            raise DsaEdgeError(f"has {len(tokens):,} tokens, and {takes}")
        return tokens

    def embed(self, tokens: Sequence[int]) -> Array:
        if self._whole:
            [vector] = self._encoder.run(tokens, _WHOLE_OUTPUT)
        else:
            states = self._encoder.run(tokens)
            vector = np.concatenate([_POOLINGS[name][1](states) for name in self._poolings])
        return (unit(vector) if self._normalizes else vector).astype(np.float32)
