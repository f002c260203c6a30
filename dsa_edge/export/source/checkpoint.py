"""Reading a Hugging Face checkpoint. Everything that can be refused is, before the weights load."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
from pydantic import BaseModel, ValidationError

from dsa_edge.bundle.manifest import SamplingDefaults, Source
from dsa_edge.bundle.store import TOKENIZER_FILE, TextAssets
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Tensors
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.export.families import read_config
from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.export.families.vision import VisionLanguageConfig
from dsa_edge.export.model.network import Network
from dsa_edge.export.source.chat_settings import read_templates, sampling_defaults, template_tokens
from dsa_edge.export.source.tensors import AGAIN, TensorReader, tensor_holders
from dsa_edge.export.vision.weights import read_encoder, vision_tensors
from dsa_edge.files import read_text
from dsa_edge.hub import ModelFiles, locate, read_json, weights_folder
from dsa_edge.lora.merge import Adapter
from dsa_edge.progress import SILENT, Progress


class _StopTokens(BaseModel):
    eos_token_id: int | list[int | None] | None = None


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: LlamaConfig
    architecture: Architecture
    text: TextAssets
    template_tokens: dict[str, str]
    stop_tokens: list[int]
    sampling: SamplingDefaults | None = None
    adapter: Adapter | None = None  # `architecture` is that of the merged model, and `config` the base's

    def fingerprint(self) -> object:
        """Changes when the checkpoint does."""
        files = sorted(set(tensor_holders(self._weights_folder()).values()))
        return self, [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]

    def load(self, progress: Progress = SILENT) -> Network:
        """The model in FP32. Every tensor is checked now, but a layer is read again whenever it is used."""
        reader = TensorReader(self._weights_folder(), self.adapter, self.config.multimodal)
        if unread := reader.files_left_out():
            progress.note(f"Warning: the export leaves out {', '.join(unread)}, as transformers does.")
        network = _merged_config(self.config, self.adapter).network(reader.take)
        for _ in network.layers:
            pass
        if isinstance(self.config, VisionLanguageConfig):
            for _ in read_encoder(self.config, reader.take):
                pass
        reader.check_all_taken(self.config.tie_word_embeddings)
        return network

    def vision_tensors(self) -> Tensors:
        """What a bundle holds beyond a text model's tensors, if the model reads images."""
        if not isinstance(self.config, VisionLanguageConfig):
            return {}
        return vision_tensors(self.config, TensorReader(self._weights_folder(), self.adapter, True).take)

    def _weights_folder(self) -> Path:
        return weights_folder(self.source.base or self.source)


def open_checkpoint(
    model: str, progress: Progress = SILENT, revision: str | None = None, base: Source | None = None
) -> Checkpoint:
    """`model` may be a LoRA adapter. `base` then replaces the base that it names."""
    files = locate(Source(model=model, revision=revision, base=base))
    config = read_config(files.checkpoint, (files.source.base or files.source).model)
    adapter = Adapter(files.adapter, config.tie_word_embeddings) if files.adapter else None
    architecture, folder = _merged_config(config, adapter).architecture(), files.text
    for name, settings in (("config.json", config), ("adapter_config.json", adapter.config if adapter else None)):
        if settings and (unknown := settings.unknown_keys()):
            progress.note(
                f"Warning: {name} has keys that dsa-edge does not know, and ignores: {', '.join(unknown)}. "
                "If one changes what the model computes, the bundle will differ from the model."
            )
    _note_adapter(files, progress)

    options = {**read_json(folder / "special_tokens_map.json"), **read_json(folder / "tokenizer_config.json")}
    spelled = template_tokens(options)
    text, vocabulary = _text_assets(folder, options)
    if spare := {name for name in config.tokens_without_rows if vocabulary.get(name, 0) >= architecture.vocabulary}:
        text, vocabulary = _without_added(text, spare), {k: v for k, v in vocabulary.items() if k not in spare}
    if max(vocabulary.values()) >= architecture.vocabulary:
        raise DsaEdgeError(
            f"The tokenizer has {len(vocabulary):,} tokens, and the model {architecture.vocabulary:,}. "
            "Use the tokenizer that belongs to this model."
        )
    if isinstance(config, VisionLanguageConfig) and not (config.image_processor and text.template):
        absent = "chat template" if config.image_processor else "preprocessor_config.json"
        raise DsaEdgeError(f"{model} reads images, but lacks its {absent}. Save its processor with save_pretrained().")
    stops = {vocabulary.get(spelled.get("eos_token", ""))}
    holders = [holder for holder in (files.checkpoint, files.adapter) if holder]
    for path in (holder / name for holder in holders for name in ("config.json", "generation_config.json")):
        try:
            ends = _StopTokens.model_validate(read_json(path)).eos_token_id
        except ValidationError as error:
            raise DsaEdgeError(f"{path} is invalid: {explain(error)}. Correct it.") from error
        stops.update(ends if isinstance(ends, list) else [ends])
    stop_tokens = sorted(stop for stop in stops if stop is not None)
    generation = files.newest("generation_config.json")
    sampling = sampling_defaults(read_json(generation), generation)
    return Checkpoint(files.source, config, architecture, text, spelled, stop_tokens, sampling, adapter)


def _merged_config(config: LlamaConfig, adapter: Adapter | None) -> LlamaConfig:
    if adapter is None:
        return config
    changes = {"vocab_size": adapter.vocabulary(config.vocab_size), "tie_word_embeddings": adapter.is_tied()}
    return config.model_copy(update=changes)


def _note_adapter(files: ModelFiles, progress: Progress) -> None:
    if files.adapter == files.checkpoint:
        progress.note(
            f"Merging the adapter in {files.source.model} into the weights beside it. "
            "If they hold it already, move the adapter's files out of the folder."
        )
    elif files.source.base:
        progress.note(f"Merging the adapter {files.source.model} into {files.source.base.model}.")


def _without_added(text: TextAssets, names: set[str]) -> TextAssets:
    """The tokenizer then spells these out as it does any other text."""
    definition = json.loads(text.tokenizer)
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["content"] not in names]
    return replace(text, tokenizer=json.dumps(definition, ensure_ascii=False))


def _text_assets(folder: Path, options: dict[str, Any]) -> tuple[TextAssets, dict[str, int]]:
    path = folder / TOKENIZER_FILE
    if not path.is_file():
        raise DsaEdgeError(f"{folder} has no {TOKENIZER_FILE}. Save the tokenizer there with save_pretrained().")
    definition = read_text(path)
    try:
        vocabulary = tokenizers.Tokenizer.from_str(definition).get_vocab()
    except Exception as error:  # tokenizers raises nothing narrower
        raise DsaEdgeError(f"{path} is not a tokenizer ({error}). {AGAIN}") from error
    return TextAssets(definition, *read_templates(folder, options)), vocabulary
