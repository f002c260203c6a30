"""The examples in README.md and docs/, and the `dsa-edge` command lines among them.

`tests/released_manual` has the examples of each page as version 0.1.0 published them, and in 0.2.0.md those that
the next release added. They count too.
"""

import re
import shlex
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import click
from markdown_it import MarkdownIt

from dsa_edge.cli.main import cli
from dsa_edge.errors import DsaEdgeError

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("tests/released_manual/*.md"))]
_PLACEHOLDER = re.compile(r"[A-Z][A-Z_]*(\|[A-Z][A-Z_]*)*|\.\.\.")  # such as BUNDLE, or NAME|FILE
_COMMAND = re.compile(r"(?:^|[;&|]\s+|\$ )(?:sudo\s+|\w+=\S*\s+)*(?:\S*/bin/)?dsa-edge(?=\s+(?![^\w\s-]))(.*)")


class Example(NamedTuple):
    page: str
    line: int
    language: str  # what follows the fence, or "inline"
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def local_links(page):
    """The targets of a page's links and images, but for those on the web."""
    children = [child for token in _tokens(page) for child in token.children or ()]
    targets = [child.attrGet("href") or child.attrGet("src") for child in children]
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    titles = [title.content for token, title in pairwise(_tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def examples(*languages):
    for path in PAGES:
        for token in _tokens(path):
            found = [(token.info.strip(), token.content)] if token.type == "fence" else []
            found += [("inline", child.content) for child in token.children or () if child.type == "code_inline"]
            for language, text in found:
                if language in languages:
                    yield Example(str(path.relative_to(ROOT)), token.map[0] + 1, language, text)


def command_lines(script):
    """The words after each `dsa-edge`. Brackets around optional parts are dropped, and the parts are kept."""
    for line in script.replace("\\\n", " ").splitlines():
        while match := _COMMAND.search(line.strip()):
            words = shlex.split(match[1], comments=True)
            ours = list(takewhile(lambda word: not re.match(r"\d?[|;&<>]", word), words))
            yield [word.strip("[]") for word in ours]
            line = shlex.join(words[len(ours) + 1 :])


def parse(words, whole):
    """The command's values by name, without running it. A mention in a sentence need not be `whole`."""
    command, context, words = cli, click.Context(cli, **cli.context_settings), list(words)
    while isinstance(command, click.Group) and words and not words[0].startswith("-") and not is_placeholder(words[0]):
        _, command, words = command.resolve_command(context, words)
    if isinstance(command, click.Group) and not any(word.startswith("-") for word in words):
        return {}
    options, filled = {flag: param for param in command.params for flag in param.opts}, []
    for before, word in zip([None, *words], words, strict=False):
        if before in options and not getattr(options[before], "is_flag", True):
            filled.append(_value(options[before], word, context))
        elif word != "...":
            filled.append(word)
    try:
        return command.make_context(command.name, filled, context).params
    except click.exceptions.Exit:  # --help and --version
        return {}
    except (click.MissingParameter, click.BadOptionUsage):
        if whole and "..." not in words:
            raise
        return {}


def is_placeholder(word):
    return bool(_PLACEHOLDER.fullmatch(word))


def _value(option, word, context):
    """For a placeholder, something that the option takes. Each of `a|b` must be taken, and one is returned."""
    if not is_placeholder(word):
        for choice in word.split("|"):
            option.type.convert(choice, option, context)
        return choice
    for value in (word, "1", "a.png", *getattr(option.type, "choices", ()), option.default):
        try:
            option.process_value(context, [value] if option.multiple else value)
        except (click.BadParameter, DsaEdgeError):
            continue
        return str(value)
    raise AssertionError(f"found no value for {option.opts[0]} {word}")
