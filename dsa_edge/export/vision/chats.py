"""Chats about pictures, which the source model writes, for calibration and tuning.

In a window, a token past the vocabulary stands for a row of `embeddings`. Only the statistics of these windows matter,
so Qwen3-VL's further features are added to its embeddings at once, and every row turns by its plain position.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.tensors import Array, Tensors
from dsa_edge.export.device import to_numpy
from dsa_edge.export.model.network import Network
from dsa_edge.export.source.calibration import with_all_layers
from dsa_edge.export.tuning.corpus import OPENINGS
from dsa_edge.export.tuning.writer import ChatFrame, Continuation, write
from dsa_edge.export.vision.encoder import Encoder
from dsa_edge.export.vision.pictures import CHAT_TOKENS, Pictures
from dsa_edge.files import read_text
from dsa_edge.progress import Progress
from dsa_edge.runtime.images.framing import layout
from dsa_edge.runtime.tokenizer import IMAGE, Spliced, Tokenizer

PICTURES = "pictures"  # this kind of text, and its questions in OPENINGS


class _Questions(Continuation):
    """Each answer is followed by another question."""

    temperature = 0.8

    def __init__(self, prompt: list[int], following: Callable[[], list[int]], stops: Collection[int]) -> None:
        super().__init__(lambda: prompt, stops)
        self._opening = following


def encode_pictures(
    pictures: Pictures, tensors: Tensors, architecture: Architecture, seed: int, progress: Progress
) -> Array:
    """[pictures, tokens, hidden]."""
    encoder, frames = Encoder.of_bundle(tensors, architecture), list(pictures.frames(np.random.default_rng(seed)))
    return np.stack([to_numpy(encoder(frame).sum(dim=1)) for frame in progress.track(frames, "Encoding pictures")])


def with_rows(table: Tensor, embeddings: Array) -> Tensor:
    return torch.cat([table, torch.as_tensor(embeddings).flatten(0, 1).to(table)])


def embedded_chats(
    source: Network,
    encoder: Tensors,
    pictures: Pictures,
    tokenizer: Tokenizer,
    stops: Collection[int],
    seed: int,
    progress: Progress,
) -> Tensors:
    """A window of calibration for each picture: `embedded` is [pictures, length, hidden]."""
    embeddings = encode_pictures(pictures, encoder, source.architecture, seed, progress)
    size = len(embeddings), min(embeddings.shape[1] + CHAT_TOKENS, source.architecture.max_context)
    chats = write_chats(with_all_layers(source), tokenizer, stops, embeddings, size, seed, progress)
    return {"embedded": to_numpy(with_rows(source.embedding, embeddings)[torch.as_tensor(chats)])}


def write_chats(
    source: Network,
    tokenizer: Tokenizer,
    stops: Collection[int],
    embeddings: Array,
    size: tuple[int, int],
    seed: int,
    progress: Progress,
) -> Array:
    """int64 [chats, length], as `size` has them. The source's layers must be in memory."""
    vision, random, frame = source.architecture.vision, np.random.default_rng(seed), ChatFrame.of(tokenizer)
    assert vision
    questions, around = json.loads(read_text(OPENINGS))[PICTURES], layout(vision, tokenizer)

    def question() -> str:
        return str(random.choice(questions))

    def following() -> list[int]:
        asked = tokenizer.encode_plain(question())
        return [*frame.to_user, *asked, *frame.to_assistant] if frame else asked

    def replaced(tokens: list[int], others: Collection[int]) -> list[int]:
        return [new for token in tokens for new in (others if token == vision.token else [token])]

    def chat(number: int) -> _Questions:
        first = source.architecture.vocabulary + number % len(embeddings) * embeddings.shape[1]
        prompt = tokenizer.encode_chat([{"role": "user", "content": Spliced([IMAGE, question()])}])
        return _Questions(
            replaced(prompt, replaced(around, range(first, first + embeddings.shape[1]))), following, stops
        )

    seeing = replace(source, embedding=with_rows(source.embedding, embeddings))
    return to_numpy(write(seeing, [chat(number) for number in range(size[0])], size[1], seed, progress))
