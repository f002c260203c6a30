"""Whether an answer in prose gives the expected one. An answer that leaves it in doubt is wrong."""

import re
import unicodedata
from collections.abc import Collection, Sequence

_LETTER = "[^\\W\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"  # or a digit, but not of a script that has no spaces
_DENIAL = re.compile(r"(\bnot|n['\u2019]t|\bnever|\brather than|\binstead of) ((a|an|the|in|be) )?$")
_LOOK_BACK = 24  # characters before a word or a number, in which what introduces it is sought

_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
# Before a noun, as in "no danger", the word is no verdict.
_VERDICT = re.compile(
    r"\b(yes|true|false)\b|\bno\b(?!-\w)(?! (?!(i|it|he|she|we|you|they|there|this|that|the|because|but|not)\b)\w)"
)

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_DIGITS = rf"(?:(?<![\w)])-)?(?<!{_LETTER})(?<!\d[.,])\d+(?:[.,]\d+)*(?!{_LETTER}|[.,]\d)"
_DIGITS_OR_WORD = rf"{_DIGITS}|(?<![\w-])(?:{'|'.join(_NUMBER_WORDS)})(?![\w-])"
_CLAUSE_END = re.compile(r"[.!?;](?: |$)|[\n\u3002]|\b(?:so|but|therefore|thus)\b")
_RESULT = re.compile(r"(=|####|boxed|\b(is|are|was|be|equals?|equal to|gives|makes|get|answer|total))[ :*$\\({]*$")
_OPERATOR = r"([+\u00d7\u00f7/^]| [-*x] |\b(plus|minus|times|divided by|multiplied by)\b)"


def plain(text: str) -> str:
    """The text without its case and its spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def gives(answer: str, expected: Sequence[str], question: str) -> bool:
    """Whether the answer gives any of those expected, each a yes or a no, a number, or other words."""
    said = "\n".join(map(plain, answer.splitlines()))
    wanted = [plain(text) for text in expected]
    numbers = [text for text in wanted if re.fullmatch(_DIGITS_OR_WORD, text)]
    pattern = _DIGITS_OR_WORD if set(numbers) & set(_NUMBER_WORDS) else _DIGITS
    values = set(map(_value, numbers))
    quoted = set(map(_value, re.findall(pattern, plain(question)))) - values
    if values and _concluding_number(said, pattern, quoted) in values:
        return True
    others = [text for text in wanted if text not in numbers]
    return any(_has_verdict(said, text) if text in _OPPOSITES else _mentions(plain(said), text) for text in others)


def _mentions(said: str, text: str) -> bool:
    """Whether it has the text as whole words, and does not deny it."""
    before = rf"(?<!{_LETTER})" if re.match(_LETTER, text[0]) else ""
    after = rf"(?!{_LETTER})" if re.match(_LETTER, text[-1]) else ""
    if text[0].isdigit():
        before += r"(?<!\d[.,])(?<!^-)(?<! -)"
    if text[-1].isdigit():
        after += r"(?![.,]\d)"
    return any(not _DENIAL.search(_before(match)) for match in re.finditer(before + re.escape(text) + after, said))


def _has_verdict(said: str, verdict: str) -> bool:
    """Whether it says this of yes and no, or of true and false, and never the other."""
    found = {_OPPOSITES[match[0]] if _DENIAL.search(_before(match)) else match[0] for match in _VERDICT.finditer(said)}
    return verdict in found and _OPPOSITES[verdict] not in found


def _concluding_number(said: str, pattern: str, quoted: Collection[str]) -> str | None:
    """The number of the last clause that has one. Of several there, the last counts if it is stated as a result.

    Operands, denied numbers and those that are only `quoted` from the question are passed over.
    """
    for clause in reversed(_CLAUSE_END.split(said)):
        values: set[str] = set()
        result = None
        for match in re.finditer(pattern, clause):
            before = _before(match)
            is_operand = re.search(f"{_OPERATOR} ?$", before) or re.match(f" ?{_OPERATOR}", clause[match.end() :])
            is_result = _RESULT.search(before) or clause.strip(" ,*") == match[0]
            value = _value(match[0])
            if not (is_operand or _DENIAL.search(before)) and (is_result or value not in quoted):
                values.add(value)
                result = value if is_result else None
        if values:
            return values.pop() if len(values) == 1 else result
    return None


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - _LOOK_BACK, 0) : match.start()]


def _value(number: str) -> str:
    """One spelling for 1,000, 1000 and 1000.0, and for 6 and six."""
    if number in _NUMBER_WORDS:
        return str(_NUMBER_WORDS.index(number))
    return re.sub(r",(?=\d{3}\b)|\.0+$", "", number)
