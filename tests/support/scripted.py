"""A model that wants to write a given text, behind chat templates in the manner of real families'."""

import json
import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from unittest import mock

import numpy as np
import tokenizers

from dsa_edge.backends.backend import Backend
from dsa_edge.backends.ort_adapters import OrtAdapters
from dsa_edge.bundle.store import TextAssets
from dsa_edge.evaluate.shapes import as_exported
from dsa_edge.ops.builder import Subgraph
from dsa_edge.ops.step import NO_SPARSITY, StepResult
from dsa_edge.runtime.grammar import Vocabulary
from dsa_edge.runtime.model import Model
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support.serving import serving

SPECIAL = ["<|s|>", "<|e|>", "[TOOL_CALLS]", "[/TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
TAGS = ["<call>", "</call>", "<result>", "<escape>", "<key>", "</key>", "<value>", "</value>"]  # of FORMS
_CONTEXT = 4096

_LAMP = {
    "room": {"type": "string"},
    "on": {"type": "boolean"},
    "level": {"type": "integer", "minimum": 0, "maximum": 9},
    "colour": {"type": "object", "properties": {"hue": {"type": "number"}, "name": {"type": "string"}}},
}
TOOLS = [
    {"type": "function", "function": {"name": "lamp", "parameters": {"properties": _LAMP, "required": ["room", "on"]}}},
    {"type": "function", "function": {"name": "lamp_test", "description": "It takes nothing."}},
]


def template(calls="", before="", opening=""):
    """`calls` is what an assistant's turn writes after its text, and `before` what any turn writes before it."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|s|>{{ m.role }}\n"
        + before
        + "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        + calls
        + "<|e|>{% endfor %}{% if add_generation_prompt %}<|s|>assistant\n"
        + "{% if enable_thinking is false %}<think></think>{% endif %}"
        + opening
        + "{% endif %}"
    )


def _each_call(text):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + "{% endfor %}"


_UNQUOTED_JSON = (
    "{% macro spell(v) %}{% if v is string %}<escape>{{ v }}<escape>{% elif v is mapping %}{{ '{' }}"
    "{% for key in v %}{{ key }}:{{ spell(v[key]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for item in v %}{{ spell(item) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v if v is none else v | tojson }}{% endif %}{% endmacro %}"
)


def pythonic(string):
    """A template in LFM2's manner. `string` is how it writes the string `value`."""
    return template(
        "{{ '[TOOL_CALLS][' if m.tool_calls }}"
        + _each_call(
            "{{ f.name }}({% for key, value in f.arguments.items() %}{{ key }}={% if value is string %}"
            + string
            + "{% else %}{{ value | tojson if value is mapping else value }}{% endif %}{{ ', ' if not loop.last }}"
            "{% endfor %}){{ '][/TOOL_CALLS]' if loop.last else ', ' }}"
        )
    )


FORMS = {
    "pythonic": pythonic(r"""'{{ value | replace("\\", "\\\\") | replace("'", "\\'") }}'"""),
    "tagged": template(_each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>")),
    "bare": template(
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call a turn') }}{% endif %}"
        + _each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
    ),
    "listed": template(
        "{{ '[TOOL_CALLS][' if m.tool_calls }}"
        + _each_call(
            "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
            "{{ dict(f, id=c.id) | tojson }}{{ ']' if loop.last else ', ' }}"
        )
    ),
    "unwrapped": template(_each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
    "xml": template(
        _each_call(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
            "{{ value | tojson if value is mapping else value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        )
    ),
    "pairs": template(
        _each_call(
            "<call>{{ f.name }}{% for key, value in f.arguments.items() %}<key>{{ key }}</key>\n"
            "<value>{{ value if value is string else value | tojson }}</value>{% endfor %}</call>"
        )
    ),
    "quoted": _UNQUOTED_JSON
    + template(
        _each_call("<call>call:{{ f.name }}{{ spell(f.arguments) }}</call>")
        + "{{ '<result>' if m.tool_calls and loop.last }}"
        + "{{ raise_exception('A result has a name') if m.role == 'tool' and not m.name }}"
    ),
}


def tokenizer_of(texts=(), special=SPECIAL):
    """Bytes, and pieces of those texts that begin and end anywhere, even inside a character."""
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces, rng = dict.fromkeys(sorted(as_bytes.alphabet())), random.Random(0)
    for text in texts:
        for word in special:
            text = text.replace(word, "\0")
        spelled = "".join(piece for piece, _ in as_bytes.pre_tokenize_str(text))
        pieces |= dict.fromkeys(spelled[at : at + rng.randint(2, 14)] for at in range(len(spelled)))
    made = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    made.pre_tokenizer, made.decoder = as_bytes, tokenizers.decoders.ByteLevel()
    made.add_special_tokens(special)
    return made


def rewritten(bundle, source, tokenizer=None, stop="<|e|>", tool_source=None, **manifest):
    """The bundle with another template and tokenizer. Its graph no longer fits it."""
    tokenizer = tokenizer or tokenizer_of()
    sizes = {"vocabulary": tokenizer.get_vocab_size(), "max_context": _CONTEXT}
    manifest["architecture"] = bundle.manifest.architecture.with_options(**sizes)
    manifest["stop_tokens"] = [tokenizer.token_to_id(stop)]
    text = TextAssets(tokenizer.to_str(), source, tool_source)
    return replace(bundle, text=text, manifest=bundle.manifest.model_copy(update=manifest))


class FakeBackend:
    """A back end of one slot. A subclass has `prompt_logits` for a prefill, and `row` for a row's logits and rate."""

    slots, alignment, architecture = 1, 1, as_exported("llama-3.2-1b")

    @cached_property
    def adapters(self):
        return OrtAdapters(Subgraph(), 0, None)

    def step(self, batch, sampling=(), draft=None, *, hidden=False, prefill=False, meanwhile=None):
        (span,) = batch
        logits, rate = (self.prompt_logits(span), 1.0) if prefill else self.row(span)
        return StepResult(logits[None], np.zeros((1, self.hidden), "f") if hidden else None, [rate])

    def commit(self, slot, path):
        pass

    run_end = Backend.run_end

    def resume_point(self, slot, length):
        return length

    def close(self):
        pass

    encode = None  # it reads no images


class ScriptedBackend(FakeBackend):
    """It prefers any token that continues `wants`. Once it is made to write something else, it wants `otherwise`.

    In those texts a special token's name stands for the token. A zero byte inside the name has it spelled out instead.
    """

    name, device, context, prefill_rows, footprint = "scripted", "none", _CONTEXT, _CONTEXT, None

    def __init__(self, bundle):
        vocabulary, self._tokenizer = Vocabulary(bundle), Tokenizer(bundle.text, {})
        self._bytes = [vocabulary.bytes_of(token) for token in range(vocabulary.size)]
        for token in tokenizers.Tokenizer.from_str(bundle.text.tokenizer).get_added_tokens_decoder():
            self._bytes[token] = b"\xff%d;" % token  # no text has that byte, so an added token is written whole
        self._tokens = {spelling: token for token, spelling in enumerate(self._bytes)}
        self._stop, self.hidden = bundle.manifest.stop_tokens[0], bundle.manifest.architecture.hidden
        self._held = []
        self.wants, self.otherwise, self.rng = "", "", np.random.default_rng(0)

    def prompt_logits(self, span):
        self._held = tokens = [*self._held[: span.position], *span.tokens]
        self.prompt, self.steps, self._left = self._tokenizer.spell(tokens), [], self._spelled(self.wants)
        self._fallback = self._spelled(self.otherwise)
        return self._logits()

    def row(self, span):
        (token,), sparsity = span.tokens, span.sparsity
        self.steps.append((self._tokenizer.spell([token]), sparsity))
        if self._left.startswith(self._bytes[token]):
            self._left = self._left.removeprefix(self._bytes[token])
        else:
            self._left = self._fallback
        return self._logits(), sparsity.rate

    def _spelled(self, text):
        tokens = [token for part in text.split("\0") for token in self._tokenizer.encode_raw(part)]
        return b"".join(self._bytes[token] for token in tokens)

    def _logits(self):
        logits = self.rng.random(len(self._bytes), np.float32)
        logits[self._stop] = 20
        starts = {self._left[:size] for size in range(1, 40)} - {b"", b"\xff"} & self._tokens.keys()
        logits[[self._tokens[start] for start in starts]] += 50
        return logits


def scripted_model(bundle, sparsity=NO_SPARSITY):
    return Model(bundle, Prompts(bundle), sparsity, ScriptedBackend(bundle))


@contextmanager
def scripted_daemon(bundle, **settings):
    backend = ScriptedBackend(bundle)
    with ExitStack() as stack:
        with mock.patch("dsa_edge.runtime.model.open_with_slots", lambda *_: backend):  # only while it starts
            served = stack.enter_context(serving(bundle, **settings))
        served.backend = backend
        yield served


def written(model, calls):
    """Calls, each a name and its arguments, as the model's own template writes them."""
    turn = [{"id": "a23456789", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    text = model.prompts.tokenizer.render_chat([{"role": "x", "content": "", "tool_calls": turn}], False)
    return text.removeprefix("<|s|>x\n").removesuffix("<|e|>")


def said(model, text, otherwise="", **options):
    """The answer of a model that wants to write `text`."""
    model.backend.wants, model.backend.otherwise = text, otherwise
    return model.generate("Hello", **{"max_tokens": 900} | options)


def made(calls):
    """Each call's name and arguments."""
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls or ()]
