"""Training the draft layer on the tuned model's own states, and rounding it to INT4."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dsa_edge.description.architecture import DRAFT, DRAFT_PARTS, Architecture
from dsa_edge.description.blocks.attention import FREQUENCIES
from dsa_edge.description.tensors import Array, Tensors, ceil_div, prefixed
from dsa_edge.description.weights import pack_codes, unpack_codes
from dsa_edge.export.compression.compress import quantize_linear
from dsa_edge.export.compression.refit import Moments
from dsa_edge.export.device import computing, half_precision, to_numpy
from dsa_edge.export.model.block import Hook, rms_norm
from dsa_edge.export.model.draft import DraftNetwork
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.tuning.optimizer import Muon
from dsa_edge.export.tuning.student import Student
from dsa_edge.export.tuning.trainer import FULL_BATCH, Schedule
from dsa_edge.progress import SILENT, Progress

DEPTHS, DEPTH_WEIGHT = 3, 0.8  # the guesses in a row that it trains on, and what each counts beside the one before
TEMPERATURE = 0.7  # of the model's distribution as a target. A guess holds only if it is the very token drawn
MATRIX_RATE, VECTOR_RATE = 0.025, 0.003
USERS_WEIGHT = 0.25  # of the user's text in the choice of tokens, however short it is
_WARM_UP, _ROPE_BASE, _FITTING_WINDOWS = 0.02, 10_000.0, 16
_GPU_SHARE, _CPU_BYTES = 0.35, 1e9  # of the free memory, for the states that are held at once


class Batch(NamedTuple):
    windows: Tensor
    states: Tensor  # [the two taps and the final state, windows, rows, hidden]


def commonest(own: Array, users: Array, vocabulary: int, count: int) -> Array:
    """Of equally rare tokens the lowest are taken, which a tokenizer has learnt first."""
    shares = [np.bincount(text.ravel(), minlength=vocabulary) / max(text.size, 1) for text in (own, users)]
    ranked = np.argsort(-(1 - USERS_WEIGHT) * shares[0] - USERS_WEIGHT * shares[1], kind="stable")
    return np.sort(ranked[:count]).astype(np.int32)


class DraftTrainer:
    """The model's states cost more than the layer's own step, so each is used several times while it is held."""

    def __init__(
        self, student: Student, architecture: Architecture, scan: Tensors, choices: Array, batch: int, seed: int
    ) -> None:
        """`scan` has the model's head. `batch` is the number of windows that the student takes at once."""
        assert architecture.draft
        self._student, self._architecture, self._taps, self._batch = (
            student,
            architecture,
            architecture.draft.taps,
            batch,
        )
        self._random, device = torch.Generator().manual_seed(seed), student.device
        self._head, form = _cut_head(scan, architecture, choices), architecture.head_format
        self._choices = torch.as_tensor(choices, device=device).long()
        self._exact_head = student.network.head[self._choices]

        def ones(size: int) -> Tensor:
            return torch.ones(size, device=device)

        def tensor(array: Array) -> Tensor:
            return torch.tensor(array, device=device)

        linears = {}
        norms = {}
        for projection in (architecture.draft_fusion, *architecture.draft_model.projections.values()):
            weight = torch.randn(projection.outputs, projection.inputs, generator=self._random).to(device)
            weight = weight * (0.3 if projection.residual else 1) / projection.inputs**0.5
            linears[projection.name] = Linear(weight.requires_grad_())
            if projection.norm:
                norms[projection.name] = ones(projection.inputs).requires_grad_()
        norms |= {
            "input": ones(DRAFT_PARTS * architecture.hidden),
            "head": student.network.norm.clone().requires_grad_(),
        }
        matrix = tensor(form.matrix(self._head, "head")).T.to(self._exact_head.dtype).contiguous()
        bias = tensor(self._head["head.bias"]).requires_grad_()
        pairs = architecture.draft_model.block_tensors()[FREQUENCIES].shape[0]
        frequencies = _ROPE_BASE ** -(torch.arange(pairs, device=device) / pairs)
        head = Linear(matrix, tensor(self._head["head.mean"]), bias)
        self.network = DraftNetwork(architecture, frequencies, norms, linears, head)
        self._vectors = [bias, *(norm for norm in self.network.norms.values() if norm.requires_grad)]

    def train(self, windows: Array, progress: Progress) -> None:
        self._even_out(self.states(windows[:_FITTING_WINDOWS]))
        size, passes = min(FULL_BATCH, self._batch * 2), Schedule.of(self._architecture).draft_passes
        steps = passes * ceil_div(len(windows), size)
        matrices = Muon([linear.weight for linear in self.network.linears.values()])
        vectors, batches = torch.optim.Adam(self._vectors, betas=(0.9, 0.99)), self._batches(windows, size, passes)
        for step in progress.track(range(steps), "Training the draft layer"):
            batch = next(batches)
            with torch.enable_grad(), half_precision(self._student.device):
                loss = self._loss(batch)
            loss.backward()
            share = min(1, (step + 1) / (_WARM_UP * steps)) * (1 - step / steps)
            matrices.step(share * MATRIX_RATE)
            vectors.param_groups[0]["lr"] = share * VECTOR_RATE
            vectors.step()
            vectors.zero_grad()

    def acceptance(self, windows: Array) -> float:
        """How often the first guess is the model's likeliest token."""
        hits = []
        for start in range(0, len(windows), self._batch):
            batch = self.states(windows[start : start + self._batch])
            with half_precision(self._student.device):
                guessed = self._choices[next(self._guesses(batch, 1)).argmax(dim=-1)]
                likeliest = [self._student.network.logits(final[1:]).argmax(dim=-1) for final in batch.states[-1]]
            hits.append(guessed == torch.stack(likeliest))
        return float(torch.cat(hits).float().mean())

    def tensors(self, windows: Array) -> Tensors:
        """As a bundle stores them. GPTQ rounds the matrices, by their inputs on the first of these windows."""
        network, form, inputs = self.network, self._architecture.head_format, defaultdict[str, list[Tensor]](list)

        def keep(name: str, x: Tensor) -> Tensor:
            inputs[name] += x.float().split(1)
            return x

        batch = self.states(windows[:_FITTING_WINDOWS])
        with half_precision(self._student.device):
            list(self._guesses(batch, 2, keep))
        tensors = self._head | {FREQUENCIES: to_numpy(network.frequencies)}
        tensors["head.bias"] = to_numpy(cast(Tensor, network.head.bias))
        for name, linear in network.linears.items():
            with computing(SILENT):
                packed = quantize_linear(Linear(linear.weight.detach()), Moments.of(inputs.pop(name)), form)
            tensors |= prefixed(_stored_name(name), packed | {"saliency": np.ones_like(packed["mean"])})
        # With no mean, a zero stays a zero, and a lone row reads none of its weights.
        tensors["fusion.bias"] = tensors["fusion.bias"] - tensors["fusion.mean"] @ form.matrix(tensors, "fusion")
        tensors["fusion.mean"] = np.zeros_like(tensors["fusion.mean"])
        norms = {f"{_stored_name(name)}.norm": to_numpy(norm) for name, norm in network.norms.items()}
        return prefixed(DRAFT, tensors | norms)

    def states(self, windows: Array) -> Batch:
        """The last batch is filled up, since compiled code takes one size."""
        tokens = torch.as_tensor(windows, device=self._student.device)
        states = self._exact_head.new_empty(DRAFT_PARTS - 1, *tokens.shape, self._architecture.hidden)
        for start in range(0, len(tokens), self._batch):
            some = tokens[torch.arange(start, start + self._batch, device=tokens.device) % len(tokens)]
            for held, found in zip(states, self._student.dense_states(some, [*self._taps, -1]), strict=True):
                held[start : start + self._batch] = found[: len(tokens) - start]
        return Batch(tokens, states)

    def _batches(self, windows: Array, size: int, passes: int) -> Iterator[Batch]:
        device, each = self._student.device, (DRAFT_PARTS - 1) * windows.shape[1] * self._exact_head[0].nbytes
        room = _CPU_BYTES
        if device.type == "cuda":
            torch.cuda.empty_cache()
            room = _GPU_SHARE * torch.cuda.mem_get_info()[0]
        pieces = ceil_div(len(windows), max(int(room / each), size))
        held = size * ceil_div(len(windows), pieces * size)
        for start in range(0, len(windows), held):
            tokens, states = self.states(windows[start : start + held])
            for _ in range(passes):
                for some in torch.randperm(len(tokens), generator=self._random).to(device).split(size):
                    yield Batch(tokens[some], states[:, some])
            del states

    def _even_out(self, batch: Batch) -> None:
        """A few channels of a residual stream dwarf the rest, so each input is scaled to the same size."""
        parts = self._student.network.embedding[batch.windows], *batch.states.float()
        squares = [
            rms_norm(x[:, 1:], x.new_ones(1), self._architecture.norm_epsilon).square().mean(dim=(0, 1)) for x in parts
        ]
        self.network.norms["input"].copy_((torch.cat(squares) + 1e-3).rsqrt())

    def _guesses(self, batch: Batch, depths: int, hook: Hook | None = None) -> Iterator[Tensor]:
        embedded = self._student.network.embedding[batch.windows].to(batch.states.dtype)
        return self.network.guesses(embedded, list(batch.states), depths, hook)

    def _loss(self, batch: Batch) -> Tensor:
        truth = functional.linear(self._student.network.head_inputs(batch.states[-1].float()), self._exact_head)
        wanted, losses = (truth / TEMPERATURE).softmax(dim=-1), []
        for depth, logits in enumerate(self._guesses(batch, DEPTHS)):
            surprise = -(wanted[:, depth + 1 :][:, : logits.shape[1]] * logits.log_softmax(dim=-1)).sum(dim=-1)
            losses.append(DEPTH_WEIGHT**depth * surprise.mean())
        return torch.stack(losses).sum()


def _stored_name(name: str) -> str:
    return name if name in ("input", "fusion", "head") else f"layers.0.{name}"


def _cut_head(tensors: Tensors, architecture: Architecture, choices: Array) -> Tensors:
    """The columns of the model's scan for these tokens."""
    form, name = architecture.head_format, architecture.head.name
    codes = pack_codes(unpack_codes(tensors[f"{name}.codes"])[:, choices])
    scales = form.pack_scales(np.ascontiguousarray(form.unpack_scales(tensors, name)[:, choices]))
    vectors = {"mean": tensors[f"{name}.mean"], "bias": tensors[f"{name}.bias"][choices], "choices": choices}
    return prefixed("head", {"codes": codes, **scales, **vectors})
