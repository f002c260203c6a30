"""The calls that one answer may make: their grammar, and reading one."""

import secrets
from collections.abc import Sequence
from copy import copy

from dsa_edge.runtime.chat.call_format import PROBE_ID, ToolCallFormat
from dsa_edge.runtime.chat.call_syntax import CallHead, CallSyntax, Words
from dsa_edge.runtime.chat.json_arguments import JsonArguments, Rules, quoted
from dsa_edge.runtime.chat.literal_arguments import QuotedArguments, QuotedReader
from dsa_edge.runtime.chat.markup import ANY_ID, MARK, Cursor, marked
from dsa_edge.runtime.chat.pruning import enforceable
from dsa_edge.runtime.chat.python_arguments import PythonArguments, PythonReader
from dsa_edge.runtime.chat.xml_arguments import read_xml_arguments, xml_arguments_rule
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.options import Function, Json
from dsa_edge.runtime.tokenizer import Tokenizer

MAX_CALLS = 8  # in one answer


class ToolParser:
    def __init__(
        self,
        form: ToolCallFormat,
        functions: Sequence[Function],
        several: bool,
        tokenizer: Tokenizer,
        forbidden: bool = False,
    ) -> None:
        """With `forbidden`, calls are recognised only so that the answer can end where one begins."""
        self._form = form
        self.syntax = CallSyntax.of(form, tokenizer)
        self.functions = {function.name: function for function in functions}
        self.most = 0 if forbidden else MAX_CALLS if several else 1

    def rules(self, vocabulary: Vocabulary, guided: bool = True) -> str:
        """Lark, whose rule `calls` is one call up to the end of its arguments, and then any text.

        `guided` says that the grammar holds from the answer's start.
        """
        if self.syntax.pythonic:
            return self._pythonic_rules(vocabulary, guided)
        syntax, rules = self.syntax, Rules()

        def words(some: Words) -> str:
            spelled = (
                "/[A-Za-z0-9_-]{1,32}/" if word == ANY_ID else vocabulary.literal(word.replace(MARK, ""))
                for word in some
            )
            return " WS? ".join(spelled)

        def key(keys: Words) -> str:
            return rules.define(" | ".join(quoted(quoted(key)) for key in dict.fromkeys(keys)), "T")

        def call(function: Function) -> str:
            values = self._arguments_rule(rules, function, vocabulary)
            if not syntax.name_keys:
                return f"{quoted(function.name)} WS? {words(syntax.middle)} {'' if self._form.xml else 'WS?'} {values}"
            name = f"{key(syntax.name_keys)} COLON {quoted(quoted(function.name))}"
            arguments = f"{key(syntax.argument_keys)} COLON {values}"
            return f"{name} COMMA {arguments} | {arguments} COMMA {name}"

        choices = " | ".join(map(call, self.functions.values()))
        openings = " | ".join(f"{words(opening)} WS?" for opening in syntax.openings if opening)
        opening = f"({openings}){'?' * syntax.bare}" if openings else ""
        envelope = r'("[" WS?)? OPEN ("\"type\"" COLON "\"function\"" COMMA)?' if syntax.name_keys else ""
        return "\n".join([f"calls: {opening} {envelope} ({choices}) /(?s:.+)/?", *filter(None, rules.lines)])

    def _pythonic_rules(self, vocabulary: Vocabulary, guided: bool) -> str:
        """This grammar holds from a call's opening. Unless `guided`, it lets any text follow that names no tool."""
        rules = Rules()
        choices = []
        for name, function in self.functions.items():
            head = rules.define(f'WS? ("[" WS?)? {quoted(name)} " "? "(" WS?', "T")
            choices.append(f"{head} {PythonArguments(rules, function).arguments()} /(?s:.+)/?")
        if not guided:
            names = " | ".join(map(quoted, self.functions))
            any_call = rf"/[\s\x1c-\x1f\[]*/ ({names}) /[\s\x1c-\x1f]*(\((?s:.*))?/"
            choices.append(rules.define(f"/(?s:.+)/ & ~({any_call})", "T") + "?")
        opening = vocabulary.literal(self.syntax.spelled_opening)
        return "\n".join([f"calls: {opening} ({' | '.join(choices)})", *filter(None, rules.lines)])

    def keeping(self, functions: Sequence[Function]) -> "ToolParser":
        kept = copy(self)
        kept.functions = {function.name: function for function in functions}
        return kept

    def relaxed(self) -> "ToolParser":
        """Without the keywords that cannot be enforced. It raises if a strict tool has one."""
        return self.keeping(list(map(enforceable, self.functions.values())))

    def read(self, head: CallHead, cursor: Cursor) -> Json:
        """The call, once the cursor's text holds the whole of its arguments."""
        arguments = head.arguments or self._read_arguments(self.functions[head.name], cursor)
        # Mistral's template takes back ids of nine letters and digits only.
        identifier = secrets.token_hex(len(PROBE_ID))[: len(PROBE_ID)]
        return {"id": identifier, "type": "function", "function": {"name": head.name, "arguments": arguments}}

    def _arguments_rule(self, rules: Rules, function: Function, vocabulary: Vocabulary) -> str:
        form = self._form
        if form.xml:
            return xml_arguments_rule(rules, function, form.xml, form.first_closer, vocabulary)
        if form.quote:
            return QuotedArguments(rules, function, vocabulary, form.quote).arguments()
        return JsonArguments(rules, function).arguments()

    def _read_arguments(self, function: Function, cursor: Cursor) -> str:
        form = self._form
        if form.xml:
            return read_xml_arguments(cursor, function, form.xml, form.first_closer, self.syntax.special)
        if form.quote:
            return QuotedReader(cursor, marked(form.quote, self.syntax.special)).read()
        if form.pythonic:
            return PythonReader(cursor).read()
        if self.syntax.name_keys:
            cursor.need(":")
        return cursor.json_text()
