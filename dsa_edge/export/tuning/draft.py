"""The draft layer in torch: its training on the tuned model's own states, and its rounding to INT4."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dsa_edge.description.architecture import DRAFT, DRAFT_PARTS, Architecture
from dsa_edge.description.blocks.attention import FREQUENCIES
from dsa_edge.description.tensors import Array, Tensors, ceil_div, prefixed
from dsa_edge.export.compression.compress import quantize_linear
from dsa_edge.export.compression.gptq import Moments
from dsa_edge.export.device import computing, half_precision, to_numpy
from dsa_edge.export.model.block import Hook, State, rms_norm
from dsa_edge.export.model.blocks.attention import Attention
from dsa_edge.export.model.blocks.mlp import Mlp
from dsa_edge.export.model.linear import Linear
from dsa_edge.export.model.network import Layer, capped
from dsa_edge.export.tuning.student import Student
from dsa_edge.export.tuning.trainer import FULL_BATCH, Muon, Schedule
from dsa_edge.ops.step import DRAFT_RANKS, usual_draft
from dsa_edge.progress import SILENT, Progress

DEPTHS = 3  # draft tokens in a row that it trains on
DEPTH_WEIGHT = 0.8  # of each, beside the one before
TEMPERATURE = 0.7  # of the model's distribution as a target. Only the very token sampled is accepted
MATRIX_RATE = 0.025
VECTOR_RATE = 0.003
USERS_WEIGHT = 0.25  # of the user's text in the choice of tokens, however short it is
_WARM_UP = 0.02
_DAMPING = 0.01
_PROMPT_SHARE = 1 / 8  # of a window, that stands for a prompt
_ROPE_BASE = 10_000.0
_FITTING_WINDOWS = 16
_GPU_SHARE = 0.35  # of the free memory, for the states that are held at once
_CPU_BYTES = 1e9


@dataclass
class _Chains(State):
    """Keys and values by depth. Row i of each depth belongs to one chain of draft tokens."""

    depths: list[tuple[Tensor, Tensor]] = field(default_factory=list)


class _ChainedAttention(Attention):
    """Lets a chain see the first depth up to its own row, and then only its own later rows."""

    def mix(self, y: Tensor, state: State | None) -> Tensor:
        assert isinstance(state, _Chains) and self.block.window
        queries, keys, values = self.split_heads(y)
        depth = len(state.depths)
        rows = torch.arange(y.shape[1], device=y.device)
        queries, keys = (self.rotate(x, rows + depth).to(values.dtype) for x in (queries, keys))
        group = self.block.read_state.group  # no fused kernel takes both a mask and grouped heads
        state.depths.append((keys.repeat_interleave(group, dim=1), values.repeat_interleave(group, dim=1)))
        behind = rows[:, None] - rows
        first = (behind >= 0) & (behind + depth < self.block.window)
        mask = torch.cat([first, (behind == 0).repeat(1, depth)], dim=1)
        keys, values = (torch.cat(parts, dim=2) for parts in zip(*state.depths, strict=True))
        return functional.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)


class DraftNetwork(nn.Module):
    """Runs the draft layer. `linears` and `norms` are by their projections' names, and "input" is the first norm."""

    def __init__(
        self, architecture: Architecture, frequencies: Tensor, norms: dict[str, Tensor], linears: dict[str, Linear]
    ) -> None:
        super().__init__()
        model = architecture.draft_model
        attention, mlp = model.blocks
        self.norms = {name: nn.Parameter(norm, norm.requires_grad) for name, norm in norms.items()}
        weights = {f"{name}.norm": norm for name, norm in self.norms.items()} | {FREQUENCIES: frequencies}
        self.layer = Layer([_ChainedAttention(attention, model, linears, weights), Mlp(mlp, model, linears, weights)])
        self.frequencies = frequencies
        self.linears = linears
        self._width = model.hidden
        self._epsilon = model.norm_epsilon

    def logits(
        self, embedded: Tensor, states: Sequence[Tensor], depths: int, hook: Hook | None = None
    ) -> Iterator[Tensor]:
        """Yields the logits at each depth d, as [batch, rows - depths, choices]. Row i predicts token i + d + 2.

        `embedded` are a window's tokens, and `states` the model's two taps and its final state there.
        """

        def project(name: str, x: Tensor) -> Tensor:
            centred = self.linears[name].centre(x)
            return self.linears[name].product(hook(name, centred) if hook else centred)

        rows = embedded.shape[1] - depths
        parts = [self._unit(x[:, :rows]) for x in states]
        no_states = [torch.zeros_like(parts[0])] * len(parts)
        parts.append(no_states[0][..., : self._width])
        embedded = self._unit(embedded)
        norm = self.norms["input"].to(parts[0].dtype)
        layer_states = _Chains(), State()
        for depth in range(1, depths + 1):
            x = torch.cat([embedded[:, depth : depth + rows], *parts], dim=-1) * norm
            x = hidden = self.layer(project("fusion", x), layer_states, hook=hook)
            for name in ("bottleneck", "head"):
                x = project(name, rms_norm(x, self.norms[name], self._epsilon))
            yield x
            parts = [*no_states, self._unit(hidden)]

    def _unit(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self._epsilon)


class _ReducedHead(Linear):
    """The model's head times a learnt matrix of few columns. So a rare token's weights follow those of its likes."""

    def __init__(self, head: Tensor, inputs: Tensor, rank: int) -> None:
        """Starts as the principal components of the logits that `head` gives for `inputs`, [rows, hidden]."""
        matrix = head.float()
        shares = (inputs @ matrix.T).softmax(dim=-1).mean(dim=0).sqrt()
        shares = (shares / shares.sum())[:, None]
        matrix = matrix - (shares * matrix).sum(dim=0)  # which no softmax notices
        super().__init__(None, None, (matrix @ inputs.mean(dim=0)).requires_grad_())
        covariance = inputs.T.double().cov()
        covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean())
        matrix = matrix @ torch.linalg.cholesky(covariance).float()
        variances, axes = torch.linalg.eigh((matrix.T @ (shares * matrix)).double())
        sizes = variances.clamp_min(1e-6 * variances[-1]).sqrt()
        usual = sizes[-rank:].median()
        self._basis = (matrix @ (axes * usual / sizes).float()).to(head.dtype)
        self.mixture = (sizes / usual).diag()[:, -rank:].float().contiguous().requires_grad_()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return torch.mm(self._basis, self.mixture.to(self._basis.dtype))


class Batch(NamedTuple):
    windows: Tensor
    states: Tensor  # [the two taps and the final state, windows, rows, hidden]


def commonest(own: Array, users: Array, vocabulary: int, count: int) -> Array:
    """Returns the commonest tokens. Of equally rare ones it takes the lowest, which a tokenizer learnt first."""
    shares = [np.bincount(text.ravel(), minlength=vocabulary) / max(text.size, 1) for text in (own, users)]
    ranked = np.argsort(-(1 - USERS_WEIGHT) * shares[0] - USERS_WEIGHT * shares[1], kind="stable")
    return np.sort(ranked[:count]).astype(np.int32)


class DraftQuality(NamedTuple):
    acceptance: float  # of a draft's first token
    tokens_per_step: float

    @classmethod
    def of_proposals(cls, probabilities: Array, is_right: Array, tokens: int, counted: Array) -> "DraftQuality":
        """Steps through [windows, rows, depths, ranks] as decoding would, with trees of the likeliest `tokens`.

        The proposals are those along the right path. A node off that path is taken to have the same probabilities.
        Steps start only at the [windows, rows] that are `counted`.
        """
        level = np.ones((*probabilities.shape[:2], 1), probabilities.dtype)
        levels = []
        for by_rank in np.moveaxis(probabilities, 2, 0):
            children = (level[..., None] * by_rank[..., None, :]).reshape(*level.shape[:2], -1)
            level = np.sort(children)[..., -tokens:]
            levels.append(level)
        least = np.sort(np.concatenate(levels, axis=-1))[..., -tokens:][..., :1]
        chances = (probabilities * is_right).sum(axis=-1).cumprod(axis=-1)
        gains = []
        for accepted, starts in zip(((chances >= least) & (chances > 0)).sum(axis=-1), counted, strict=True):
            reached = 0
            for row in np.flatnonzero(starts).tolist():
                if row >= reached:
                    gains.append(1 + int(accepted[row]))
                    reached = row + gains[-1]
        return cls(float(is_right[..., 0, 0][counted].mean()), sum(gains) / len(gains))


class DraftTrainer:
    """Trains the draft layer. The model's states cost more than its own step, so each is used several times."""

    def __init__(self, student: Student, architecture: Architecture, choices: Array, batch: int, seed: int) -> None:
        """`batch` is the number of windows that the student takes at once."""
        assert architecture.draft
        self._student = student
        self._architecture = architecture
        self._taps = architecture.draft.taps
        self._batch = batch
        self._random = torch.Generator().manual_seed(seed)
        self._choices = torch.as_tensor(choices, device=student.device).long()
        self._exact_head = student.network.head[self._choices]

    def train(self, windows: Array, progress: Progress) -> None:
        self.network, head = self._start(self.states(windows[:_FITTING_WINDOWS]))
        size = min(FULL_BATCH, self._batch * 2)
        passes = Schedule.of(self._architecture).draft_passes
        steps = passes * ceil_div(len(windows), size)
        matrices = Muon([head.mixture if one is head else one.weight for one in self.network.linears.values()])
        norms = [norm for norm in self.network.norms.values() if norm.requires_grad]
        vectors = torch.optim.Adam([cast(Tensor, head.bias), *norms], betas=(0.9, 0.99))
        batches = self._batches(windows, size, passes)
        for step in progress.track(range(steps), "Training the draft layer"):
            self._learn(next(batches))
            share = min(1, (step + 1) / (_WARM_UP * steps)) * (1 - step / steps)
            matrices.step(share * MATRIX_RATE)
            vectors.param_groups[0]["lr"] = share * VECTOR_RATE
            vectors.step()
            vectors.zero_grad()

    def measure(self, windows: Array, in_answers: Array | None = None) -> DraftQuality:
        """Measures the layer by how often a usual draft has the model's likeliest tokens, after the windows' own.

        In chats that got as far as an answer, only answers count. A template's own text is learnt by heart.
        """
        branches = self._architecture.takes_branches
        rows, step = usual_draft(branches)
        probabilities = []
        is_right = []
        for start in range(0, len(windows), self._batch):
            batch = self.states(windows[start : start + self._batch])
            with half_precision(self._student.device):
                by_depth = (logits.float().softmax(dim=-1) for logits in self._logits(batch, step.passes))
                best = [softmax.topk(DRAFT_RANKS if branches else 1) for softmax in by_depth]
                likeliest = [self._student.network.logits(final[1:]).argmax(dim=-1) for final in batch.states[-1]]
            wanted = torch.stack(likeliest).unfold(1, step.passes, 1)
            probabilities.append(torch.stack([found.values for found in best], dim=2))
            is_right.append(self._choices[torch.stack([found.indices for found in best], dim=2)] == wanted[..., None])
        counted = np.ones((len(windows), windows.shape[1] - step.passes), bool)
        if in_answers is not None and (answered := in_answers[:, 1:][:, : counted.shape[1]]).any():
            counted = answered
        found = to_numpy(torch.cat(probabilities)), to_numpy(torch.cat(is_right))
        return DraftQuality.of_proposals(*found, rows - 1, counted)

    def tensors(self, windows: Array) -> Tensors:
        """Returns the layer as a bundle stores it. GPTQ rounds by the inputs on the first of these windows."""
        network = self.network
        form = self._architecture.head_format
        inputs = defaultdict[str, list[Tensor]](list)

        def keep(name: str, x: Tensor) -> Tensor:
            inputs[name] += x.float().split(1)
            return x

        batch = self.states(windows[:_FITTING_WINDOWS])
        with half_precision(self._student.device):
            list(self._logits(batch, 2, keep))
        tensors = {FREQUENCIES: to_numpy(network.frequencies), "head.choices": to_numpy(self._choices.int())}
        for name, linear in network.linears.items():
            trained = Linear(linear.weight.detach().float(), None, linear.bias)
            with computing(SILENT):
                packed = quantize_linear(trained, Moments.of(inputs.pop(name)), form)
            if name != "head":
                packed["saliency"] = np.ones_like(packed["mean"])
            tensors |= prefixed(_stored_name(name), packed)
        # With no mean, a zero stays a zero, and a lone row reads none of its weights.
        tensors["fusion.bias"] = tensors["fusion.bias"] - tensors["fusion.mean"] @ form.matrix(tensors, "fusion")
        tensors["fusion.mean"] = np.zeros_like(tensors["fusion.mean"])
        norms = {f"{_stored_name(name)}.norm": to_numpy(norm) for name, norm in network.norms.items()}
        return prefixed(DRAFT, tensors | norms)

    def states(self, windows: Array) -> Batch:
        """Runs the model on the windows. The last batch is filled up, since compiled code takes one size."""
        tokens = torch.as_tensor(windows, device=self._student.device)
        states = self._exact_head.new_empty(DRAFT_PARTS - 1, *tokens.shape, self._architecture.hidden)
        for start in range(0, len(tokens), self._batch):
            some = tokens[torch.arange(start, start + self._batch, device=tokens.device) % len(tokens)]
            for held, found in zip(states, self._student.dense_states(some, [*self._taps, -1]), strict=True):
                held[start : start + self._batch] = found[: len(tokens) - start]
        return Batch(tokens, states)

    def _batches(self, windows: Array, size: int, passes: int) -> Iterator[Batch]:
        device = self._student.device
        each = (DRAFT_PARTS - 1) * windows.shape[1] * self._exact_head[0].nbytes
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

    def _start(self, batch: Batch) -> tuple[DraftNetwork, _ReducedHead]:
        """Returns the untrained layer, fitted to the sizes of these states, and its head."""
        architecture = self._architecture
        device = self._student.device
        bottleneck = architecture.draft_bottleneck
        assert bottleneck
        linears = {}
        norms = {"input": self._evening_norm(batch)}
        for projection in (architecture.draft_fusion, *architecture.draft_model.projections.values(), bottleneck):
            weight = torch.randn(projection.outputs, projection.inputs, generator=self._random).to(device)
            weight = weight * (0.3 if projection.residual else 1) / projection.inputs**0.5
            linears[projection.name] = Linear(weight.requires_grad_())
            if projection.norm:
                norms[projection.name] = torch.ones(projection.inputs, device=device).requires_grad_()
        norms["head"] = torch.ones(bottleneck.outputs, device=device).requires_grad_()
        inputs = self._student.network.head_inputs(batch.states[-1][:, 1:].flatten(0, 1).float())
        head = _ReducedHead(self._exact_head, inputs, bottleneck.outputs)
        pairs = architecture.draft_model.block_tensors()[FREQUENCIES].shape[0]
        frequencies = _ROPE_BASE ** -(torch.arange(pairs, device=device) / pairs)
        return DraftNetwork(architecture, frequencies, norms, linears | {"head": head}), head

    def _evening_norm(self, batch: Batch) -> Tensor:
        """Scales each input to the same size, since a few channels of a residual stream dwarf the rest."""
        parts = self._student.network.embedding[batch.windows], *batch.states.float()
        epsilon = self._architecture.norm_epsilon
        squares = torch.cat([rms_norm(x[:, 1:], x.new_ones(1), epsilon).square().mean(dim=(0, 1)) for x in parts])
        return functional.pad((squares + 1e-3).rsqrt(), (0, self._architecture.draft_width), value=1)

    def _logits(self, batch: Batch, depths: int, hook: Hook | None = None) -> Iterator[Tensor]:
        embedded = self._student.network.embedding[batch.windows].to(batch.states.dtype)
        early, middle, final = batch.states
        if self._architecture.prompt_layers < self._architecture.layers:  # so a prompt's rows have no final state
            skipped = int(_PROMPT_SHARE * final.shape[1])
            final = functional.pad(final[:, skipped:], (0, 0, skipped, 0))
        return self.network.logits(embedded, [early, middle, final], depths, hook)

    def _learn(self, batch: Batch) -> None:
        """Adds the gradient of the cross-entropy. Written out, it takes far fewer passes over the logits."""
        with half_precision(self._student.device):
            inputs = self._student.network.head_inputs(batch.states[-1].float())
            cap = self._architecture.soft_cap
            truth = capped(functional.linear(inputs / TEMPERATURE, self._exact_head), cap and cap / TEMPERATURE)
            with torch.enable_grad():
                by_depth = list(self._logits(batch, DEPTHS))
        wanted = truth.softmax(dim=-1)
        errors = []
        for depth, logits in enumerate(by_depth):
            error = logits.detach().softmax(dim=-1).sub_(wanted[:, depth + 1 :][:, : logits.shape[1]])
            errors.append(error.mul_(DEPTH_WEIGHT**depth))
        torch.autograd.backward(by_depth, errors)


def _stored_name(name: str) -> str:
    return name if name in ("input", "fusion", "bottleneck", "head") else f"layers.0.{name}"
