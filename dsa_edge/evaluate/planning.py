"""`plan`: whether a model fits a board, what would if it does not, and its speed and energy there."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from dsa_edge.backends.backend import MAX_SLOTS
from dsa_edge.backends.cuda_adapters import pool_bytes
from dsa_edge.backends.memory import Footprint, longest_context
from dsa_edge.backends.plan import MemoryPlan
from dsa_edge.bundle.adapters import open_adapters
from dsa_edge.bundle.manifest import Manifest, Mode
from dsa_edge.bundle.store import Bundle
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import total_bytes
from dsa_edge.description.weights import GROUP
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.step import Sparsity
from dsa_edge.power.dvfs.plan import Rates, allowed_memory_steps
from dsa_edge.power.hardware.boards import Board, StockMode, find_board, is_super, load_boards
from dsa_edge.power.hardware.clocks import snap_down
from dsa_edge.power.hardware.jetson import Jetson, open_jetson
from dsa_edge.power.hardware.journal import is_changed
from dsa_edge.power.model import BoardModel, KernelModel, ModelCost, fastest_memory_step, steady_decode, steady_prefill
from dsa_edge.power.simulation import modelled_boards
from dsa_edge.runtime.costs import ENCODER_CYCLES, Reads, counted_reads, model_cost
from dsa_edge.runtime.engine.slots import USUAL_CONVERSATIONS, check_slots
from dsa_edge.runtime.images.framing import TILE_MARKS, Size, framing_of
from dsa_edge.runtime.options import Detail

PROCESS_BYTES = 600 * 10**6  # an allowance for Python, the tokenizer and CUDA's own context
# With a draft layer whose own figure is not known. These are what a tuned SmolLM2-1.7B's gives in the usual drafts.
TYPICAL_TOKENS_OF_TREES = 2.9
TYPICAL_TOKENS_OF_CHAINS = 2.1
_KEEPS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4)  # the shares of the FFN neurons that are worth suggesting
_BITS = (5.75, 5.5, 5.25, 5.0, 4.75, 4.5, 4.25, 4.0)
_AS_FAST = 0.95  # of a speed. The board model cannot tell smaller differences


@dataclass(frozen=True)
class ModelOutline:
    """What `plan` and `power simulate` need to know of a model. It holds no weights."""

    architecture: Architecture
    modes: Mapping[str, Mode]
    reads: Reads
    keep: float  # the share of the source's FFN neurons that it has
    basis: str  # where these came from, as words that can follow "from"
    default_mode: str
    tokens_per_step: float = 1.0  # that its drafts give

    @classmethod
    def of_bundle(cls, manifest: Manifest, drafts: bool = True) -> "ModelOutline":
        basis = "the bundle's sizes and its counted rates"
        reads = counted_reads(manifest)
        lone = cls(manifest.architecture, manifest.modes, reads, manifest.recipe["keep"], basis, manifest.default_mode)
        measured = manifest.tuning.tokens_per_step if manifest.tuning else None
        return lone.with_drafts(measured) if drafts else lone

    def with_drafts(self, measured: float | None = None) -> "ModelOutline":
        """Counts the draft layer, if there is one, at its measured tokens a step or else at a typical figure."""
        if not self.architecture.draft:
            return self
        tokens = measured or (TYPICAL_TOKENS_OF_TREES if self.architecture.takes_branches else TYPICAL_TOKENS_OF_CHAINS)
        origin = "as measured in tuning" if measured else "which is typical"
        basis = f"{self.basis}, with drafts that give {tokens:.2f} tokens a step, {origin}"
        return replace(self, basis=basis, tokens_per_step=tokens)

    def cost(self, mode: str, prompt: int) -> ModelCost:
        return model_cost(self.architecture, self.reads, self.modes[mode].budget_at(prompt), prompt)

    def token_cost(self, mode: str, prompt: int) -> ModelCost:
        """Returns a token's cost, with drafts where they pay."""
        return self.cost(mode, prompt).drafted_if_cheaper(self.modes[mode].rate, self.tokens_per_step)

    def rates(self, mode: str, prompt: int) -> Rates:
        """Returns what the governor would be told of the model."""
        modes = {name: settings.rate for name, settings in self.modes.items()}
        return Rates(
            sorted(self.reads, reverse=True), modes, modes[mode], self.cost(mode, prompt), self.architecture.bits
        )


@dataclass(frozen=True)
class Fit:
    """A model's memory on a board. `fits`, `needed` and `longest_context` are for the conversations asked for."""

    board: str
    context: int
    fits: bool
    needed: Footprint
    room: int  # an estimate: what the board has free, less the process, the reserve and any embedder
    longest_context: int | None
    conversations: int  # that `serve` would keep in its cache, each with a whole context
    served: Footprint  # with that many
    max_conversations: int  # that fit at this context
    embedder: int = 0


@dataclass(frozen=True)
class Alternative:
    """One change that would make a model fit."""

    options: str  # as `plan` takes them; none where only another model would do
    detail: str


def _room_on(board: Board, reserve: int) -> int:
    return board.available_mb * 10**6 - PROCESS_BYTES - reserve


def fit_on(
    board: Board, architecture: Architecture, context: int, reserve: int, slots: int | None = None, embedder: int = 0
) -> Fit:
    """Plans the memory as the `cuda` back end does. `slots` are the conversations asked for, by default one."""
    check_slots(slots, 1)
    graph = Graph(architecture, {})
    room = _room_on(board, reserve + embedder)
    limit = architecture.max_context

    @cache
    def footprint(length: int, count: int = slots or 1) -> Footprint:
        return MemoryPlan(graph, length, slots=count).footprint

    needed = footprint(context)
    longest = limit if footprint(limit).total <= room else longest_context(footprint, limit, room)
    most = bisect_right(range(1, MAX_SLOTS + 1), room, key=lambda count: footprint(context, count).total)
    kept = slots or (USUAL_CONVERSATIONS if most >= USUAL_CONVERSATIONS else 1)
    served = footprint(context, kept)
    return Fit(board.name, context, needed.total <= room, needed, room, longest, kept, served, most, embedder)


def usual_pool_bytes(bundle: Bundle) -> int:
    """Returns the memory that a daemon gives to the bundle's adapters by default."""
    return pool_bytes(bundle.graph, open_adapters(bundle).values())


def check_fit(name: str, outline: ModelOutline, board: Board, context: int, reserve: int) -> None:
    """Refuses a model that does not fit a board, and names the changes that would make it fit."""
    fit = fit_on(board, outline.architecture, context, reserve)
    if fit.fits:
        return
    found = alternatives(fit, outline, reserve)
    changes = [change.options or change.detail for change in found if "--reserve-memory" not in change.options]
    raise DsaEdgeError(
        f"{name} does not fit a {board.flashed_title} at a context of {context:,}, since it needs {fit.needed}. "
        f"Try {', or '.join(changes) or 'a smaller model'}."
    )


def with_groups(architecture: Architecture, groups: int) -> Architecture:
    """Prunes to this many groups of FFN neurons. Which blocks keep them does not change the weights' size."""
    if GROUP * groups == sum(architecture.neurons):
        return architecture
    blocks = len(architecture.neurons)
    pruned = architecture.with_neurons([GROUP * len(range(index, groups, blocks)) for index in range(blocks)])
    return pruned.with_bits(architecture.bits) if architecture.graded else pruned


def alternatives(fit: Fit, outline: ModelOutline, reserve: int) -> Iterator[Alternative]:
    """Yields the single changes that would make a model fit, the cheapest first."""
    architecture = outline.architecture

    def fits(other: Architecture) -> bool:
        return MemoryPlan(Graph(other, {}), fit.context, slots=fit.conversations).footprint.total <= fit.room

    if fit.longest_context:
        yield Alternative(f"--context {fit.longest_context}", "a shorter context")
    if fit.max_conversations:
        yield Alternative(f"--conversations {fit.max_conversations}", "fewer conversations in the cache")
    if fits(architecture.with_options(cache_type="int8")):
        yield Alternative("--cache int8", "a cache of half the size, which suits some models and harms others")
    spare_mb = (fit.room + reserve - fit.needed.total) // 10**6
    if spare_mb > 0:
        yield Alternative(f"--reserve-memory {spare_mb}M", "less memory left for other programs")
    fewer = (bits for bits in _BITS if bits < round(architecture.bits, 2) and fits(architecture.with_bits(bits)))
    if bits := next(fewer, None):
        yield Alternative(f"--bits {bits:g}", "an export that stores fewer bits, at a small cost in quality")
    groups = sum(architecture.neurons) / GROUP / outline.keep
    for keep in _KEEPS:
        if (
            not architecture.has_experts
            and keep < outline.keep
            and fits(with_groups(architecture, max(round(keep * groups), architecture.layers)))
        ):
            yield Alternative(f"--keep {keep}", "an export that prunes FFN neurons, at a cost in quality")
            break
    roomy = [board for board in load_boards().values() if fit.needed.total <= _room_on(board, reserve + fit.embedder)]
    if roomy:
        smallest = min(roomy, key=lambda board: board.memory_gb)
        yield Alternative(f"--device {smallest.name}", "the smallest board that holds it")
    parameters = _parameters_that_fit(fit, architecture)
    if parameters and not fit.longest_context:
        yield Alternative("", f"a model with this vocabulary and about {parameters / 1e9:.2g} billion parameters")


def _parameters_that_fit(fit: Fit, architecture: Architecture) -> float:
    """Shrinks depth and width by one factor. The layers shrink by its cube, and the tables and the cache by it."""
    layers = total_bytes(architecture.block_tensors())
    linear = fit.needed.weights - layers + fit.needed.cache
    room = fit.room - fit.needed.workspace
    factor = max((f for f in (n / 100 for n in range(100)) if layers * f**3 + linear * f <= room), default=0)
    tables = architecture.hidden * architecture.vocabulary * (1 if architecture.tied else 2)
    return architecture.stored_weights * factor**3 + tables * factor


@dataclass(frozen=True)
class BoardSetup:
    board: Board
    mode: StockMode | None = None  # None leaves every clock free
    watts: float | None = None  # the cap of a `cap` policy that holds the rate
    memory_mhz: float | Literal["auto"] | None = None  # as in a policy

    def __post_init__(self) -> None:
        if self.watts and not self.board.draw:
            raise DsaEdgeError(
                f"The power of {self.board.name} was never measured, so a cap cannot be modelled. "
                f"Drop --watts, or choose one of {', '.join(modelled_boards())}."
            )
        if self.memory_mhz == "auto" and not self.watts:
            raise DsaEdgeError("A memory clock of auto is chosen by a cap. Add --watts, or give a clock such as 2133.")
        if self.memory_mhz and not self.board.fastest_clocks.memory_steps_mhz:
            raise DsaEdgeError(f"The memory steps of {self.board.name} are not known. Drop --memory-mhz.")

    @classmethod
    def named(cls, device: str, mode: str | None = None, plain: bool = False) -> "BoardSetup":
        """Finds a board. `auto` is the one at hand, as it is flashed and, unless `mode` names another, as it is set."""
        board = find_board(device)
        setup = cls.of_jetson(open_jetson(wait_s=0)) if device == "auto" else None
        setup = setup or cls(board.without_super() if plain else board)
        return replace(setup, mode=setup.board.named_mode(mode)) if mode else setup

    @classmethod
    def of_jetson(cls, jetson: Jetson) -> "BoardSetup | None":
        """Reads a board's setup. A governor keeps moving the GPU's limit, so under one the mode's cap stands in."""
        if jetson.profile is None:
            return None
        board = jetson.profile if is_super(jetson.root) else jetson.profile.without_super()
        mode = replace(jetson, profile=board).present_mode()
        if is_changed(jetson):
            mode = mode.model_copy(update={"gpu_mhz": jetson.mode_limits(jetson.nvpmodel.current()).high})
        return cls(board, mode)

    @property
    def steps(self) -> list[float]:
        """The GPU's clocks, up to the mode's cap."""
        clocks = self.board.fastest_clocks
        cap = (self.mode and self.mode.gpu_mhz) or math.inf
        steps = clocks.gpu_steps_mhz or [clocks.gpu_top_mhz]
        return [step for step in steps if step <= snap_down(cap, steps)]


@dataclass(frozen=True)
class ModeForecast:
    rate: float
    attention_budget: int | None
    mb_per_token: float
    tokens_per_s: float
    gpu_mhz: float  # the mean
    watts: float | None  # the whole board's. None where its power was never measured
    joules_per_token: float | None
    bits_per_weight: float
    tokens_per_step: float  # 1 where drafts would not pay


@dataclass(frozen=True)
class Forecast:
    sms: int
    memory_mhz: float
    read_ceiling_gb_per_s: float  # at the top clock
    first_token_s: float  # in every mode alike, since a prompt is read dense
    holds_cap: bool  # False if even the lowest clock draws more
    modes: dict[str, ModeForecast]


@dataclass(frozen=True)
class Nearest:
    """Another setup of the board, under the same cap, with the figures of the model's usual mode."""

    nvpmodel: str | None  # None is the fastest
    memory_auto: bool
    holds_cap: bool
    tokens_per_s: float
    watts: float
    joules_per_token: float
    uncapped_watts: float  # at its top clock, as without a governor


@dataclass(frozen=True)
class MeanAnswer:
    """The mean size of some answers, and what their decode steps read."""

    prompt_tokens: float
    prefilled_tokens: float  # of the prompt's, that were not cached
    decoded_tokens: float  # all but the first, which prefill gives
    steps: float
    bytes_read: float


@dataclass(frozen=True)
class AnswerForecast:
    seconds: float
    joules: float | None  # the whole board's. None where its power was never measured


@dataclass(frozen=True)
class ImageForecast:
    frames: int
    tokens: int
    encode_s: float
    first_token_s: float  # for the image and the prompt's text, with nothing cached


def _board_model(outline: ModelOutline, setup: BoardSetup, prompt: int, usual_mode: str) -> BoardModel:
    """Models the board at the memory's clock that the setup gives, or that a cap would choose for `usual_mode`."""
    board = BoardModel.of(setup.board, mode=setup.mode)
    allowed = allowed_memory_steps(setup.board.fastest_clocks.memory_steps_mhz or (), board.memory_mhz)
    if not isinstance(setup.memory_mhz, str):
        return replace(board, memory_mhz=snap_down(setup.memory_mhz or math.inf, allowed))
    assert setup.watts
    usual = KernelModel.on(board, outline.cost(usual_mode, prompt))
    rates = [mode.rate for mode in outline.modes.values()]
    memory_mhz = fastest_memory_step(usual, setup.steps, allowed, outline.modes[usual_mode].rate, setup.watts, rates)
    return replace(board, memory_mhz=memory_mhz)


def forecast(outline: ModelOutline, setup: BoardSetup, prompt: int, usual_mode: str | None = None) -> Forecast:
    """Estimates one request at a time. The memory's cap is chosen for `usual_mode`, and holds in the others."""
    board = _board_model(outline, setup, prompt, usual_mode or outline.default_mode)
    steps = setup.steps
    modes = {}
    for name, mode in outline.modes.items():
        cost = outline.token_cost(name, prompt)
        state = steady_decode(KernelModel.on(board, cost), steps, mode.rate, setup.watts)
        watts = state.watts if setup.board.draw else None
        modes[name] = ModeForecast(
            rate=mode.rate,
            attention_budget=mode.budget_at(prompt),
            mb_per_token=1e3 * cost.gb_at(mode.rate),
            tokens_per_s=state.tokens_per_s,
            gpu_mhz=state.mhz,
            watts=watts,
            joules_per_token=watts and state.joules_per_token,
            bits_per_weight=mode.rate * outline.architecture.bits,
            tokens_per_step=1.0 if cost == outline.cost(name, prompt) else outline.tokens_per_step,
        )
    dense = KernelModel.on(board, outline.cost("dense", prompt))
    first_token_s = prompt / steady_prefill(dense, steps, prompt, setup.watts).tokens_per_s
    holds = not setup.watts or all((mode.watts or 0) <= setup.watts for mode in modes.values())
    return Forecast(board.sms, board.memory_mhz, dense.read_ceiling(steps[-1]), first_token_s, holds, modes)


def forecast_image(outline: ModelOutline, setup: BoardSetup, text: int, size: Size, detail: Detail) -> ImageForecast:
    """Estimates the first token after one image and `text` tokens. The encoder runs at the clock that prefill does."""
    architecture = outline.architecture
    vision = architecture.vision
    if vision is None:
        raise DsaEdgeError("This model reads text only. Drop --image.")
    frames, each = framing_of(vision, size, detail).tokens(vision)
    tokens = frames * (each + TILE_MARKS)
    prompt = text + tokens
    board = _board_model(outline, setup, prompt, outline.default_mode)
    prefill = steady_prefill(KernelModel.on(board, outline.cost("dense", prompt)), setup.steps, prompt, setup.watts)
    cycles = ENCODER_CYCLES * frames * vision.multiply_adds(each, architecture.hidden)
    encode_s = cycles / (board.sms * prefill.mhz * 1e6)
    return ImageForecast(frames, tokens, encode_s, encode_s + prompt / prefill.tokens_per_s)


def forecast_answer(outline: ModelOutline, setup: BoardSetup, sparsity: Sparsity, answer: MeanAnswer) -> AnswerForecast:
    """Estimates an answer's time and energy from the bytes that it was counted to read, prefill included."""
    position = round(answer.prompt_tokens + answer.decoded_tokens / 2)
    board = _board_model(outline, setup, position, outline.default_mode)
    dense = KernelModel.on(board, outline.cost("dense", round(answer.prompt_tokens)))
    prefilled = round(answer.prefilled_tokens)
    phases = [(float(prefilled), steady_prefill(dense, setup.steps, prefilled, setup.watts))]
    if answer.steps:
        lone = model_cost(outline.architecture, outline.reads, sparsity.budget_at(position), position)
        cost = lone.drafted_if_cheaper(sparsity.rate, answer.decoded_tokens / answer.steps)
        counted = cost._replace(gb=(answer.bytes_read / answer.decoded_tokens / 1e9,) * len(cost.rates))
        decode = steady_decode(KernelModel.on(board, counted), setup.steps, sparsity.rate, setup.watts)
        phases.append((answer.decoded_tokens, decode))
    seconds = sum(tokens / state.tokens_per_s for tokens, state in phases)
    joules = sum(tokens * state.joules_per_token for tokens, state in phases)
    return AnswerForecast(seconds, joules if setup.board.draw else None)


def nearest_setup(outline: ModelOutline, setup: BoardSetup, prompt: int, mode: str) -> Nearest | None:
    """Finds the nvpmodel mode, or `auto` for the memory's clock, for a cap that `setup` cannot hold.

    It is the fastest of those that hold the cap. Of several about as fast, it is the one that draws least uncapped,
    which also bounds the peak. If none holds the cap it is the one that comes nearest, and None if that is `setup`.
    """

    def tried(other: BoardSetup) -> Nearest:
        speeds = forecast(outline, other, prompt, mode)
        usual = speeds.modes[mode]
        uncapped = forecast(outline, replace(other, watts=None, memory_mhz=speeds.memory_mhz), prompt, mode)
        return Nearest(
            nvpmodel=other.mode.name if other.mode else None,
            memory_auto=other.memory_mhz == "auto",
            holds_cap=speeds.holds_cap,
            tokens_per_s=usual.tokens_per_s,
            watts=usual.watts or 0,
            joules_per_token=usual.joules_per_token or 0,
            uncapped_watts=uncapped.modes[mode].watts or 0,
        )

    modes = [setup.mode, *setup.board.fastest_clocks.modes]
    found = [tried(replace(setup, mode=each, memory_mhz=memory)) for memory in (None, "auto") for each in modes]
    holding = [each for each in found if each.holds_cap]
    if holding:
        fastest = max(each.tokens_per_s for each in holding)
        as_fast = [each for each in holding if each.tokens_per_s >= _AS_FAST * fastest]
        return min(as_fast, key=lambda each: each.uncapped_watts)
    least = min(found, key=lambda each: each.watts)
    return least if least.watts < tried(setup).watts else None
