"""A YAML loader that gives every fault a line, and that a small file cannot keep busy."""

from typing import Any

import yaml
from yaml.reader import ReaderError

_MAX_DEPTH = 64
_MAX_VALUES = 200_000  # with every alias written out. A long text counts once for each 100 characters
_MAX_DIGITS = 100
_TAG = "tag:yaml.org,2002:"
_KINDS = {"timestamp": "date", "int": "whole number", "float": "number", "bool": "truth value", "str": "text"}
_QUOTE = "If it is text, put it in single quotes"
_ADVICE = {  # by what PyYAML was reading
    "while scanning a double-quoted scalar": "Use single quotes, in which a backslash is only a backslash",
    "while parsing a flow sequence": "Close the list, and put any text with punctuation in single quotes",
    "while parsing a flow mapping": "Close the braces, and put any text with punctuation in single quotes",
    "while scanning for the next token": "Indent with spaces, and put text that begins with a sign in single quotes",
}


class YamlError(ValueError):
    """A fault in YAML, with its cause, its line and what to do."""

    def __init__(self, cause: str, mark: Any, advice: str = "Correct it") -> None:
        super().__init__(f"{cause}, at line {mark.line + 1}, column {mark.column + 1}. {advice}.")


def parse(text: str) -> tuple[Any, yaml.Node | None]:
    """Parse a document into its value, and the tree that knows each part's line."""
    try:
        loader = _Loader(text)
    except ReaderError as error:
        before = text[: error.position].split("\n")
        place = yaml.Mark("", error.position, len(before) - 1, len(before[-1]), None, 0)
        raise YamlError(f"it holds the control character U+{error.character:04X}", place, "Delete it") from error
    try:
        root = loader.get_single_node()
        return root and loader.construct_document(root), root
    except YamlError:
        raise
    except yaml.MarkedYAMLError as error:
        began = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        cause = f"{error.context}{began}, {error.problem}" if error.context else str(error.problem)
        mark = error.problem_mark
        advice = _ADVICE.get(error.context or "", "Correct it")
        if mark and "\xa0" in "".join(text.split("\n")[max(mark.line - 1, 0) : mark.line + 1]):
            advice = "Replace the no-break space on or just before that line with a plain one"
        raise YamlError(cause, mark, advice) from error
    except (ValueError, OverflowError, RecursionError) as error:  # such as an escape past the end of Unicode
        raise YamlError(f"it cannot be read ({error})", loader.get_mark()) from error


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._sizes: dict[yaml.Node, int] = {}  # in values, of each node that is complete

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        before = self._values
        if self._depth == _MAX_DEPTH:
            raise YamlError(f"it is nested more than {_MAX_DEPTH} deep", event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1 + len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 1
            self._sizes[node] = self._values - before
        elif node in self._sizes:
            self._values += self._sizes[node]
        else:
            raise YamlError(f"the alias *{event.anchor} lies inside what it stands for", event.start_mark)
        if self._values > _MAX_VALUES:
            raise YamlError(f"with its aliases written out it has over {_MAX_VALUES:,} values", event.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key, which PyYAML would take. This runs before `<<` adds keys that may be overridden."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise YamlError("a list or a mapping stands where a key should", key.start_mark, _QUOTE)
            if key.value in seen:
                raise YamlError(f"{key.value[:80]} is set twice", key.start_mark)
            seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Give a line to whatever Python raises in PyYAML's constructors, as for the date 2026-13-45."""
        kind = node.tag.removeprefix(_TAG)
        if node.tag not in self.yaml_constructors:
            raise YamlError(f"the tag {kind[:80]!r} is unknown", node.start_mark, _QUOTE)
        try:
            if kind in ("int", "float") and len(node.value) > _MAX_DIGITS:
                raise ValueError(f"it has over {_MAX_DIGITS} digits")
            value = super().construct_object(node, deep)
            if isinstance(value, str):
                value.encode()  # an escape can make half of a surrogate pair, which nothing can store
            return value
        except (ValueError, ArithmeticError, LookupError, AttributeError, TypeError) as error:
            shown = repr(node.value[:40]) if isinstance(node, yaml.ScalarNode) else "this"
            why = f" ({str(error)[:100]})" if isinstance(error, ValueError) else ""
            raise YamlError(f"{shown} is no {_KINDS.get(kind, kind)}{why}", node.start_mark, _QUOTE) from error
