"""Phi-3, Phi-3.5 and Phi-4: Llama with fused matrices, often with LongRoPE, and in Phi-4-mini with partial RoPE."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from dsa_edge.export.families.llama import LlamaConfig, PartialRopeConfig

_PUBLISHED_CODE = ("configuration_phi3.Phi3Config", "modeling_phi3.Phi3ForCausalLM")  # transformers now has the same


class Phi3Config(PartialRopeConfig):
    model_types = ("phi3",)
    modules = LlamaConfig.modules | {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}

    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    rms_norm_eps: PositiveFloat = 1e-5
    sliding_window: PositiveInt | None = None

    @classmethod
    def normalized(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Renames LongRoPE from "su" or "yarn", and drops the pointer to the release's own copy of the code."""
        for name in ("rope_parameters", "rope_scaling"):
            if isinstance(settings.get(name), dict):
                section = settings[name] = dict(settings[name])
                if (section.get("rope_type") or section.get("type")) in ("su", "yarn"):
                    section["rope_type"] = "longrope"
        code = settings.get("auto_map")
        if isinstance(code, dict):
            used = (str(code[key]) for key in ("AutoConfig", "AutoModelForCausalLM") if key in code)
            settings["auto_map"] = None if all(name.endswith(_PUBLISHED_CODE) for name in used) else code
        return super().normalized(settings)

    def biased(self) -> set[str]:
        return set()

    def window(self) -> int | None:
        return self.sliding_window
