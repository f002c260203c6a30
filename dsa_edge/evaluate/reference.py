"""The source checkpoint in FP32, as transformers runs it, with its adapter merged if it has one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from dsa_edge.bundle.manifest import Source
from dsa_edge.checkpoint_weights import check_weights
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.tensors import Array
from dsa_edge.errors import DsaEdgeError
from dsa_edge.hub import ADAPTER_FILE, find_again, locate, text_name, weights_folder
from dsa_edge.lora.config import HOW_TO_MERGE
from dsa_edge.lora.merge import Adapter

ROWS = 1024  # in one call of the model
_SPARE_BYTES = 2 * 10**9  # for activations, logits and what the allocator keeps back


@contextmanager
def quietly() -> Iterator[None]:
    """Holds back transformers' advice, which is meant for those who call it themselves."""
    verbosity = transformers.utils.logging.get_verbosity()
    transformers.utils.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.utils.logging.set_verbosity(verbosity)


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many kinds for a bad folder
        reason = str(error).strip().partition("\n")[0]
        raise DsaEdgeError(
            f"The source checkpoint did not load: {reason} If it has moved, name it with --reference."
        ) from error


def auto_class(config: Any, reads_images: bool) -> Any:
    """Returns the class that builds transformers' model. Ministral 3's text model comes only with its encoder."""
    as_text = not reads_images and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if as_text else transformers.AutoModelForImageTextToText


def _load(source: Source, reads_images: bool) -> Any:
    """Loads the checkpoint, hiding an adapter's files, which transformers would load only if PEFT is installed."""
    with _loading(), TemporaryDirectory() as links:
        for path in weights_folder(source).resolve().iterdir():
            if not ADAPTER_FILE.fullmatch(path.name):
                Path(links, path.name).symlink_to(path)
        config = transformers.AutoConfig.from_pretrained(links, trust_remote_code=False)
        model, report = auto_class(config, reads_images).from_pretrained(
            links, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    # transformers drops a tensor that it has no place for, and fills a missing one with random numbers.
    extra, missing = (sorted(filter(text_name, report[kind])) for kind in ("unexpected_keys", "missing_keys"))
    if strays := extra or missing:
        fault = "has the extra" if extra else "lacks the"
        advice = HOW_TO_MERGE if any(".lora_" in name for name in strays) else "Name another with --reference."
        raise DsaEdgeError(f"{source.model} {fault} tensor {strays[0]}, so it cannot be the reference. {advice}")
    return model


@torch.no_grad()
def _merge(model: Any, folder: Path, reads_images: bool) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    adapter = Adapter(folder, embedding.weight is head.weight, reads_images)
    if not adapter.is_tied():
        head.weight = torch.nn.Parameter(head.weight.data)
    parameters = {
        name: parameter for own, parameter in model.named_parameters() if (name := text_name(own, reads_images))
    }
    for name in sorted(parameters):  # a head that was tied comes before the embedding that it starts from
        parameters[name].data = adapter.merge(name, lambda base: parameters[base].data.clone())
    adapter.check_all_merged()
    model.config.get_text_config().vocab_size = len(embedding.weight)


class Reference:
    def __init__(self, source: Source, architecture: Architecture, moved_to: str | None = None) -> None:
        """Loads a bundle's source onto the CPU. Other weights than those that `source` records are refused."""
        transformers.utils.logging.disable_progress_bar()
        with _loading():
            files = locate(find_again(source, moved_to))
        check_weights(source, files)
        self._model = _load(files.source.base or files.source, bool(architecture.vision))
        if files.adapter:
            _merge(self._model, files.adapter, bool(architecture.vision))
        config = self._model.config.get_text_config()
        sizes = config.vocab_size, config.hidden_size, config.num_hidden_layers
        if sizes != (architecture.vocabulary, architecture.hidden, architecture.layers):
            raise DsaEdgeError(
                f"{files.source.model} is not this bundle's source. Name the right one with --reference."
            )
        self._architecture = architecture
        self.device = "cpu"
        # transformers chooses LongRoPE's table by the last position of each call.
        self._first_rows = max(ROWS, architecture.long_rope.beyond + 1 if architecture.long_rope else 0)

    def use_gpu(self, length: int) -> None:
        """Moves the model to torch's GPU, if that has room for it and for a text of so many tokens."""
        blocks = self._architecture.blocks_of(Attention)
        cache = sum(2 * block.kv_heads * block.head_size * length for block in blocks)
        heads = max((block.heads for block in blocks), default=0)
        scores = 3 * heads * min(length, self._first_rows) * length  # with their mask and their softmax
        needed = self._model.get_memory_footprint() + 4 * (cache + scores) + _SPARE_BYTES
        if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > needed:
            self.device = "cuda"
            self._model.to(self.device)

    @torch.no_grad()
    def hidden(self, tokens: Sequence[int]) -> Array:
        """Returns the head's inputs. Logits, being far larger, are made from these a few rows at a time.

        A long text goes through in pieces, so that attention's scores never take the square of its length.
        """
        starts = range(self._first_rows, len(tokens), ROWS)
        cache = dict[str, Any]()
        states = []
        for piece in torch.tensor([tokens], device=self.device).tensor_split(list(starts), dim=1):
            outputs = self._model.base_model(piece, use_cache=bool(starts), **cache)
            # The cache goes back in under the name that it came out with, which depends on transformers' version.
            cache = {name: value for name, value in outputs.items() if isinstance(value, transformers.Cache)}
            states.append(outputs.last_hidden_state[0].numpy(force=True))
        return np.concatenate(states)

    @torch.no_grad()
    def logits(self, hidden: Array) -> Array:
        logits: Array = self._model.get_output_embeddings()(torch.from_numpy(hidden).to(self.device)).numpy(force=True)
        config = self._model.config.get_text_config()
        logits = logits / float(getattr(config, "logits_scaling", 1))  # Granite divides after its head
        cap = getattr(config, "final_logit_softcapping", None)
        return cap * np.tanh(logits / cap) if cap else logits
