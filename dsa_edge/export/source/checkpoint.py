"""Reading a Hugging Face checkpoint. Everything that can be refused is, before the weights load."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from dsa_edge.bundle.manifest import SamplingDefaults, Source
from dsa_edge.bundle.store import TextAssets
from dsa_edge.checkpoint_weights import tensor_holders
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Tensors
from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.export.families import read_config
from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.export.families.vision import VisionLanguageConfig
from dsa_edge.export.model.network import Network
from dsa_edge.export.source.assembly import assemble
from dsa_edge.export.source.chat_settings import read_templates, sampling_defaults, template_tokens
from dsa_edge.export.source.tensors import TensorReader
from dsa_edge.export.source.tokens import read_tokenizer, turn_ends
from dsa_edge.export.vision.weights import read_encoder, vision_tensors
from dsa_edge.hub import ModelFiles, locate, read_json, weights_folder
from dsa_edge.lora.merge import Adapter
from dsa_edge.progress import SILENT, Progress


class _StopTokens(BaseModel):
    eos_token_id: int | list[int | None] | None = None


@dataclass(frozen=True)
class Weights:
    """The part of a checkpoint that computes, without its tokenizer."""

    files: ModelFiles
    config: LlamaConfig
    architecture: Architecture
    adapter: Adapter | None  # `architecture` is that of the merged model, and `config` the base's

    @property
    def source(self) -> Source:
        return self.files.source

    def fingerprint(self) -> object:
        """Changes when the checkpoint does."""
        files = sorted(set(tensor_holders(self.weights_folder()).values()))
        return self, [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]

    def load(self, progress: Progress = SILENT) -> Network:
        """The model in FP32. Every tensor is checked now, but a layer is read again whenever it is used."""
        reader = self.reader()
        if unread := reader.files_left_out():
            progress.note(f"Warning: the export leaves out {', '.join(unread)}, as transformers does.")
        network = assemble(_merged_config(self.config, self.adapter), reader.take)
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
        return vision_tensors(self.config, self.reader().take)

    def reader(self) -> TensorReader:
        return TensorReader(self.weights_folder(), self.adapter, self.config.multimodal)

    def weights_folder(self) -> Path:
        return weights_folder(self.source.base or self.source)


@dataclass(frozen=True)
class Checkpoint(Weights):
    text: TextAssets
    template_tokens: dict[str, str]
    stop_tokens: list[int]
    sampling: SamplingDefaults | None


def open_weights(wanted: Source, progress: Progress = SILENT) -> Weights:
    files = locate(wanted)
    config = read_config(files.checkpoint, (files.source.base or files.source).model, files.adapter)
    adapter = Adapter(files.adapter, config.tie_word_embeddings) if files.adapter else None
    architecture = _merged_config(config, adapter).architecture()
    if files.source.base:
        progress.note(f"Merging the adapter {files.source.model} into {files.source.base.model}.")
    return Weights(files, config, architecture, adapter)


def open_checkpoint(model: str, progress: Progress = SILENT, base: Source | None = None) -> Checkpoint:
    """`model` may be a LoRA adapter. `base` then replaces the base that it names."""
    weights = open_weights(Source(model=model, revision=None, base=base), progress)
    files = weights.files
    config = weights.config
    architecture = weights.architecture
    spelled = template_tokens(files)
    templates = read_templates(files)
    needed = "\n".join(filter(None, [*templates, spelled.get("eos_token")]))
    tokenizer, vocabulary = read_tokenizer(files, architecture.vocabulary, needed, config.tokens_without_rows)
    text = TextAssets(tokenizer, *templates)
    if isinstance(config, VisionLanguageConfig) and not (config.image_processor and text.template):
        absent = "chat template" if config.image_processor else "preprocessor_config.json"
        raise DsaEdgeError(f"{model} reads images, but lacks its {absent}. Save its processor with save_pretrained().")
    stops = {vocabulary.get(spelled.get("eos_token", "")), *turn_ends(text, spelled)}
    for path in (holder / name for holder in files.folders for name in ("config.json", "generation_config.json")):
        try:
            ends = _StopTokens.model_validate(read_json(path)).eos_token_id
        except ValidationError as error:
            raise DsaEdgeError(f"{path} is invalid: {explain(error)}. Correct it.") from error
        stops.update(ends if isinstance(ends, list) else [ends])
    stop_tokens = sorted(stop for stop in stops if stop is not None)
    generation = files.newest("generation_config.json")
    sampling = sampling_defaults(read_json(generation), generation)
    return Checkpoint(files, config, architecture, weights.adapter, text, spelled, stop_tokens, sampling)


def _merged_config(config: LlamaConfig, adapter: Adapter | None) -> LlamaConfig:
    if adapter is None:
        return config
    changes = {"vocab_size": adapter.vocabulary(config.vocab_size), "tie_word_embeddings": adapter.is_tied()}
    return config.model_copy(update=changes)
