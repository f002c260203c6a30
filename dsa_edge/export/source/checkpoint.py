"""Reading a Hugging Face checkpoint. Everything that can be refused is, before the weights load."""

from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import safe_open
from torch import Tensor

from dsa_edge.bundle.manifest import SamplingDefaults, Source
from dsa_edge.bundle.store import TextAssets
from dsa_edge.checkpoint_weights import AGAIN, UNUSED_SUFFIX, tensor_holders
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export import device
from dsa_edge.export.families import read_config
from dsa_edge.export.families.llama import LlamaConfig
from dsa_edge.export.families.vision import VisionLanguageConfig
from dsa_edge.export.model.network import Network
from dsa_edge.export.source.assembly import assemble
from dsa_edge.export.source.experts import fuse, held_name, is_fused
from dsa_edge.export.source.text import read_templates, read_tokenizer, sampling_defaults, template_tokens, turn_ends
from dsa_edge.export.vision.encoder import read_encoder, vision_tensors
from dsa_edge.hub import BRING_THE_ORIGINAL, ModelFiles, locate, nested_adapters, read_json, text_name, weights_folder
from dsa_edge.lora.config import HOW_TO_MERGE, WEIGHTS_FILE, validated
from dsa_edge.lora.merge import EMBEDDING, HEAD, Adapter
from dsa_edge.progress import SILENT, Progress

_PIECE = 1 << 24  # values that are checked at once


class TensorReader:
    """Reads tensors with the adapter merged, and remembers which, so that none is left out silently."""

    def __init__(self, folder: Path, adapter: Adapter | None, config: LlamaConfig) -> None:
        self._folder = folder
        self._adapter = adapter
        self._holders = tensor_holders(folder)
        reads_images = isinstance(config, VisionLanguageConfig)
        names = ((text_name(stored, reads_images) if config.multimodal else stored, stored) for stored in self._holders)
        self._stored = {held_name(name): stored for name, stored in names if name}
        self._seen = set[str]()
        if adapted := [name for name in self._stored if ".lora_" in name or ".base_layer." in name]:
            raise DsaEdgeError(f"The checkpoint has the tensor {adapted[0]}, of a LoRA adapter. {HOW_TO_MERGE}")
        if packed := [name for name in self._stored if name.endswith(".qweight")]:
            raise DsaEdgeError(f"The checkpoint has the tensor {packed[0]}, of GPTQ or AWQ. {BRING_THE_ORIGINAL}")

    def files_left_out(self) -> list[str]:
        """Lists unused weight files, except consolidated.safetensors, in which Mistral repeats its weights."""
        known = {*self._holders.values(), *self._folder.glob("consolidated*"), self._folder / WEIGHTS_FILE}
        others = set(self._folder.glob("*.safetensors")) - known
        return [*sorted(path.name for path in others), *nested_adapters(self._folder)]

    def take(self, name: str, shape: tuple[int, ...], mapped: bool = False) -> Tensor:
        """Returns the tensor in FP32, in memory of its own. One that is `mapped` takes no adapter."""
        name = held_name(name)
        if (fused := fuse(self.take, self._stored, name, shape)) is not None:
            return fused
        tensor = self._adapter.merge(name, self._read) if self._adapter and not mapped else self._read(name, mapped)
        self._seen.add(name)  # also where the adapter has replaced it
        if tensor.shape != shape and is_fused(name) and tensor.ndim == len(shape):
            tensor = tensor.mT.contiguous()
        if tensor.shape != shape:
            advice = "Check that the adapter belongs to this base." if self._adapter else AGAIN
            raise DsaEdgeError(f"{name} is {list(tensor.shape)}, but config.json implies {list(shape)}. {advice}")
        return tensor if mapped else tensor.to(device.current())

    def check_all_taken(self, config: LlamaConfig) -> None:
        for name in self._stored.keys() & config.unused_tensors():
            self._seen.add(name)
            if self._adapter:
                self._adapter.merge(name, self._read)
        head = f"{HEAD}.weight"
        embedding = f"{EMBEDDING}.weight"
        if config.tie_word_embeddings and head in self._stored and not self._read(head).equal(self._read(embedding)):
            raise DsaEdgeError(f"{head} differs from the embedding. Set tie_word_embeddings to false.")
        if unused := [n for n in self._stored if n not in self._seen and not n.endswith(UNUSED_SUFFIX)]:
            raise DsaEdgeError(
                f"The checkpoint has the tensor {unused[0]}, for which its config.json has no place. "
                "Use a plain checkpoint."
            )
        if self._adapter:
            self._adapter.check_all_merged()

    def _read(self, name: str, mapped: bool = False) -> Tensor:
        if name not in self._stored:
            raise DsaEdgeError(f"The checkpoint lacks the tensor {name}. {AGAIN}")
        # Through a mapped file, torch would turn a Ctrl-C during the read into a ValueError.
        with safe_open(self._holders[self._stored[name]], "pt", backend="mmap" if mapped else "pread") as file:
            tensor: Tensor = file.get_tensor(self._stored[name])
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise DsaEdgeError(f"{name} is {tensor.dtype}. Use an FP32, FP16 or BF16 checkpoint.")
        if not mapped:
            tensor = tensor.to("cpu" if self._adapter else device.current(), torch.float32, copy=True)
        is_bound = tensor.ndim == 0 and not tensor.isnan()  # of a clipped product, which may be infinite
        if (
            name not in self._seen
            and not is_bound
            and not all(x.float().sum().isfinite() for x in tensor.view(-1).split(_PIECE))
        ):
            raise DsaEdgeError(f"{name} holds NaN or infinite values. {AGAIN}")
        self._seen.add(name)
        return tensor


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
        """Returns the FP32 model. Every tensor is checked now, but a layer is read again whenever it is used."""
        reader = self.reader()
        if unread := reader.files_left_out():
            progress.note(f"Warning: the export leaves out {', '.join(unread)}, as transformers does.")
        network = assemble(_merged_config(self.config, self.adapter), reader.take)
        for _ in network.layers:
            pass
        if isinstance(self.config, VisionLanguageConfig):
            for _ in read_encoder(self.config, reader.take):
                pass
        reader.check_all_taken(self.config)
        return network

    def vision_tensors(self) -> Tensors:
        """Returns what a bundle holds beyond a text model's tensors, if the model reads images."""
        if not isinstance(self.config, VisionLanguageConfig):
            return {}
        return vision_tensors(self.config, self.reader().take)

    def reader(self) -> TensorReader:
        return TensorReader(self.weights_folder(), self.adapter, self.config)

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
    adapter = (
        Adapter(files.adapter, config.tie_word_embeddings, isinstance(config, VisionLanguageConfig))
        if files.adapter
        else None
    )
    architecture = _merged_config(config, adapter).architecture()
    if files.source.base:
        progress.note(f"Merging the adapter {files.source.model} into {files.source.base.model}.")
    return Weights(files, config, architecture, adapter)


def open_checkpoint(model: str, progress: Progress = SILENT, base: Source | None = None) -> Checkpoint:
    """Opens a checkpoint or a LoRA adapter. `base` replaces the base that an adapter names."""
    weights = open_weights(Source(model=model, revision=None, base=base), progress)
    files = weights.files
    config = weights.config
    for part in config.left_out():
        progress.note(f"The export leaves out {part}.")
    spelled = template_tokens(files)
    templates = read_templates(files)
    needed = "\n".join(filter(None, [*templates, spelled.get("eos_token")]))
    tokenizer, vocabulary = read_tokenizer(files, weights.architecture.vocabulary, needed, config.tokens_without_rows)
    text = TextAssets(tokenizer, *templates)
    if isinstance(config, VisionLanguageConfig) and not (config.image_processor and text.template):
        absent = "chat template" if config.image_processor else "preprocessor_config.json"
        raise DsaEdgeError(f"{model} reads images, but lacks its {absent}. Save its processor with save_pretrained().")
    stops = {vocabulary.get(spelled.get("eos_token", "")), *turn_ends(text, spelled)}
    for path in (holder / name for holder in files.folders for name in ("config.json", "generation_config.json")):
        ends = validated(_StopTokens, read_json(path), path).eos_token_id
        stops.update(ends if isinstance(ends, list) else [ends])
    stop_tokens = sorted(stop for stop in stops if stop is not None)
    generation = files.newest("generation_config.json")
    sampling = sampling_defaults(read_json(generation), generation)
    return Checkpoint(files, config, weights.architecture, weights.adapter, text, spelled, stop_tokens, sampling)


def _merged_config(config: LlamaConfig, adapter: Adapter | None) -> LlamaConfig:
    if adapter is None:
        return config
    changes = {"vocab_size": adapter.vocabulary(config.vocab_size), "tie_word_embeddings": adapter.is_tied()}
    return config.model_copy(update=changes)
