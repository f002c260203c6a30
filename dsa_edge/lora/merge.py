"""Merging an adapter into its base, one tensor at a time, so that the merged model is never stored."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dsa_edge.errors import DsaEdgeError
from dsa_edge.hub import read_json, text_name
from dsa_edge.lora.config import CONFIG_FILE, HOW_TO_MERGE, WEIGHTS_FILE, AdapterConfig

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
_WRONG_BASE = "Check that this is the base that the adapter was trained on."
_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(token_adapter\.)?(?:"
    r"(?P<a>lora_A\.weight|lora_embedding_A)|(?P<b>lora_B\.weight|lora_embedding_B)|(?P<b_bias>lora_B\.bias)"
    r"|(?P<magnitude>lora_magnitude_vector(\.weight)?)|(?P<tokens>trainable_tokens_delta)"
    r"|(?P<frozen>(base_layer|original_module)\.weight)"
    r"|(?P<weight>(modules_to_save\.)?weight)|(?P<bias>(base_layer\.|modules_to_save\.)?bias))"
)


class NeedsMergingError(DsaEdgeError):
    """An adapter cannot be applied at run time. The message is a clause that says why."""


@dataclass
class _Module:
    name: str  # as PEFT knew it, which is what the config's patterns match
    keys: dict[str, str] = field(default_factory=dict)  # in the file, by the groups of _KEY


class Adapter:
    """Gives the weights of the model that PEFT runs, by the names of a text-only checkpoint."""

    def __init__(self, folder: Path, base_is_tied: bool, reads_images: bool = False) -> None:
        self.config = AdapterConfig.of(read_json(folder / CONFIG_FILE), folder / CONFIG_FILE)
        self.path = folder / WEIGHTS_FILE
        self._base_is_tied = base_is_tied
        try:
            with safe_open(self.path, "pt") as file:
                self._shapes = {key: tuple(file.get_slice(key).get_shape()) for key in list(file.keys())}
        except SafetensorError as error:
            raise DsaEdgeError(f"{self.path} is cut or damaged ({error}). Download or copy it again.") from error
        self._modules: dict[str, _Module] = {}
        for key in self._shapes:
            match = _KEY.fullmatch(key)
            if not match:
                raise DsaEdgeError(f"{self.path} has the tensor {key}, which dsa-edge does not merge. {HOW_TO_MERGE}")
            if name := text_name(match["module"], reads_images):
                part = next(part for part, text in match.groupdict().items() if text and part != "module")
                self._modules.setdefault(name, _Module(match["module"])).keys[part] = key
        if not self._modules:
            raise DsaEdgeError(f"{self.path} has no tensor for the language model. Save the adapter again.")
        self._merged: set[str] = set()

    def __repr__(self) -> str:
        """Changes when the adapter does."""
        return f"Adapter({self.config!r}, {self.path.stat().st_size}, {self.path.stat().st_mtime_ns})"

    def merge_settings(self) -> dict[str, str]:
        """Returns, by the key of each tensor in the file, the settings that decide what it does."""
        settings: dict[str, str] = {}
        for module in self._modules.values():
            by_part = {
                "a": self.config.scaling(module.name),
                "tokens": self.config.trained_tokens(module.name),
                "weight": [self.config.ensure_weight_tying, self.config.trains_a_copy_of(module.name)],
            }
            settings |= {key: str(by_part.get(part, "")) for part, key in module.keys.items()}
        return settings

    def vocabulary(self, of_base: int) -> int:
        """Returns the merged model's vocabulary. A fine-tune that adds tokens saves its larger embedding."""
        key = self._start(EMBEDDING)
        return self._shapes[key][0] if key else of_base

    def is_tied(self) -> bool:
        """Whether the merged head is tied. PEFT adapts a tied embedding and head separately."""
        if not self._base_is_tied or any("a" in self._keys(table) for table in (EMBEDDING, HEAD)):
            return False
        first = self._start(EMBEDDING)
        second = self._start(HEAD)
        same = first == second or bool(first and second and self._read(first).equal(self._read(second)))
        return same and self._trained_tokens(EMBEDDING) is self._trained_tokens(HEAD)

    def merge(self, name: str, read_base: Callable[[str], Tensor]) -> Tensor:
        """Returns the FP32 tensor `name`, on the CPU. It may change in place what `read_base` gives."""
        module, _, kind = name.rpartition(".")
        keys = self._keys(module)
        self._merged.add(name)
        if kind == "bias":
            bias = self._read(keys["bias"]) if "bias" in keys else read_base(name)
            if "b_bias" in keys:
                bias += self.config.scaling(self._modules[module].name) * self._read(keys["b_bias"], *bias.shape)
            return bias
        if start := self._start(module):
            weight = self._read(start)
        else:
            weight = read_base(f"{EMBEDDING}.weight" if module == HEAD and self._base_is_tied else name)
        if trained := self._trained_tokens(module):
            tokens = self.config.trained_tokens(trained.name)
            if not all(0 <= token < len(weight) for token in tokens):
                raise DsaEdgeError(f"The adapter trains a token beyond the {len(weight):,} of its base. {_WRONG_BASE}")
            weight[tokens] = self._read(trained.keys["tokens"], len(tokens), weight.shape[1])
        if keys.keys() & {"a", "b", "magnitude"}:  # an embedding is stored with its outputs as columns
            self._add_low_rank(self._modules[module], weight.T if module == EMBEDDING else weight)
        return weight

    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Returns each module's lora_A, and its lora_B times the scaling, if the adapter is no more than those."""
        if self.config.use_dora:
            raise NeedsMergingError("it is a DoRA")
        factors = {}
        for name, module in self._modules.items():
            if name in (EMBEDDING, HEAD):
                raise NeedsMergingError(f"it has its own {'embedding' if name == EMBEDDING else 'head'}")
            if module.keys.keys() != {"a", "b"}:
                others = [key for part, key in module.keys.items() if part not in ("a", "b")]
                raise NeedsMergingError(
                    f"it has {min(others or module.keys.values())}, which is not one of a pair of factors"
                )
            rank = self.config.rank(module.name)
            a = self._read(module.keys["a"], rank, *self._shapes[module.keys["a"]][1:])
            b = self._read(
                module.keys["b"], self._shapes[module.keys["b"]][0], rank, *self._shapes[module.keys["b"]][2:]
            )
            factors[name] = a, b * self.config.scaling(module.name)
        return factors

    def check_all_merged(self) -> None:
        for name, module in self._modules.items():
            for part, key in module.keys.items():
                tensor = f"{name}.{'bias' if part.endswith('bias') else 'weight'}"
                if tensor not in self._merged and not (tensor == f"{HEAD}.weight" and self.is_tied()):
                    raise DsaEdgeError(f"The adapter has the tensor {key}, and its base has no {tensor}. {_WRONG_BASE}")

    def _add_low_rank(self, module: _Module, weight: Tensor) -> None:
        """Adds the update to [outputs, inputs]. DoRA then gives each output's weights a learned length."""
        wanted = {"a", "b", "magnitude"} if self.config.use_dora else {"a", "b"}
        if weight.ndim != 2:
            raise DsaEdgeError(f"The adapter changes {module.name}, which is not a matrix. {HOW_TO_MERGE}")
        if module.keys.keys() & {"a", "b", "magnitude"} != wanted:
            raise DsaEdgeError(
                f"The adapter's tensors for {module.name} are not those of {'DoRA' if self.config.use_dora else 'LoRA'}"
                f", which its {CONFIG_FILE} names. Save the adapter again."
            )
        (outputs, inputs) = weight.shape
        rank = self.config.rank(module.name)
        a = self._read(module.keys["a"], rank, inputs)
        b = self._read(module.keys["b"], outputs, rank)
        weight.addmm_(b, a, alpha=self.config.scaling(module.name))
        if self.config.use_dora:
            weight *= (self._read(module.keys["magnitude"], outputs) / weight.norm(dim=1).clamp_min(1e-30))[:, None]

    def _keys(self, module: str) -> dict[str, str]:
        return self._modules[module].keys if module in self._modules else {}

    def _start(self, module: str) -> str | None:
        """Returns the saved matrix that replaces the base's. One that a tied table shares serves the other too."""
        keys = self._keys(module)
        if own := keys.get("weight") or keys.get("frozen"):
            return own
        if not self._base_is_tied or module not in (EMBEDDING, HEAD):
            return None
        other = HEAD if module == EMBEDDING else EMBEDDING
        keys = self._keys(other)
        shared = self.config.ensure_weight_tying or not self.config.trains_a_copy_of(other)
        return (keys.get("weight") if shared else None) or keys.get("frozen")

    def _trained_tokens(self, module: str) -> _Module | None:
        """Returns the module whose trained rows replace some of this table's. A tied head follows the embedding."""
        follows = module == HEAD and self._base_is_tied and not self.config.trains_a_copy_of(HEAD)
        owner = EMBEDDING if follows and "tokens" in self._keys(EMBEDDING) else module
        return self._modules[owner] if "tokens" in self._keys(owner) else None

    def _read(self, key: str, *shape: int) -> Tensor:
        if shape and self._shapes[key] != shape:
            raise DsaEdgeError(
                f"The adapter's {key} is {list(self._shapes[key])}, but its base and its {CONFIG_FILE} imply "
                f"{list(shape)}. {_WRONG_BASE}"
            )
        with torch.device("cpu"), safe_open(self.path, "pt", backend="pread") as file:
            tensor: Tensor = file.get_tensor(key).to(torch.float32, copy=True)
        if not tensor.sum().isfinite():
            raise DsaEdgeError(
                f"The adapter's {key} holds NaN or infinite values. Use an earlier step of its training."
            )
        return tensor
