"""Which of a policy's rules a request meets, and why."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from dsa_edge.bundle.manifest import choose_mode
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import Profile
from dsa_edge.runtime.tokenizer import Tokenizer
from dsa_edge.serve.request_policy.intents import IntentClassifier, IntentPrediction, SentenceEncoder
from dsa_edge.serve.request_policy.rules import Place, Rule, Rules, RulesFile


class RequestFeatures(NamedTuple):
    """What rules can see of a request."""

    turns: Sequence[Sequence[str]]  # each is a user's message, and then whatever followed it
    prompt_tokens: int
    temperature: float


class RuleCheck(NamedTuple):
    rule: str
    met: bool
    why: str


@dataclass(frozen=True)
class RuleMatch:
    rule: Rule | None = None
    turns_ago: int = 0  # above 0, the cooldown holds it
    checks: Sequence[RuleCheck] = ()  # of the latest turn, up to the rule that it met
    least_budget: int = 0  # of this rule, and of the latest turn's
    priority: int | None = None  # of the rule that the user's latest message meets by itself

    def priority_for(self, named: int | None) -> int:
        """Returns a request's priority, given the one that it `named`.

        A rule never makes a request less urgent than it asked to be, nor more urgent if it asked to wait.
        """
        if named is None:
            return self.priority or 0
        return named if named > 0 or self.priority is None else min(named, self.priority)


def turns_of(messages: Sequence[tuple[str, str]]) -> list[list[str]]:
    """From roles and texts. A system message is the same in every request, so rules do not see it."""
    turns: list[list[str]] = []
    for role, text in messages:
        if role not in ("system", "developer"):
            turns += [[]] if role == "user" or not turns else []
            turns[-1].append(text)
    return turns or [[""]]


class RequestPolicy:
    """Making one checks the file against the bundle."""

    def __init__(self, spec: str, bundle: Bundle, tokenizer: Tokenizer, profiles: Mapping[str, Profile]) -> None:
        self._file = file = RulesFile(spec)
        self.settings, self._manifest = file.rules, bundle.manifest
        self._check_segments((), self.settings)
        self._patterns: list[list[Any]] = []
        for index, rule in enumerate(self.settings.rules):
            self._check(("rules", index), rule, profiles)
            self._patterns.append([file.pattern(index, at) for at in range(len(rule.when.patterns))])
        try:
            encoder = (
                None if self.settings.encoder is None else SentenceEncoder(file.path.parent / self.settings.encoder)
            )
        except DsaEdgeError as error:
            raise file.fault(("encoder",), str(error)) from error
        self._intents = (
            IntentClassifier(self.settings.intents, bundle, tokenizer, encoder) if self.settings.intents else None
        )

    def segment_modes(self, rule: Rule) -> dict[str, str]:
        usual = self.settings
        modes = {"thought": rule.thought_mode or usual.thought_mode, "call": rule.call_mode or usual.call_mode}
        return {segment: mode for segment, mode in modes.items() if mode}

    def floor(self, rule: Rule) -> float:
        floor = "dense" if rule.mode == "dense" else rule.rate_floor
        return choose_mode(self._manifest.modes, floor, None, None).rate if isinstance(floor, str) else floor or 0

    def judge(self, asked: RequestFeatures, usual_rate: float) -> RuleMatch:
        """Matches a request against the rules. It carries its own history, so nothing is remembered between them.

        Urgency passes, so it comes from the user's latest message alone, whatever the conversation has been about.
        """
        match = self._judge_conversation(asked, usual_rate)
        if all(rule.priority is None for rule in self.settings.rules):
            return match
        latest = asked._replace(turns=[asked.turns[-1][:1]])
        rule = match.rule if latest == asked else self._judge_conversation(latest, usual_rate).rule
        return replace(match, priority=rule.priority if rule else None)

    def _judge_conversation(self, asked: RequestFeatures, usual_rate: float) -> RuleMatch:
        """A conversation turns careful at once, and cheap only after the cooldown."""
        texts = ["\n".join(turn) for turn in asked.turns]

        @cache
        def spellings(turn: int) -> set[bytes]:
            """A pattern may have either the full-width characters that were typed, or their plain forms."""
            return {unicodedata.normalize(form, texts[turn]).encode() for form in ("NFC", "NFKC")}

        @cache
        def found(rule: int, turn: int) -> str | None:
            hits = (pattern for pattern in self._patterns[rule] if any(map(pattern.search, spellings(turn))))
            return next((pattern.pattern for pattern in hits), None)

        @cache
        def guess(turn: int) -> IntentPrediction:
            assert self._intents
            return self._intents.guess(asked.turns[turn][0], self.settings.least_intent_score)

        def conditions(index: int, rule: Rule, turn: int) -> Iterator[tuple[bool, str]]:
            when = rule.when
            for name, value, low, high in (
                ("prompt's length", asked.prompt_tokens, when.min_prompt_tokens, when.max_prompt_tokens),
                ("message's length", len(asked.turns[turn][0]), None, when.max_message_characters),
                ("temperature", asked.temperature, when.min_temperature, when.max_temperature),
            ):
                if (low, high) != (None, None):
                    yield (low or 0) <= value and (high is None or value <= high), f"the {name} is {value:g}"
            if when.patterns:
                hits = filter(None, (found(index, at) for at in range(turn, max(turn - when.turns, -1), -1)))
                yield (True, f"{hit} matches") if (hit := next(hits, None)) else (False, "no pattern matches")
            if when.intent:
                intent, scores = guess(turn)
                yield intent in when.intent, f"the intent is {intent or 'unclear'} ({max(scores.values()):.2f})"
                if self._intents and when.min_intent_score is not None and intent in when.intent:
                    doubt = self._intents.doubt(asked.turns[turn][0], when.intent, when.min_intent_score)
                    yield doubt is None, doubt or f"each clause scores at least {when.min_intent_score:g}"

        def at_turn(turn: int) -> RuleMatch:
            checks = []
            for index, rule in enumerate(self.settings.rules):
                outcomes = list(conditions(index, rule, turn))
                met = all(ok for ok, _ in outcomes)
                checks.append(
                    RuleCheck(rule.name, met, ", and ".join(w for ok, w in outcomes if ok == met) or "always")
                )
                if met:
                    return RuleMatch(rule, len(texts) - 1 - turn, checks)
            return RuleMatch(None, len(texts) - 1 - turn, checks)

        def care(verdict: RuleMatch) -> tuple[float, float]:
            """The floor comes first, so that an earlier turn never lifts the latest one's."""
            floor, mode = (self.floor(verdict.rule), verdict.rule.mode) if verdict.rule else (0, None)
            return floor, max(floor, self._manifest.modes[mode].rate if mode else usual_rate)

        verdicts = list(map(at_turn, range(len(texts))[::-1][: self.settings.cooldown_turns + 1]))
        chosen = max(verdicts, key=care)
        least_budget = max(v.rule.attention_budget or 0 if v.rule else 0 for v in (chosen, verdicts[0]))
        return RuleMatch(chosen.rule, chosen.turns_ago, verdicts[0].checks, least_budget)

    def _check_segments(self, place: Place, owner: Rule | Rules) -> None:
        for key, mode in (("thought_mode", owner.thought_mode), ("call_mode", owner.call_mode)):
            try:
                self._manifest.sparsity("dense" if mode is None else mode)
            except DsaEdgeError as error:
                raise self._file.fault((*place, key), str(error)) from error

    def _check(self, place: Place, rule: Rule, profiles: Mapping[str, Profile]) -> None:
        manifest = self._manifest

        @contextmanager
        def at(*keys: str) -> Iterator[None]:
            try:
                yield
            except DsaEdgeError as error:
                raise self._file.fault((*place, *keys), str(error)) from error

        def need(holds: bool, message: str, *keys: str) -> None:
            if not holds:
                raise self._file.fault((*place, *keys), message)

        need(
            rule is next(r for r in self.settings.rules if r.name == rule.name), "an earlier rule has this name", "name"
        )
        with at("mode"):
            manifest.sparsity("dense" if rule.mode is None else rule.mode)
        self._check_segments(place, rule)
        with at("rate_floor"):
            floor = self.floor(rule)
        need(0 <= floor <= 1, "give a mode, or a rate from 0 to 1", "rate_floor")
        with at("attention_budget"):
            manifest.sparsity("dense", None, rule.attention_budget)
        unknown = [name for name in rule.when.intent if name not in self.settings.intents]
        need(not unknown, f"there are no examples of {', '.join(unknown)} under intents", "when", "intent")
        need(
            rule.profile in (None, *profiles), "the bundle has no such profile. See `dsa-edge profile list`", "profile"
        )
        last = manifest.architecture.layers - 1
        for key in ("keep_blocks", "skip_blocks"):
            need(max(getattr(rule, key), default=0) <= last, f"the blocks are 0 to {last}", key)
        if rule.skip_blocks:
            need(manifest.bypass is not None, "export the bundle with `bypass: {use: always}`", "skip_blocks")
            need(not floor, "skipped blocks would take the rate under the rule's floor", "skip_blocks")
