"""Reading a user's text: the tokens of the whole, in memory that does not grow with it."""

import hashlib
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from dsa_edge import DsaEdgeError, files
from dsa_edge.bundle.store import TextAssets
from dsa_edge.evaluate import windows
from dsa_edge.evaluate.windows import UserText
from dsa_edge.runtime.tokenizer import Tokenizer
from tests.support.tiny import TEMPLATE, TEXT, byte_tokenizer

BYTES = Tokenizer(TextAssets(byte_tokenizer().to_str(), TEMPLATE), {"eos_token": "<|e|>"})


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(windows, "PIECE", 400)


def chat_line(*contents):
    return json.dumps({"messages": [{"role": "user", "content": content} for content in contents]}) + "\n"


def trained(kind):
    """A tokenizer with merges, which cuts as GPT-2's or as Llama 2's does."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    cutting = tokenizers.pre_tokenizers.ByteLevel() if kind == "GPT-2" else tokenizers.pre_tokenizers.Metaspace()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Split("\n", "isolated"), cutting]
    )
    tokenizer.train([str(TEXT)], tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False))
    tokenizer.pre_tokenizer = cutting
    if kind == "Llama 2":
        parts = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = tokenizers.normalizers.Sequence(parts), None
    return Tokenizer(TextAssets(tokenizer.to_str(), None), {})


@pytest.mark.parametrize("kind", ["GPT-2", "Llama 2"])
def test_the_pieces_give_the_tokens_and_the_digest_of_the_whole_however_it_was_saved(tmp_path, kind):
    tokenizer, whole = trained(kind), TEXT.read_text("utf-8")
    (tmp_path / "text").write_text(whole, "utf-8-sig", newline="\r\n")
    text = UserText.read(tmp_path / "text", tokenizer, 32, 1)
    assert text.whole and text.tokens.tolist() == tokenizer.encode_plain(whole)
    assert text.sha256 == hashlib.sha256(whole.encode()).hexdigest()


@pytest.mark.parametrize("form", ["lines", "no breaks", "chats", "one chat"])
def test_a_long_text_gives_passages_from_all_over_it_in_bounded_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(windows, "LEAST_KEPT", 4000)
    numbers = [f"<{number:06}>" for number in range(100_000)]
    lines = [" ".join(numbers[at : at + 20]) for at in range(0, len(numbers), 20)]
    written = {
        "lines": "\n".join(lines),
        "no breaks": "".join(numbers),
        "chats": "".join(map(chat_line, lines)),
        "one chat": chat_line(" ".join(numbers)),
    }[form]
    path = tmp_path / ("text.jsonl" if "chat" in form else "text.txt")
    path.write_text(written)
    tracemalloc.start()
    text = UserText.read(path, BYTES, 32, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(written) / 4 or form == "one chat"  # a line is held whole
    assert not text.whole and 4000 <= len(text.tokens) < 10_000
    assert text.sha256 == hashlib.sha256(written.encode()).hexdigest()
    seen = [int(part[:6]) for part in BYTES.spell(text.tokens.tolist()).split("<") if part[6:7] == ">"]
    assert np.histogram(seen, 5, (0, len(numbers)))[0].min() > len(seen) / 10
    assert len(UserText.read(path, BYTES, 32, 500).tokens) >= 32 * 500


def test_chats_go_through_the_template_whatever_their_length(tmp_path):
    path = tmp_path / "chats.JSONL"
    line = '{"id": 7, "messages": [{"role": "user", "content": "a\u2028b"}]}\n'
    path.write_text(f"{line}\n{chat_line('word ' * 300)}{line}", "utf-8-sig", newline="\r\n")
    short, long = ([256, *BYTES.encode_plain(f"user\n{content}"), 257] for content in ("a\u2028b", "word " * 300))
    assert UserText.read(path, BYTES, 32, 1).tokens.tolist() == short + long + short
    assert UserText.read(path, BYTES, 32, 1, plain=True).tokens.tolist() == BYTES.encode_plain(files.read_text(path))


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b"Some text.")
    os.close(writing)
    text = UserText.read(Path(f"/dev/fd/{reading}"), BYTES, 32, 1)
    os.close(reading)
    assert BYTES.spell(text.tokens.tolist()) == "Some text."


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", chat_line("Hi").encode() * 500 + b'{"text": "plain"}', "line 501: messages: Field required"),
        ("a.jsonl", b"\n" + b"x" * (files.MAX_LINE + 1), "line 2: it is over the limit of 2,000,000 characters"),
        ("a.jsonl", b"\n \n", "is empty"),
        ("a.txt", b"word " * 5000 + b"caf\xe9", "is not UTF-8"),
        ("a.txt", b"word " * 5000 + b"\0", "holds NUL bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_even_in_a_part_that_is_not_used(tmp_path, monkeypatch, name, data, message):
    monkeypatch.setattr(windows, "LEAST_KEPT", 100)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DsaEdgeError, match=message):
        UserText.read(tmp_path / name, BYTES, 32, 1)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(DsaEdgeError, match="over the limit of 32 MiB"):
        UserText.read(tmp_path / "large", BYTES, 32, 1)
