"""The source model writes text: many samples side by side, each with some tokens dictated."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_edge.description.tensors import ceil_div
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.device import half_precision
from dsa_edge.export.model.network import Network, state_bytes
from dsa_edge.progress import Progress
from dsa_edge.runtime.tokenizer import Tokenizer

_GPU_SHARE, _CPU_BYTES = 0.7, 1e9  # of the free memory, for the caches and logits of the samples written at once
_MOST_SAMPLES = 4096
_LONGEST_QUESTION = 96  # tokens
_MARK = "CONTENTOFATURN"


class Continuation:
    """Continues an opening. Where the model would stop, another opening follows."""

    temperature = 1.0

    def __init__(self, opening: Callable[[], list[int]], stops: Collection[int], first: Sequence[int] = ()) -> None:
        self._opening, self._stops, self._dictated = opening, stops, deque([*first, *opening()])

    def next_token(self, drawn: int) -> int:
        """The token to write, given the one that the model drew."""
        if not self._dictated and self._ends_at(drawn):
            self._dictated.extend(self._what_follows())
        return self._dictated.popleft() if self._dictated else drawn

    def _ends_at(self, drawn: int) -> bool:
        return drawn in self._stops

    def _what_follows(self) -> list[int]:
        return self._opening()


@dataclass(frozen=True)
class ChatFrame:
    """The tokens that a chat template puts around the turns."""

    start: list[int]
    to_assistant: list[int]
    to_user: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatFrame | None":
        """None for a model with no template, or with one that does not show each turn once."""
        turns = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
        try:
            pieces = tokenizer.render_chat(turns, answer_follows=True).split(_MARK)
        except DsaEdgeError:
            return None
        if len(pieces) != len(turns) + 1:
            return None
        start, _, to_user, to_assistant = map(tokenizer.encode_raw, pieces)
        return cls(start, to_assistant[len(tokenizer.opening) :], to_user[len(tokenizer.opening) :])


class Conversation(Continuation):
    """The model writes both sides, from the first words of the user's turn. `turns` has what each side said."""

    temperature = 0.8

    def __init__(self, frame: ChatFrame, first_words: list[int], stops: Collection[int]) -> None:
        super().__init__(lambda: first_words, stops, frame.start)
        self._frame, self.turns = frame, [list(first_words)]

    def next_token(self, drawn: int) -> int:
        if not self._dictated and not self._ends_at(drawn):
            self.turns[-1].append(drawn)
            return drawn
        return super().next_token(drawn)

    def _ends_at(self, drawn: int) -> bool:
        return drawn in self._stops or (len(self.turns) % 2 == 1 and len(self.turns[-1]) >= _LONGEST_QUESTION)

    def _what_follows(self) -> list[int]:
        self.turns.append([])
        return self._frame.to_user if len(self.turns) % 2 else self._frame.to_assistant


@torch.no_grad()
def write(network: Network, samples: Sequence[Continuation], length: int, seed: int, progress: Progress) -> Tensor:
    """int64 [samples, length], on the CPU. The network's layers must be in memory."""
    architecture, device, dtype = network.architecture, network.head.device, network.head.dtype
    each = state_bytes(architecture, length, dtype) + 12 * architecture.vocabulary
    room = _GPU_SHARE * torch.cuda.mem_get_info()[0] if device.type == "cuda" else _CPU_BYTES
    batches = ceil_div(len(samples), max(1, min(int(room / each), _MOST_SAMPLES)))
    random, written = torch.Generator(device).manual_seed(seed), list[Tensor]()
    for batch in progress.track(range(batches), "Writing text"):
        some = samples[batch * len(samples) // batches : (batch + 1) * len(samples) // batches]
        written.append(_write_batch(network, some, length, random))
    return torch.cat(written)


def _write_batch(network: Network, samples: Sequence[Continuation], length: int, random: torch.Generator) -> Tensor:
    device = network.head.device
    states = network.new_states(len(samples), length)
    temperatures = torch.tensor([[sample.temperature] for sample in samples], device=device)
    columns = [[sample.next_token(0) for sample in samples]]  # the first token is always dictated
    with half_precision(device):
        for _ in range(1, length):
            logits = network.logits(network(torch.tensor(columns[-1], device=device)[:, None], states=states)[:, 0])
            drawn = torch.multinomial((logits / temperatures).softmax(dim=-1), 1, generator=random)[:, 0].tolist()
            columns.append([sample.next_token(token) for sample, token in zip(samples, drawn, strict=True)])
    return torch.tensor(columns, device="cpu").T.contiguous()
