"""The windows of tokens that export fits to: a text, topped up with the model's own samples."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.manifest import Calibration
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.windows import BUILT_IN_TEXT, UserText, calibration_windows, spread_windows, windows_in
from dsa_edge.export.model.linear import Int8Linear
from dsa_edge.export.model.network import Layer, Network, is_large, state_bytes
from dsa_edge.export.recipe import CalibrationSettings
from dsa_edge.progress import Progress
from dsa_edge.runtime.tokenizer import Tokenizer

MIN_WINDOWS = 2  # one to fit to and one to hold out
_SAMPLES = 2  # in a window: many short samples come faster than a few long ones
_SEED_SHARE = 8  # each starts from a passage of an eighth of a window
_MOST_SAMPLES = 64  # that are written at once
_MOST_HELD = 10 * 10**9  # weights of a mixture of experts that may sample text
CACHE_BYTES = 2 * 10**9  # the most that their KV cache may take, in a large model


def can_sample(architecture: Architecture) -> bool:
    """Whether export may hold all of a model's layers, as it must for the model to write text."""
    return not architecture.has_experts or architecture.stored_weights <= _MOST_HELD


def read_calibration(
    path: Path | None, tokenizer: Tokenizer, settings: CalibrationSettings, max_context: int
) -> UserText:
    """Reads the user's calibration text, or the built-in one."""
    window = min(settings.window, max_context)
    text = UserText.read(path or BUILT_IN_TEXT, tokenizer, window, settings.windows + settings.held_out)
    return text if path else replace(text, name="built-in")


@dataclass(frozen=True)
class SamplingPlan:
    """How the model samples calibration text: the one stage of export that holds every layer at once."""

    architecture: Architecture
    samples: int
    length: int  # tokens in each

    @property
    def batch(self) -> int:
        fitting = CACHE_BYTES // self._cache_bytes if is_large(self.architecture) else _MOST_SAMPLES
        return max(1, min(self.samples, _MOST_SAMPLES, fitting))

    @property
    def weight_bytes(self) -> int:
        return self.architecture.stored_weights * (1 if is_large(self.architecture) else 4)

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.batch * self._cache_bytes if self.samples else 0

    @property
    def _cache_bytes(self) -> int:
        return max(1, state_bytes(self.architecture, self.length, torch.float32))

    def write(self, network: Network, seeds: Tensor, random: torch.Generator, progress: Progress) -> Tensor:
        """Samples from the model, at temperature 1, until each seed is `length` tokens long."""
        whole = with_all_layers(network)
        return torch.cat([self._continue(whole, some, random, progress) for some in seeds.split(self.batch)])

    def _continue(self, network: Network, seeds: Tensor, random: torch.Generator, progress: Progress) -> Tensor:
        states = network.new_states(len(seeds), self.length)
        pieces = [seeds]
        for _ in progress.track(range(seeds.shape[1], self.length), "Sampling calibration text"):
            pieces.append(sample(network.logits(network(pieces[-1], states=states)[:, -1]), random))
        return torch.cat(pieces, dim=1)


class CalibrationSet:
    """Refuses a short text when it is made, which is before any weight is loaded."""

    def __init__(
        self, text: UserText, tokenizer: Tokenizer, settings: CalibrationSettings, architecture: Architecture
    ) -> None:
        self._tokenizer = tokenizer
        self._size = size = min(settings.window, architecture.max_context)
        if windows_in(text.tokens, size, tokenizer.opening) < MIN_WINDOWS:
            raise DsaEdgeError(
                f"The calibration text {text.name} is too short: {len(text.tokens):,} tokens, where "
                f"{MIN_WINDOWS * size:,} are needed. Give a longer text, or omit --calibration."
            )
        split = calibration_windows(text.tokens, size, settings.windows, settings.held_out, tokenizer.opening)
        self._real, self.held_out = map(torch.as_tensor, split)
        self._wanted = settings.windows
        self._missing = settings.windows - len(self._real) if can_sample(architecture) else 0
        self.record = Calibration(
            name=text.name,
            sha256=text.sha256,
            tokens=(len(self._real) + self._missing) * size,
            sampled_tokens=self._missing * (size - _SAMPLES * (size // _SEED_SHARE)),
            held_out_tokens=self.held_out.numel(),
        )

    def sampling_plan(self, architecture: Architecture) -> SamplingPlan:
        return SamplingPlan(architecture, self._missing * _SAMPLES, ceil_div(self._size, _SAMPLES))

    def fitting_windows(self, network: Network, random: torch.Generator, progress: Progress) -> Tensor:
        """Returns int64 [windows, size], in random order."""
        windows = [self._real]
        if self._missing:
            progress.note(
                f"The calibration text fills {len(self._real)} windows; the model writes {self._missing} more."
            )
            samples = self.sampling_plan(network.architecture).write(network, self._seeds(), random, progress)
            windows.append(samples.view(self._missing, -1)[:, : self._size])
        elif len(self._real) < self._wanted:
            progress.note(
                f"The calibration text fills {len(self._real)} of {self._wanted} windows, and this model is too large "
                "to write more. A longer --calibration gives its experts better codes."
            )
        joined = torch.cat(windows)
        return joined[torch.randperm(len(joined), generator=random)]

    def _seeds(self) -> Tensor:
        """Picks passages of the text. For a chat model, every third becomes a user's message."""
        tokenizer = self._tokenizer
        length = self._size // _SEED_SHARE
        body = self._real[:, len(tokenizer.opening) :].flatten().tolist()
        seeds = spread_windows(body, length, self._missing * _SAMPLES, tokenizer.opening)
        if tokenizer.has_template:
            for seed in seeds[::3]:
                for cut in range(length, 0, -1):  # the longest passage that fits beside the template
                    passage = "".join(tokenizer.decode_stream(seed[:cut].tolist()))
                    turn = tokenizer.encode_chat([{"role": "user", "content": passage}])
                    if len(turn) == length:
                        seed[:] = np.array(turn)
                        break
        return torch.as_tensor(seeds)


def with_all_layers(network: Network) -> Network:
    """Loads every layer, so that the model can sample text. A large model's are in INT8."""
    return replace(
        network, layers=[_in_int8(layer) if is_large(network.architecture) else layer for layer in network.layers]
    )


def _in_int8(layer: Layer) -> Layer:
    return Layer(
        module.replace(linears={name: linear.with_members(Int8Linear) for name, linear in module.linears.items()})
        for module in layer.blocks
    )


def sample(logits: Tensor, random: torch.Generator) -> Tensor:
    """Returns one token for each row, as int64 [rows, 1]."""
    cumulative = logits.softmax(dim=-1).cpu().cumsum(dim=-1).to(logits.device)  # on a GPU, cumsum does not repeat
    uniform = torch.rand(len(logits), 1, generator=random) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, uniform)
