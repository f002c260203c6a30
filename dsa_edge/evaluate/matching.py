"""Whether an answer in prose gives the expected one. An answer that leaves it in doubt is wrong."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from decimal import Decimal

_LETTER = "[^\\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"  # or a digit, but not of a script that has no spaces
_EMPHASIS = re.compile(r'["`\u201c\u201d]|(?<![\w*])[*_]+(?=[^\s*])|(?<=[^\s*])[*_]+(?![\w*])')
_SIGNS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})
_LOOK_BACK = 40  # characters before a word or a number, in which what introduces it is sought

_NOT = r"(\bnot|n't|\bcannot|\bnever|\bneither|\bnor|\brather than|\binstead of)"
_DENIAL = re.compile(rf"{_NOT} ((?!but )[\w']+ ){{0,2}}$")
_DENIAL_AFTER = re.compile(r" (is|are|was|would be)( not|n't| wrong| incorrect)\b")
_HEDGE = re.compile(r"\b(or( it is| maybe)?|whether( \w+){0,3}|(more|less|fewer|greater) than|at (least|most)) $")
_OPERATOR = r"([+\u00d7\u00f7/^]| [-*x] |\b(plus|minus|times|divided by|multiplied by)\b)"

_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
# Before a noun, as in "no danger", and before a number, as in "aisle no. 5", the word is no verdict.
_VERDICT = re.compile(
    r"\b(yes|true|false)\b|(?<=answer is )no\b|(?<=answer: )no\b|(?!(?<=\w )no\. ?\d)\bno\b(?!-\w)"
    r"(?! (?!(i|it|he|she|we|you|they|there|this|that|the|because|since|but|not)\b)[\w('])"
)
_SOUGHT = re.compile(r"\b(is|are) there (an? |any )?(?P<thing>\w+)")
# A choice's letter. Before most words, "a" is the article.
_CHOICE = re.compile(r"(?<![\w.'-])(a(?! (?!(is|or|and|because)\b)\w)|[b-h])(?![\w'-]|\.\w)")

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_UNIT = r"(?:[kcm]?m|[km]?[gwv]|m?[sl]|h|min|[kmg]?hz|[kmg]b|lbs?|ft|mph)\b"
_DIGITS = (
    rf"(?:(?<![\w)])-)?(?<!{_LETTER})(?<!\d[.,])(?:(?<![\w.])\.)?\d+(?:[.,]\d+)*(?:(?!{_LETTER}|[.,]\d)|(?={_UNIT}))"
)
_NUMBER = re.compile(rf"{_DIGITS}|(?<![\w-])(?:{'|'.join(_NUMBER_WORDS)})(?![\w-])")
_CLAUSE_END = re.compile(r"[.!;](?: |$)|(?<=\?) |[\n\u3002]|\b(?:so|but|therefore|thus)\b")
_RESULT = re.compile(r"(=|####|boxed|'s|\b(is|are|was|be|equals?|equal to|gives|makes|get|answer|total))[ :$\\({]*$")
_ANSWER = re.compile(r"(####|boxed|\banswer( is)?)[ :$\\({]*$")


def plain(text: str) -> str:
    """Drops a text's case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def gives(answer: str, expected: Sequence[str], question: str) -> bool:
    """Whether the answer gives any of those expected: a yes or a no, a number, a choice's letter, or other words."""
    said = "\n".join(map(_bare, answer.splitlines()))
    wanted = [_bare(text) or plain(text) for text in expected]
    asked = _bare(question)
    numbers = [text.removesuffix(".") for text in wanted if _NUMBER.fullmatch(text.removesuffix("."))]
    if numbers:
        values = set(map(_value, numbers))
        passed_over = set(map(_value, _NUMBER.findall(asked))) - values
        if _concluding_number(_without_list_numbers(said), passed_over, one_counts="one" in numbers) in values:
            return True
    others = [text for text in wanted if text.removesuffix(".") not in numbers]
    return any(_gives_words(said, text, asked) for text in others)


def _bare(text: str) -> str:
    """Returns the plain text without quotation marks and Markdown's emphasis."""
    return plain(_EMPHASIS.sub("", plain(text).translate(_SIGNS)))


def _gives_words(said: str, text: str, asked: str) -> bool:
    word = text.removesuffix(".")
    if word in _OPPOSITES:
        return _has_verdict(said, word, asked)
    if _CHOICE.fullmatch(word):
        return {match[0] for match in _CHOICE.finditer(said) if _is_asserted(match, asked)} == {word}
    before = rf"(?<!{_LETTER})" if re.match(_LETTER, text[0]) else ""
    after = rf"(?!{_LETTER})" if re.match(_LETTER, text[-1]) else ""
    if text[0].isdigit():
        before += r"(?<!\d[.,])(?<!^-)(?<! -)"
    if text[-1].isdigit():
        after += r"(?![.,]\d)"
    matches = re.finditer(before + re.escape(text) + after, plain(said))
    has_number = re.search(r"\d", text)
    return any(_is_asserted(match, asked) and not (has_number and _is_operand(match)) for match in matches)


def _is_asserted(match: re.Match[str], asked: str = "") -> bool:
    """Whether a match is neither denied, asked nor one of several guesses.

    "X is not" may answer a question that has a "not".
    """
    before = _before(match)
    after = match.string[match.end() :]
    is_denied = _DENIAL.search(before) or (_DENIAL_AFTER.match(after) and not re.search(_NOT, asked))
    return not (is_denied or _HEDGE.search(before) or after.startswith((" or ", "?")))


def _is_operand(match: re.Match[str]) -> bool:
    return bool(re.search(f"{_OPERATOR} ?$", _before(match)) or re.match(f" ?{_OPERATOR}", match.string[match.end() :]))


def _has_verdict(said: str, verdict: str, asked: str) -> bool:
    """Whether the answer gives this verdict (yes, no, true or false), and never its opposite.

    With no such word, "no people" is a no to "Are there people?".
    """
    found = set()
    for match in _VERDICT.finditer(said):
        if _is_asserted(match):
            found.add(match[0])
        elif re.search(r"(\bnot|n't) $", _before(match)):
            found.add(_OPPOSITES[match[0]])
    sought = _SOUGHT.search(asked)
    if not found and sought and re.search(rf"\bno {sought['thing']}\b", said):
        found.add("no")
    return verdict in found and _OPPOSITES[verdict] not in found


def _without_list_numbers(said: str) -> str:
    """Drops the 1., 2. and so on that begin the items of a list."""
    items: list[str] = []
    rest = said
    while marker := re.search(rf"(?<!\S){len(items) + 1}[.)] (?=\S)", rest):
        items.append(rest[: marker.start()])
        rest = rest[marker.end() :]
    return "\n".join([*items, rest]) if len(items) > 1 else said


def _concluding_number(said: str, passed_over: Collection[str], one_counts: bool) -> str | None:
    """Finds the number called the answer, unless another result follows. Else that of the last clause that has one.

    Of several in that clause, the last counts if it is stated as a result. Those `passed_over` count only as results.
    The word "one" is as often a pronoun.
    """
    concluded = None
    answer = None
    for clause in _CLAUSE_END.split(said):
        values: set[str | None] = set()
        result = None
        for match in _NUMBER.finditer(clause):
            before = _before(match)
            is_result = _RESULT.search(before) or clause.strip(" ,") == match[0]
            value = _value(match[0])
            if _is_operand(match) or _DENIAL.search(before) or (match[0] == "one" and not one_counts):
                continue
            if not is_result and value in passed_over:
                continue
            stated = value if _is_asserted(match) else None
            values.add(stated)
            result = stated if is_result else None
            if _ANSWER.search(before):
                answer = stated
            elif is_result and stated != answer:
                answer = None
        if values:
            concluded = values.pop() if len(values) == 1 else result
    return answer or concluded


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - _LOOK_BACK, 0) : match.start()]


def _value(number: str) -> str:
    """Gives one spelling to 1,000, 1000 and 1000.0, to .5 and 0.50, and to 6 and six."""
    if number in _NUMBER_WORDS:
        return str(_NUMBER_WORDS.index(number))
    digits = re.sub(r",(?=\d{3}\b)", "", number)
    return f"{Decimal(digits).normalize():f}" if re.fullmatch(r"-?\d*\.\d+", digits) else digits
