"""Setting each mode's coverage, and whether its prefill is sparse, by the recall of planted facts."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dsa_edge.bundle.manifest import Mode
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.cache import DENSE_PROMPT, PROMPT_TILE, skipped_tiles
from dsa_edge.evaluate.quiz import Quiz, make_quizzes
from dsa_edge.evaluate.windows import BUILT_IN_TEXT
from dsa_edge.export.model.block import BlockModule, State
from dsa_edge.export.model.blocks.attention import KVCache
from dsa_edge.export.model.packed import Simulation
from dsa_edge.export.model.router import KeyChoice, Router
from dsa_edge.export.recipe import ModeSettings
from dsa_edge.export.sparsity.router import routed_blocks
from dsa_edge.ops.step import routed_rows
from dsa_edge.runtime.tokenizer import Tokenizer

# The quiz is a longer context in small: a head reads at least a sixteenth, and prefill is sparse after a quarter.
_LENGTH = 4096
_BUDGET_SHARE = 16
_DENSE_SHARE = 4
_SHORTEST = 1024  # that has room for the facts with any tokenizer
_COVERAGES = (0.8, 0.85, 0.88, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998)
_SAFER_PREFILL = 0.95  # for a mode whose own coverage of prefill does not hold
_LONG_SHARE = 0.8  # of the quiz's share of the keys, that the same coverage takes of a long context
_MAX_DROP = 0.1  # in the probability of any fact's value
_RUN_ROWS = 512

Key = TypeVar("Key")


@dataclass(frozen=True)
class Answers:
    """How the questions went under one routing, against reading every key."""

    drop: float  # the most by which a fact's probability fell
    kl: float
    share: float  # of the keys that were read

    def holds(self, plain: "Answers", aim: ModeSettings) -> bool:
        """Whether it loses no fact, and adds to the KL of `plain` no more than a mode may."""
        return self.drop <= _MAX_DROP and self.kl - plain.kl <= aim.max_added_kl


def with_coverages(
    modes: Mapping[str, Mode], aims: Mapping[str, ModeSettings], model: Simulation, tokenizer: Tokenizer
) -> dict[str, Mode]:
    """Gives each mode that asks for one the lowest coverage, from its recipe's up, that loses no fact.

    A mode for which none does reads every key. One that keeps a fixed budget, or never routes, is left as it is.
    Where that takes more of a long context than the recipe's share, the coverage falls there, as far as loses no fact.
    """
    asking = _asking(model.architecture, aims)
    if not asking:
        return dict(modes)
    prefills = _prefills(model.architecture, asking)
    least = {aim.attention_coverage for aim in asking.values()}
    if is_long := model.architecture.max_context > DENSE_PROMPT:
        least |= {aim.long_coverage for aim in asking.values() if aim.long_coverage}
    coverages = sorted(least | {coverage for coverage in _COVERAGES if coverage > min(least)})
    length = min(_LENGTH, model.architecture.max_context)
    text = np.resize(tokenizer.encode_plain(BUILT_IN_TEXT.read_text(encoding="utf-8")), length)
    text[: len(tokenizer.opening)] = tokenizer.opening
    answers = answer(model, make_quizzes(text[None], tokenizer)[0], prefills, coverages)
    checked = {name: _covered(modes[name], aim, answers) for name, aim in asking.items()}
    if is_long:
        checked = {name: _with_long_coverage(mode, asking[name], answers) for name, mode in checked.items()}
    for name, mode in checked.items():
        if mode.attention_coverage != asking[name].attention_coverage:
            reads = f"{mode.attention_coverage:.1%} of its attention" if mode.attention_budget else "every key"
            model.progress.note(f"The mode {name} reads {reads}: with less, this model loses facts in a long context.")
        if asking[name].prefill_coverage in prefills[1:] and not mode.prefill_coverage:
            model.progress.note(f"The mode {name} gets no sparse prefill, which costs this model too much.")
    return {**modes, **checked}


def check_flops(architecture: Architecture, aims: Mapping[str, ModeSettings]) -> float:
    """Counts the arithmetic of `with_coverages`, nearly all of which is the quiz's text under each kind of prefill."""
    asking = _asking(architecture, aims)
    length = min(_LENGTH, architecture.max_context)
    rows = length * len(_prefills(architecture, asking)) if asking else 0
    return 2 * rows * sum(block.prefill_products(length) for block in architecture.blocks)


def _asking(architecture: Architecture, aims: Mapping[str, ModeSettings]) -> dict[str, ModeSettings]:
    context = architecture.max_context
    if context < _SHORTEST or not routed_blocks(architecture):
        return {}
    covering = ((name, aim) for name, aim in aims.items() if aim.attention_coverage)
    return {name: aim for name, aim in covering if skipped_tiles(context - 1, aim.attention_budget)}


def _prefills(architecture: Architecture, aims: Mapping[str, ModeSettings]) -> list[float]:
    """Returns the coverages to try in prefill, of which the first is 0."""
    asked = {aim.prefill_coverage for aim in aims.values() if routed_rows(architecture.max_context)} - {0.0}
    return sorted({0.0, *asked, *(max(coverage, _SAFER_PREFILL) for coverage in asked)})


def _covered(mode: Mode, aim: ModeSettings, answers: Mapping[tuple[float, float], Answers]) -> Mode:
    holding = [
        coverage
        for (prefill, coverage), found in answers.items()
        if not prefill and coverage >= aim.attention_coverage and found.drop <= _MAX_DROP
    ]
    if not holding:
        return Mode(rate=mode.rate, attention_budget=None)
    coverage = min(holding)
    plain = answers[0.0, coverage]
    prefills = (prefill for prefill, own in answers if own == coverage and 0 < aim.prefill_coverage <= prefill)
    return Mode(
        rate=mode.rate,
        attention_budget=mode.attention_budget,
        attention_share=round(plain.share, 2),
        attention_coverage=coverage,
        prefill_coverage=min((one for one in prefills if answers[one, coverage].holds(plain, aim)), default=0.0),
    )


def _with_long_coverage(mode: Mode, aim: ModeSettings, answers: Mapping[tuple[float, float], Answers]) -> Mode:
    """Lowers the coverage of a long context step by step, until it fits the recipe's share or would do harm."""
    if not (mode.attention_coverage and aim.long_coverage):
        return mode
    plain = answers[0.0, mode.attention_coverage]
    share = round(_LONG_SHARE * plain.share, 2)
    lower = {coverage for _, coverage in answers if aim.long_coverage <= coverage < mode.attention_coverage}
    for coverage in sorted(lower, reverse=True):
        found = answers[mode.prefill_coverage, coverage]
        if share <= aim.attention_share or not found.holds(plain, aim):
            break
        share = round(_LONG_SHARE * found.share, 2)
        mode = mode.model_copy(update={"long_coverage": coverage, "long_share": share})
    return mode


def answer(
    model: Simulation, quiz: Quiz, prefills: Collection[float], coverages: Collection[float]
) -> dict[tuple[float, float], Answers]:
    """Runs a quiz with each coverage for its prefill, of which one is 0, and each for its questions."""
    network = model.network
    budget = len(quiz.tokens) // _BUDGET_SHARE
    embedded = network.embed(torch.tensor([quiz.tokens]))
    texts = dict.fromkeys(prefills, embedded[:, : quiz.questions_from])
    every_key = 0.0, 0.0
    choices = {(prefill, coverage): KeyChoice(budget, coverage) for prefill in prefills for coverage in coverages}
    questions = dict.fromkeys([every_key, *choices], embedded[:, quiz.questions_from :])
    for layer in model.progress.track(network.layers, "Checking recall"):
        for module in layer.blocks:
            block = module.block
            if not block.read_state:
                texts = _all_at_once(module, texts)
                questions = _all_at_once(module, questions)
                continue
            router = Router(model.tensors, block) if isinstance(block, Attention) and block.router_tensors() else None
            states = {prefill: module.new_state(block, 1, len(quiz.tokens), network.head) for prefill in prefills}
            for prefill, state in states.items():
                choice = KeyChoice(budget, prefill, shared=True) if prefill else None
                texts[prefill] = _prefill(module, texts[prefill], state, router, choice)
            for key, hidden in questions.items():
                questions[key] = module(hidden, _routed(deepcopy(states[key[0]]), router, choices.get(key)))

    values = torch.tensor(quiz.tokens[quiz.questions_from + 1 :])[:, None]

    def chances(log_probabilities: Tensor) -> Tensor:
        of_values = log_probabilities[:-1].gather(1, values)
        return torch.stack([of_values[at.start - 1 : at.stop - 1].sum() for at in quiz.answers]).exp()

    expected = network.logits(questions[every_key][0]).log_softmax(dim=-1)
    answers = {}
    for key, choice in choices.items():
        found = network.logits(questions[key][0]).log_softmax(dim=-1)
        kl = (expected.exp() * (expected - found)).sum(dim=-1).mean()
        drop = (chances(expected) - chances(found)).max()
        answers[key] = Answers(float(drop), float(kl), choice.read / choice.offered)
    return answers


def _all_at_once(module: BlockModule, runs: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """Runs a block without state in few calls, since a large mixture unpacks its experts for each."""
    pieces = torch.cat(list(runs.values()), dim=1).split(_LENGTH, dim=1)
    return dict(zip(runs, torch.cat(list(map(module, pieces)), dim=1).chunk(len(runs), dim=1), strict=True))


def _prefill(
    module: BlockModule, text: Tensor, state: State, router: Router | None, choice: KeyChoice | None
) -> Tensor:
    length = text.shape[1]
    dense_start = length // _DENSE_SHARE // PROMPT_TILE * PROMPT_TILE
    routed = range(dense_start, routed_rows(length).stop) if router and choice else range(0)
    rows = PROMPT_TILE if routed else _RUN_ROWS
    parts = []
    for start in range(0, length, rows):
        parts.append(module(text[:, start : start + rows], _routed(state, router, choice if start in routed else None)))
    return torch.cat(parts, dim=1)


def _routed(state: State, router: Router | None, choice: KeyChoice | None) -> State:
    if router and isinstance(state, KVCache):
        state.route = partial(router.choose, choice) if choice else None
    return state
