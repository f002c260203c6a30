"""A request policy's file: its keys, and its faults by line."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

import re2
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, field_validator, model_validator

from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import REQUEST_POLICIES, read_yaml_tree, shipped_names
from dsa_edge.records import Record
from dsa_edge.runtime.drift import DriftLimits

MAX_EXAMPLES = 1000
# What YAML makes of \b, \e, \0, \_, \P and the like in double quotes. A tab or a line end means the same to RE2.
_ESCAPED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\xa0\u2028\u2029]")

Place = tuple[str | int, ...]
Text = Annotated[str, Field(min_length=1, max_length=1000)]
Blocks = Annotated[list[Annotated[int, Field(ge=0)]], Field(default_factory=list)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_typed(pattern: str) -> str:
    if found := _ESCAPED.search(pattern):
        raise ValueError(
            f"it holds the invisible character U+{ord(found[0]):04X}, which is what YAML makes of a backslash in "
            "double quotes. Use single quotes, as in '\\bword\\b'"
        )
    if re.fullmatch(r"[\u2018\u201c].*[\u2019\u201d]", pattern):
        raise ValueError("it is in curly quotes, which YAML takes as part of it. Use straight single quotes")
    return unicodedata.normalize("NFC", pattern)  # as the messages are


Pattern = Annotated[Text, AfterValidator(_as_typed)]


class _Filled(Record):
    """Refuses an empty value, since a `mode:` left empty would quietly drop a floor."""

    @field_validator("*", mode="before")
    @classmethod
    def _has_a_value(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("it is empty. Give a value, or remove the line")
        return value


class When(_Filled):
    """A rule's conditions. All that is given must hold. Of a list, any one will do."""

    patterns: Annotated[list[Pattern], BeforeValidator(_listed)] = Field(default=[], min_length=1, max_length=64)
    turns: int = Field(default=2, ge=1, le=64)  # that the patterns are looked for in
    intent: Annotated[list[str], BeforeValidator(_listed)] = Field(default=[], min_length=1)
    min_intent_score: float | None = Field(default=None, ge=0, le=1)  # of the message, and of each of its clauses
    max_message_characters: int | None = Field(default=None, ge=0)  # of the user's latest message
    min_prompt_tokens: int | None = Field(default=None, ge=0)
    max_prompt_tokens: int | None = Field(default=None, ge=0)
    min_temperature: float | None = Field(default=None, ge=0)
    max_temperature: float | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _score_has_an_intent(self) -> "When":
        if self.min_intent_score is not None and not self.intent:
            raise ValueError("min_intent_score needs an intent beside it")
        return self


class Rule(_Filled):
    name: str = Field(pattern=r"^[\w .-]{1,64}$")
    when: When = When()
    mode: str | None = None
    rate_floor: float | str | None = None
    attention_budget: int | None = None
    profile: str | None = None
    adapter: str | None = None
    thought_mode: str | None = None
    call_mode: str | None = None
    priority: int | None = None
    image_rate: float | None = Field(default=None, gt=0, le=1)
    keep_blocks: Blocks
    skip_blocks: Blocks

    @model_validator(mode="after")
    def _blocks_differ(self) -> "Rule":
        if both := set(self.keep_blocks) & set(self.skip_blocks):
            raise ValueError(f"block {min(both)} is both kept and skipped")
        return self


class Rules(Record):
    rules: list[Rule] = Field(default=[], max_length=256)
    thought_mode: str | None = None  # these two hold where no rule sets its own
    call_mode: str | None = None
    cooldown_turns: int = Field(default=2, ge=0, le=16)
    intents: dict[str, Annotated[list[Text], Field(min_length=2)]] = Field(default={}, max_length=64)
    encoder: str | None = None  # a folder, from the policy's own
    least_intent_score: float = Field(default=0.2, ge=0, le=1)
    drift: DriftLimits = DriftLimits()


class RulesFile:
    """A policy's file, by a shipped name or a path."""

    def __init__(self, spec: str) -> None:
        shipped = shipped_names(REQUEST_POLICIES)
        self.path = path = REQUEST_POLICIES / f"{spec}.yaml" if spec in shipped else Path(spec)
        if not path.is_file():
            raise DsaEdgeError(
                f"There is no request policy {spec!r}. Give a YAML file or one of: {', '.join(shipped)}."
            )
        values, self._tree = read_yaml_tree(path)
        if not isinstance(values, dict):
            raise DsaEdgeError(f"The policy {path} holds no settings. Begin it with `rules:`.")
        try:
            self.rules = Rules.model_validate(values, strict=True)
        except ValidationError as error:
            finding = error.errors()[0]
            message = finding["msg"].removeprefix("Value error, ")
            if finding["type"] == "string_type":  # YAML reads yes, 12, 2026-01-02 and `a: b` as other things
                message += f", and YAML reads it as {finding['input']!r:.60}. Put it in single quotes"
            raise self.fault(finding["loc"], message) from error
        if sum(map(len, self.rules.intents.values())) > MAX_EXAMPLES:
            raise self.fault(("intents",), f"there are more than {MAX_EXAMPLES:,} examples")

    def pattern(self, rule: int, index: int) -> Any:
        """Compiles a pattern with RE2, which has no lookaround, and so takes time in proportion to the text."""
        options = re2.Options()
        options.case_sensitive = False
        options.log_errors = False
        options.max_mem = 1 << 20
        try:
            return re2.compile(self.rules.rules[rule].when.patterns[index], options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
            raise self.fault(("rules", rule, "when", "patterns", index), f"RE2 refuses it ({reason})") from error

    def fault(self, place: Place, message: str) -> DsaEdgeError:
        """Returns an error at the line of the deepest part of `place` that the file has."""
        node = self._tree
        line = 0
        for step in place:
            found = [pair for pair in node.value if pair[0].value == step] if isinstance(node, yaml.MappingNode) else []
            if found:
                key, node = found[-1]  # keys that `<<` merged in come first
                line = key.start_mark.line
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step in range(len(node.value)):
                node = node.value[step]
                line = node.start_mark.line
        return DsaEdgeError(f"{self.path}, line {line + 1}: {'.'.join(map(str, place))}: {message.rstrip('.')}.")
