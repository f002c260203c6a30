"""Which of a policy's rules a request meets, and why."""

import pickle
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from dsa_edge.bundle.manifest import choose_mode
from dsa_edge.bundle.store import Bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.ops.step import Profile
from dsa_edge.runtime.sentence_encoder import SentenceEncoder
from dsa_edge.runtime.tokenizer import Tokenizer
from dsa_edge.serve.request_policy.intents import IntentClassifier, IntentPrediction
from dsa_edge.serve.request_policy.rules import Place, Rule, Rules, RulesFile
from dsa_edge.serve.workers.fork_server import ask_owner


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
    adapter: str | None = None  # of the rule that the latest turn meets. The cooldown holds no adapter

    def priority_for(self, named: int | None) -> int:
        """Returns a request's priority, given the one that it `named`.

        A rule never makes a request less urgent than it asked to be, nor more urgent if it asked to wait.
        """
        if named is None:
            return self.priority or 0
        return named if named > 0 or self.priority is None else min(named, self.priority)


def turns_of(messages: Sequence[tuple[str, str]]) -> list[list[str]]:
    """Groups roles and texts into turns. A system message is the same in every request, so it is left out."""
    turns: list[list[str]] = []
    for role, text in messages:
        if role in ("system", "developer"):
            continue
        if role == "user" or not turns:
            turns.append([])
        turns[-1].append(text)
    return turns or [[""]]


class _OwnersIntents:
    """Stands for the intents in a worker. They stay in the daemon, since they hold the model's embeddings.

    They read only a few hundred characters of a turn, so a client cannot make them slow.
    """

    predict = staticmethod(partial(ask_owner, "predict"))
    doubt = staticmethod(partial(ask_owner, "doubt"))


class RequestPolicy:
    """A policy's rules, checked against a bundle."""

    def __init__(
        self,
        spec: str,
        bundle: Bundle,
        tokenizer: Tokenizer,
        profiles: Mapping[str, Profile],
        adapters: Collection[str] = (),
    ) -> None:
        self._file = RulesFile(spec)
        self.settings = self._file.rules
        self._manifest = bundle.manifest
        self._check_modes((), self.settings)
        self._patterns: list[list[Any]] = []
        for index, rule in enumerate(self.settings.rules):
            self._check(("rules", index), rule, profiles, adapters)
            self._patterns.append([self._file.pattern(index, at) for at in range(len(rule.when.patterns))])
        encoder = None
        if self.settings.encoder is not None:
            with self._at("encoder"):
                encoder = SentenceEncoder(self._file.path.parent / self.settings.encoder)
        self._intents: IntentClassifier | _OwnersIntents = _OwnersIntents()
        self._workers_copy = pickle.dumps(self)  # which stays as it was loaded, whatever becomes of the file
        self.load = partial(_load, self._workers_copy)  # for `WorkerPool.preload`
        if self.settings.intents:
            self._intents = IntentClassifier(self.settings.intents, bundle, tokenizer, encoder)

    def segment_modes(self, rule: Rule) -> dict[str, str]:
        usual = self.settings
        modes = {"reasoning": rule.thought_mode or usual.thought_mode, "call": rule.call_mode or usual.call_mode}
        return {segment: mode for segment, mode in modes.items() if mode}

    def floor(self, rule: Rule) -> float:
        floor = "dense" if rule.mode == "dense" else rule.rate_floor
        return choose_mode(self._manifest.modes, floor, None, None).rate if isinstance(floor, str) else floor or 0

    def match(self, features: RequestFeatures, usual_rate: float) -> RuleMatch:
        """Matches a request against the rules. It carries its own history, so nothing is remembered between them.

        Urgency passes, so it comes from the user's latest message alone, whatever the conversation has been about.
        """
        match = self._match_conversation(features, usual_rate)
        if all(rule.priority is None for rule in self.settings.rules):
            return match
        latest = features._replace(turns=[features.turns[-1][:1]])
        rule = match.rule if latest == features else self._match_conversation(latest, usual_rate).rule
        return replace(match, priority=rule.priority if rule else None)

    def match_in(self, worker_call: Callable[..., RuleMatch], features: RequestFeatures, rate: float) -> RuleMatch:
        """Runs `match` in a worker, since normalizing a text and searching it cost what the client makes them."""
        return worker_call(_match, self._workers_copy, features, rate, callback=self._ask_intents)

    def _ask_intents(self, method: str, *arguments: Any) -> Any:
        return getattr(self._intents, method)(*arguments)

    def _match_conversation(self, features: RequestFeatures, usual_rate: float) -> RuleMatch:
        """Returns the most careful of the recent turns' matches, so it turns cheap only after the cooldown."""
        texts = ["\n".join(turn) for turn in features.turns]

        @cache
        def spellings(turn: int) -> set[bytes]:
            """Returns the turn with the full-width characters that were typed, and with their plain forms."""
            return {unicodedata.normalize(form, texts[turn]).encode() for form in ("NFC", "NFKC")}

        @cache
        def found(rule: int, turn: int) -> str | None:
            hits = (pattern for pattern in self._patterns[rule] if any(map(pattern.search, spellings(turn))))
            return next((pattern.pattern for pattern in hits), None)

        @cache
        def predict(turn: int) -> IntentPrediction:
            return self._intents.predict(features.turns[turn][0], self.settings.least_intent_score)

        def conditions(index: int, rule: Rule, turn: int) -> Iterator[tuple[bool, str]]:
            when = rule.when
            for name, value, low, high in (
                ("prompt's length", features.prompt_tokens, when.min_prompt_tokens, when.max_prompt_tokens),
                ("message's length", len(features.turns[turn][0]), None, when.max_message_characters),
                ("temperature", features.temperature, when.min_temperature, when.max_temperature),
            ):
                if (low, high) != (None, None):
                    yield (low or 0) <= value and (high is None or value <= high), f"the {name} is {value:g}"
            if when.patterns:
                hits = filter(None, (found(index, at) for at in range(turn, max(turn - when.turns, -1), -1)))
                hit = next(hits, None)
                yield bool(hit), f"{hit or 'no pattern'} matches"
            if when.intent:
                intent, scores = predict(turn)
                yield intent in when.intent, f"the intent is {intent or 'unclear'} ({max(scores.values()):.2f})"
                if when.min_intent_score is not None and intent in when.intent:
                    doubt = self._intents.doubt(features.turns[turn][0], when.intent, when.min_intent_score)
                    yield doubt is None, doubt or f"each clause scores at least {when.min_intent_score:g}"

        def at_turn(turn: int) -> RuleMatch:
            checks = []
            for index, rule in enumerate(self.settings.rules):
                outcomes = list(conditions(index, rule, turn))
                met = all(ok for ok, _ in outcomes)
                reasons = [why for ok, why in outcomes if ok == met]
                checks.append(RuleCheck(rule.name, met, ", and ".join(reasons) or "always"))
                if met:
                    return RuleMatch(rule, len(texts) - 1 - turn, checks)
            return RuleMatch(None, len(texts) - 1 - turn, checks)

        def care(match: RuleMatch) -> tuple[float, float]:
            """Ranks a match. The floor comes first, so that an earlier turn never lifts the latest one's."""
            floor = self.floor(match.rule) if match.rule else 0
            mode = match.rule and match.rule.mode
            return floor, max(floor, self._manifest.modes[mode].rate if mode else usual_rate)

        matches = list(map(at_turn, range(len(texts))[::-1][: self.settings.cooldown_turns + 1]))
        chosen = max(matches, key=care)
        least_budget = max((rule.attention_budget or 0 for rule in (chosen.rule, matches[0].rule) if rule), default=0)
        adapter = matches[0].rule.adapter if matches[0].rule else None
        return RuleMatch(chosen.rule, chosen.turns_ago, matches[0].checks, least_budget, adapter=adapter)

    @contextmanager
    def _at(self, *place: str | int) -> Iterator[None]:
        """Blames an error inside it on that place in the file."""
        try:
            yield
        except DsaEdgeError as error:
            raise self._file.fault(place, str(error)) from error

    def _check_modes(self, place: Place, owner: Rule | Rules) -> None:
        for key in ("mode", "thought_mode", "call_mode"):
            mode = getattr(owner, key, None)
            with self._at(*place, key):
                self._manifest.sparsity("dense" if mode is None else mode)

    def _check(self, place: Place, rule: Rule, profiles: Mapping[str, Profile], adapters: Collection[str]) -> None:
        def need(holds: bool, message: str, *keys: str) -> None:
            if not holds:
                raise self._file.fault((*place, *keys), message)

        namesake = next(other for other in self.settings.rules if other.name == rule.name)
        need(rule is namesake, "an earlier rule has this name", "name")
        self._check_modes(place, rule)
        with self._at(*place, "rate_floor"):
            floor = self.floor(rule)
        need(0 <= floor <= 1, "give a mode, or a rate from 0 to 1", "rate_floor")
        with self._at(*place, "attention_budget"):
            self._manifest.sparsity("dense", None, rule.attention_budget)
        unknown = [name for name in rule.when.intent if name not in self.settings.intents]
        need(not unknown, f"there are no examples of {', '.join(unknown)} under intents", "when", "intent")
        has_profile = rule.profile in (None, *profiles)
        need(has_profile, "the bundle has no such profile. See `dsa-edge profile list`", "profile")
        has_adapter = not rule.adapter or rule.adapter in adapters
        need(has_adapter, "the bundle has no such adapter. See `dsa-edge adapter list`", "adapter")
        last = self._manifest.architecture.layers - 1
        for key in ("keep_blocks", "skip_blocks"):
            need(max(getattr(rule, key), default=0) <= last, f"the blocks are 0 to {last}", key)
        if rule.skip_blocks:
            need(self._manifest.bypass is not None, "export the bundle with `bypass: {use: always}`", "skip_blocks")
            need(not floor, "skipped blocks would take the rate under the rule's floor", "skip_blocks")


_unpickled: Callable[[bytes], RequestPolicy] = lru_cache(maxsize=1)(pickle.loads)


def _load(policy: bytes, _: object) -> None:
    _unpickled(policy)


def _match(_: object, policy: bytes, features: RequestFeatures, usual_rate: float) -> RuleMatch:
    return _unpickled(policy).match(features, usual_rate)
