"""Finding a model's files, in folders or on Hugging Face: a checkpoint, or an adapter and its base."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsa_edge.bundle.manifest import Source
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import read_text
from dsa_edge.lora.config import CONFIG_FILE, HOW_TO_FUSE, HOW_TO_MERGE, WEIGHTS_FILE, AdapterConfig

SMALL_FILES = [
    *("config.json", "generation_config.json", "*token*.json", "*.jinja"),
    *("*adapter_config.json", "quant*_config.json", "*processor_config.json", "chat_template.json"),
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json", "adapter_model.*"]
BRING_THE_ORIGINAL = (
    "dsa-edge does its own rounding, so bring the FP16 or BF16 safetensors checkpoint that it was made from. "
    "On Hugging Face, the model card names that as its base model."
)
ADAPTER_FILE = re.compile(
    r"adapter_config\.json|((\d+_)?adapter|(.*[_.-])?lora(?![a-z])).*\.(safetensors|bin|pth?|npz)", re.I
)
_MLX_FILE = re.compile(r"(\d+_)?adapters\.(safetensors|npz)")  # with a number, it is a step of the training


@dataclass(frozen=True)
class ModelFiles:
    source: Source  # finds the same files again
    checkpoint: Path  # holds config.json; the weights may not be there yet
    adapter: Path | None = None

    @property
    def folders(self) -> list[Path]:
        """The adapter's folder, if there is one, and then the checkpoint's."""
        return [self.adapter, self.checkpoint] if self.adapter else [self.checkpoint]

    def newest(self, name: str) -> Path:
        """Returns the adapter's file of this name if it has one, and otherwise the checkpoint's."""
        return self.adapter / name if self.adapter and (self.adapter / name).exists() else self.checkpoint / name


def locate(wanted: Source) -> ModelFiles:
    """Finds a model's files. An adapter's base is `wanted.base`, or else the one that its config names."""
    folder, source = fetch(wanted.model, SMALL_FILES, wanted.revision)
    if not (folder / CONFIG_FILE).exists():
        _check_checkpoint(folder, source)
        return ModelFiles(source, folder)
    config = AdapterConfig.of(read_json(folder / CONFIG_FILE), folder / CONFIG_FILE)
    if not (weights_folder(source) / WEIGHTS_FILE).is_file():
        raise DsaEdgeError(f"{wanted.model} has no {WEIGHTS_FILE}. dsa-edge reads safetensors only: save it as such.")
    if wanted.base is None and _has_weights(folder):
        raise DsaEdgeError(
            f"{wanted.model} is ambiguous: it holds an adapter beside whole weights, into which that may be merged "
            f"already. If those weights are the adapter's base, export with `--base {wanted.model}`. If they are the "
            "merged model, give --base the model that it was trained on, or move the adapter's files away."
        )
    if not (wanted.base or config.base_model_name_or_path):
        raise DsaEdgeError(f"{wanted.model} is an adapter that does not name its base. Give that with --base.")
    named = wanted.base or Source(model=str(config.base_model_name_or_path), revision=config.revision)
    try:
        base_folder, base = fetch(named.model, SMALL_FILES, named.revision)
        if (base_folder / CONFIG_FILE).exists() and not base_folder.samefile(folder):
            raise DsaEdgeError(f"{named.model} holds an adapter too. {HOW_TO_MERGE}")
        _check_checkpoint(base_folder, base)
    except DsaEdgeError as error:
        raise DsaEdgeError(
            f"The base of the adapter {wanted.model} cannot be used. {error} "
            "Name the base with `export --base`. For `tune` and `eval`, put the adapter's files in the base's folder, "
            "and give that as --reference."
        ) from error
    return ModelFiles(source.model_copy(update={"base": base}), base_folder, folder)


def find_again(recorded: Source, reference: str | None) -> Source:
    """Says where to look for a bundle's source, which may have moved to `reference`.

    If an adapter's base is gone from its folder, it is the weights beside the adapter, or else the one that it names.
    """
    wanted = recorded.moved_to(reference)
    base = wanted.base
    if base is None or base.revision or Path(base.model).expanduser().is_dir():
        return wanted
    is_beside = _has_weights(Path(wanted.model).expanduser())
    return wanted.model_copy(update={"base": Source(model=wanted.model, revision=None) if is_beside else None})


def weights_folder(source: Source) -> Path:
    folder, _ = fetch(source.model, WEIGHT_FILES, source.revision)
    refuse_adapter(folder, source.model)
    return folder


def fetch(model: str, patterns: list[str], revision: str | None = None) -> tuple[Path, Source]:
    """Returns the folder that holds the files, and the name under which to find the same ones again."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder, Source(model=str(folder.resolve()), revision=None)
    if re.search(r"\.gguf$|gguf:", model, re.I):  # llama.cpp and Ollama name a file of a repository after a colon
        raise _gguf(model)
    if folder.exists() or model.startswith(("/", ".", "~")):
        raise DsaEdgeError(f"{model} is not a folder. Give a checkpoint's folder, or its Hugging Face name.")

    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base with those of its HTTP client
        reason = str(error).strip().partition("\n")[0]
        raise DsaEdgeError(
            f"{model} is not a folder, and Hugging Face did not supply it ({reason}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error
    return folder, Source(model=model, revision=folder.name)


def refuse_adapter(folder: Path, model: str) -> None:
    """Refuses an adapter that is not PEFT's. The weights beside it are its base, which is not the model meant."""
    found = sorted(path.name for path in folder.glob("*") if ADAPTER_FILE.fullmatch(path.name))
    if found and CONFIG_FILE not in found:
        is_mlx = any(map(_MLX_FILE.fullmatch, found))
        advice = "Add that file, or merge it with the tool that trained it and move the adapter's files away."
        raise DsaEdgeError(
            f"{model} holds a LoRA or other adapter ({found[0]}) without PEFT's {CONFIG_FILE}, so it cannot be merged. "
            + (f"Its name is that of an mlx-lm adapter. {HOW_TO_FUSE}" if is_mlx else advice)
        )


def nested_adapters(folder: Path) -> list[str]:
    """Lists adapters in subfolders, where PEFT saves a named one, and a trainer each of its steps."""
    return sorted(str(path.relative_to(folder)) for path in folder.glob(f"*/{CONFIG_FILE}"))


def text_name(name: str, reads_images: bool = False) -> str | None:
    """Renames a multimodal checkpoint's tensor or module as a text-only one would.

    What is not used gives None: an encoder of sound, Qwen3.5's module for further tokens, and unless the export
    `reads_images`, Gemma's and Ministral's vision towers.
    """
    towers = "" if reads_images else "|vision_tower|multi_modal_projector|embed_vision"
    if re.match(rf"(model\.)?(audio_tower|embed_audio{towers})\.|mtp\.", name):
        return None
    name = re.sub(r"^visual\.", "model.visual.", name)  # as Qwen2.5-VL is published
    return re.sub(r"^model\.(language|text)_model\.", "model.", name).removeprefix("language_model.")


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. A missing file gives an empty one."""
    if not path.exists():
        return {}
    try:
        values = json.loads(read_text(path))
    except ValueError as error:
        raise DsaEdgeError(f"{path} is not valid JSON ({error}). Download or copy it again.") from error
    if not isinstance(values, dict):
        raise DsaEdgeError(f"{path} is not a JSON object. Download or copy it again.")
    return values


def _check_checkpoint(folder: Path, source: Source) -> None:
    """Refuses what is not a plain checkpoint. GGUF files are never downloaded, so a name stands for them."""
    model = source.model
    refuse_adapter(folder, model)
    if (any(folder.glob("*.gguf")) or "gguf" in Path(model).name.lower()) and not _has_weights(weights_folder(source)):
        raise _gguf(model)
    if not (folder / "config.json").is_file():
        if nested := nested_adapters(folder):
            raise DsaEdgeError(
                f"{model} is not a model, but has an adapter in a subfolder ({', '.join(nested)}). "
                "Give the folder of the one that you want, on this machine."
            )
        raise DsaEdgeError(
            f"{model} is not a model: it has no config.json. Give a Hugging Face checkpoint, by folder or name."
        )
    settings = read_json(folder / "config.json")
    # AutoGPTQ and AutoAWQ used to keep their settings in files of their own.
    marks = {f"config.json has {key}": settings.get(key) for key in ("quantization_config", "quantization")}
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        marks[f"it has a {name}"] = (folder / name).exists() and {"quant_method": method}
    for mark, section in marks.items():
        if section:
            named = section.get("quant_method") if isinstance(section, dict) else None
            how = f" with {str(named).upper()}" if named else ""
            raise DsaEdgeError(f"{model} is already quantized{how} ({mark}). {BRING_THE_ORIGINAL}")


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors"))


def _gguf(model: str) -> DsaEdgeError:
    return DsaEdgeError(f"{model} is in llama.cpp's GGUF format, which cannot be exported. {BRING_THE_ORIGINAL}")
