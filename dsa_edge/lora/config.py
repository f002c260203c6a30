"""adapter_config.json: the settings that merging follows, and those that it cannot."""

import re
import reprlib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError, field_validator

from dsa_edge.errors import DsaEdgeError, explain

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
HOW_TO_MERGE = (
    "Merge it with PEFT, as in `PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(NEW)`, "
    "save the tokenizer in NEW too, and give that folder."
)
HOW_TO_FUSE = (
    "Merge it with `mlx_lm.fuse --model BASE --adapter-path ADAPTER --save-path NEW --dequantize`, and give NEW."
)
Value = TypeVar("Value")
Settings = TypeVar("Settings", bound=BaseModel)

# These initializations take something out of the base's weights, and the adapter is trained against the rest.
_CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|lora_ga", re.I)
# Labels, the settings of training, and choices that the saved tensors show for themselves. With any other key set,
# such as layer_replication, the adapter may be more than a low-rank change to the base's own matrices.
_HARMLESS = re.compile(
    r"_.*|peft_type|auto_mapping|peft_version|task_type|inference_mode|lora_dropout|bias|lora_bias|fan_in_fan_out"
    r"|(target|exclude)_modules|layers_(to_transform|pattern)|megatron_core|qalora_group_size"
    r"|(target_)?modules_to_tie|(megatron|loftq|eva|corda|lora_ga|velora|monteclora|runtime)_config"
    r"|merge_weights|lora_dtype|(unsloth|lorap|loraplus)_.*"
)


class AdapterConfig(BaseModel, extra="allow"):
    """An adapter's settings, with the defaults that PEFT applies."""

    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    ensure_weight_tying: bool = False

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _keys_are_patterns(cls, patterns: dict[str, Any] | None) -> dict[str, Any] | None:
        for pattern in patterns or ():
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression") from error
        return patterns

    @classmethod
    def of(cls, settings: dict[str, Any], path: Path) -> "AdapterConfig":
        """Refuses what cannot be merged."""
        if "peft_type" not in settings:
            raise DsaEdgeError(
                f"{path} has no peft_type, and dsa-edge merges only PEFT's LORA. Merge it with the tool that trained "
                f"it. Is it an mlx-lm adapter? {HOW_TO_FUSE}"
            )
        kind = settings["peft_type"]
        if kind != "LORA":
            raise DsaEdgeError(f"{path} has peft_type = {kind!r}, and dsa-edge merges only PEFT's LORA. {HOW_TO_MERGE}")
        config = validated(cls, settings, path)
        refused = [key for key, value in (config.model_extra or {}).items() if value and not _HARMLESS.fullmatch(key)]
        if _CHANGES_THE_BASE.fullmatch(str(config.init_lora_weights)):
            refused.append("init_lora_weights")
        if refused:
            setting = f"{refused[0]} = {reprlib.repr(settings[refused[0]])}"
            raise DsaEdgeError(f"{path} has {setting}, which dsa-edge does not merge. {HOW_TO_MERGE}")
        return config

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        """Returns what multiplies the product of a module's two matrices."""
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        return float(alpha / self.rank(module) ** (0.5 if self.use_rslora else 1))

    def trains_a_copy_of(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save or ()))

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((tokens for name, tokens in indices.items() if module.endswith(name)), [])


def validated(kind: type[Settings], settings: dict[str, Any], path: Path) -> Settings:
    """Validates the settings in one of a model's files."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise DsaEdgeError(f"{path} is invalid: {explain(error)}. Correct it.") from error


def _for_module(patterns: dict[str, Value] | None, module: str, default: Value) -> Value:
    """Returns the value of the first pattern that matches the last parts of the module's name."""
    return next((value for key, value in (patterns or {}).items() if re.search(rf"(^|\.)({key})$", module)), default)
