"""Comparing export's FP32 model with transformers' own, so that no setting that we do not read can change it unseen.

Both run only the first layers of each kind, and transformers' model holds one layer at a time.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from dsa_edge.description.tensors import Array
from dsa_edge.description.vision import FilledFrame, Tiles, Vision
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.reference import auto_class, quietly
from dsa_edge.evaluate.windows import passage_tokens
from dsa_edge.export.device import to_numpy
from dsa_edge.export.families.llama import Take
from dsa_edge.export.families.vision import VisionLanguageConfig
from dsa_edge.export.model.network import Network
from dsa_edge.export.source.assembly import LAYER_ROWS
from dsa_edge.export.source.checkpoint import Checkpoint
from dsa_edge.export.vision.encoder import Encoder, frame_side, read_encoder
from dsa_edge.hub import read_json, text_name
from dsa_edge.lora.merge import HEAD
from dsa_edge.ops.frames import PIXELS, PLACES, cut_patches
from dsa_edge.runtime.tokenizer import Tokenizer

MAX_ERROR = 1e-3  # as a share of the outputs' size. Rounding in FP32 gives about a thousandth of this
_TOKENS = 128
_LAYERS_OF_A_KIND = 2  # the second shows what depends on a layer's number
# transformers refuses some values of these, though none of them can change a logit.
_NOT_SHOWN = {"use_cache", "return_dict", "initializer_range", "dtype", "torch_dtype"}
_NO_TOKENS = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}  # Gemma 4 needs the first


def check_parity(checkpoint: Checkpoint, network: Network) -> None:
    """Fails unless `network`, and the checkpoint's vision encoder, compute what transformers does."""
    config = checkpoint.config
    architecture = network.architecture
    tokenizer = Tokenizer(checkpoint.text, checkpoint.template_tokens)
    tokens = [passage_tokens(tokenizer, min(_TOKENS, architecture.max_context))]
    take = checkpoint.reader().take
    side = frame_side(architecture.vision) if architecture.vision else 0
    frame = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)

    with _running_transformers(checkpoint):
        model = _streaming_model(checkpoint.weights_folder(), network, take, tokens[0])
        chosen = _skip_later_layers(model, network)
        logits = model(input_ids=torch.tensor(tokens), use_cache=False).logits
        features = _features(model, config, frame) if isinstance(config, VisionLanguageConfig) else None
        del model

    hidden = network.embed(torch.tensor(tokens))
    for index in chosen:
        hidden = network.layers[index](hidden)
    _compare(checkpoint, "logits", to_numpy(network.logits(hidden)), to_numpy(logits))
    if isinstance(config, VisionLanguageConfig) and features is not None:
        encoder = Encoder(dict(read_encoder(config, take)), architecture)
        _compare(checkpoint, "image features", to_numpy(encoder(frame)), to_numpy(features))


def _compare(checkpoint: Checkpoint, outputs: str, ours: Array, theirs: Array) -> None:
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) if ours.shape == theirs.shape else np.inf
    if not error <= MAX_ERROR:
        unknown = checkpoint.config.unknown_keys()
        suspects = f"Of its config.json, dsa-edge does not know {', '.join(unknown)}. " if unknown else ""
        raise DsaEdgeError(
            f"dsa-edge does not compute {checkpoint.source.model} as transformers does: their {outputs} differ by "
            f"{error:.1%}. {suspects}docs/export.md lists what is supported."
        )


@contextmanager
def _running_transformers(checkpoint: Checkpoint) -> Iterator[None]:
    """Runs transformers on the CPU, wherever export computes, and explains its failures."""
    try:
        with torch.no_grad(), torch.device("cpu"), quietly():
            yield
    except (DsaEdgeError, MemoryError, OSError):
        raise
    except Exception as error:  # transformers raises many kinds for a config that it does not take
        raise DsaEdgeError(
            f"transformers {transformers.__version__} cannot run {checkpoint.source.model}, so export cannot check its "
            f"own reading of it: {' '.join(str(error).split()):.300} Correct config.json, or upgrade transformers."
        ) from error


def _streaming_model(folder: Path, network: Network, take: Take, tokens: list[int]) -> Any:
    """Builds transformers' model so that a layer's weights are in memory only while it runs.

    Of a table of per-layer embeddings, only the rows of these tokens are written, and so take memory.
    """
    with TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(_arithmetic(read_json(folder / "config.json"))))
        config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    config.get_text_config().vocab_size = network.architecture.vocabulary  # an adapter may have added tokens
    kind = auto_class(config, bool(network.architecture.vision))
    # Buffers, such as RoPE's table, are computed as usual. Only parameters are made without memory.
    with nn.modules.module.register_module_parameter_registration_hook(_without_memory):  # type: ignore[arg-type]
        model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()

    def read(stored: str, size: torch.Size) -> Tensor | None:
        name = text_name(stored, bool(network.architecture.vision))
        if name == LAYER_ROWS:
            table = torch.empty(size)
            table[tokens] = take(name, tuple(size), mapped=True)[tokens].float()
            return table
        return take(name, tuple(size)) if name else None

    def fill(prefix: str, module: nn.Module, *_: object, names: Iterable[str] | None = None) -> None:
        sizes = {name: tensor.shape for name, tensor in module.state_dict().items()}
        found = {name: read(prefix + name, sizes[name]) for name in (sizes if names is None else names)}
        module.load_state_dict({name: x for name, x in found.items() if x is not None}, strict=False, assign=True)

    stacks = {f"{name}.": module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    for prefix, stack in stacks.items():
        for number, layer in enumerate(stack):
            layer.register_forward_pre_hook(partial(fill, f"{prefix}{number}."))
            layer.register_forward_hook(_release)
    outside = [name for name in model.state_dict() if not name.startswith((*stacks,))]
    shared = f"{HEAD}.weight" if network.architecture.tied else None
    fill("", model, names=[name for name in outside if name != shared])
    if network.architecture.tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    return model


def _arithmetic(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a config without the settings of training and generation that could keep transformers from running it."""
    shown = {key: value for key, value in settings.items() if key not in _NOT_SHOWN} | _NO_TOKENS
    if text := settings.get("text_config"):
        shown["text_config"] = _arithmetic(text)
    return shown


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def _release(layer: nn.Module, *_: object) -> None:
    layer.to("meta")


def _skip_later_layers(model: Any, network: Network) -> list[int]:
    """Makes all but the first layers of each kind pass their input on, and returns those that still run.

    Two layers are of one kind if our description and transformers' modules both give them the same settings.
    """
    layers = next(module for name, module in model.named_modules() if text_name(f"{name}.") == "model.layers.")
    seen = Counter[str]()
    chosen = []
    for index, layer in enumerate(layers):
        blocks = [block.model_dump(exclude={"layer"}) for block in network.architecture.layer(index)]
        kind = repr([blocks, _settings(layer)])
        seen[kind] += 1
        if seen[kind] <= _LAYERS_OF_A_KIND:
            chosen.append(index)
        else:
            layers[index] = _Skipped(layer)
    return chosen


class _Skipped(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.attention_type = getattr(layer, "attention_type", None)  # by which some models choose a layer's mask

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        return hidden_states


def _settings(layer: nn.Module) -> list[object]:
    return [
        (type(module).__name__, key, value)
        for module in layer.modules()
        for key, value in vars(module).items()
        if isinstance(value, int | float | str) and key != "layer_idx"
    ]


def _features(model: Any, config: VisionLanguageConfig, frame: Array) -> Tensor:
    """Returns the [tokens, parts, hidden] that the connectors of transformers' encoder give for a frame."""
    vision = config.architecture().vision
    assert vision
    names = [config.encoder_names["connectors.0.out"]]
    names += [str(config.encoder_names["connectors.{}.out"]).format(tap) for tap in range(len(vision.taps))]
    parts: dict[object, Tensor] = {}
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda _, __, y, name=name: parts.update({name: y}))
    result = model.model.get_image_features(*_image_inputs(config, vision, frame))
    if vision.window:  # its connector has the tokens in the order of their windows
        parts[names[0]] = result.pooler_output[0]
    return torch.stack([parts[name].flatten(0, -2) for name in names], dim=1)


def _image_inputs(config: VisionLanguageConfig, vision: Vision, frame: Array) -> list[Tensor]:
    """Lays a frame out as the family's processor does: one tile, or else patches in the order of their tokens."""
    pixels = torch.tensor(frame * np.array(vision.pixel_scale) + vision.pixel_offset).float().permute(2, 0, 1)
    if isinstance(vision.framing, Tiles):
        return [pixels[None, None]]
    if isinstance(vision.framing, FilledFrame):
        inputs = cut_patches(vision, frame).as_inputs(vision)
        levels = torch.tensor(inputs[PIXELS][None, :, : 3 * vision.patch**2] + 1) / 2
        return [levels, torch.tensor(inputs[PLACES][None, :, [1, 0]]).long()]
    across = len(frame) // vision.token_side
    cut = pixels.reshape(3, 1, across, vision.merge, vision.patch, across, vision.merge, vision.patch)
    repeated = cut.repeat_interleave(getattr(config.vision_config, "temporal_patch_size", 1), dim=1)
    patches = repeated.permute(2, 5, 3, 6, 0, 1, 4, 7).flatten(0, 3).flatten(1)
    return [patches, torch.tensor([[1, across * vision.merge, across * vision.merge]])]
