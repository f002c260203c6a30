"""Which prompt each slot of the KV cache holds, and which slot a new prompt takes.

Only the rows that prefill wrote count. Rows from decode depend on the sparsity that made them, so an answer is
prefilled when it returns as history.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dsa_edge.runtime.prefix import shared_length

_REMEMBERED = 16  # prompts that were overwritten
_PROVEN_WORTH = 4  # of a token of a conversation that has been continued before, against another's
_URGENT_WORTH = 32  # of a token of a more urgent request than the one that needs a slot


@dataclass
class _Slot:
    tokens: list[Hashable] = field(default_factory=list)
    proven: bool = False
    priority: int = 0
    regret: int = 0  # the tokens that others had to compute again since this slot was last of use


class Placement(NamedTuple):
    slot: int
    source: int  # whose first `shared` positions it starts from. They are copied if that is another slot
    shared: int


class PrefixCache:
    """Places prompts in slots. Eviction prefers prompts that are short, of low priority and never reused.

    A slot loses worth only when an overwritten prompt comes back, so a stale one gives way to conversations that go on,
    and to nothing else.
    """

    def __init__(self, slots: int, resume_point: Callable[[int, int], int] = lambda slot, length: length) -> None:
        """`resume_point` is the back end's. Of slots that share as much, the source is the one that gives most back."""
        self._resume_point = resume_point
        self._slots = [_Slot() for _ in range(slots)]
        self._overwritten = deque[list[Hashable]](maxlen=_REMEMBERED)

    def place(
        self, prompt: Sequence[Hashable], busy: Collection[int] = (), reuse: bool = True, priority: int = 0
    ) -> Placement:
        """Chooses a slot for a prompt. Its last token is never shared, since that one's logits are wanted."""
        slots = self._slots
        start = prompt[:-1]
        shared = [shared_length(slot.tokens, start) for slot in slots]
        most = max(shared)
        missed = max((shared_length(tokens, start) for tokens in self._overwritten), default=0) - most

        def lost(index: int) -> int:
            others = [prompt, *(other.tokens for other in slots if other is not slots[index])]
            return len(slots[index].tokens) - max(shared_length(slots[index].tokens, other) for other in others)

        def cost(index: int) -> tuple[int, int]:
            worth = lost(index) * (_PROVEN_WORTH if slots[index].proven else 1)
            worth *= _URGENT_WORTH if slots[index].priority < priority else 1
            return max(worth - slots[index].regret, min(worth, 1)), -shared[index]

        free = [index for index in range(len(slots)) if index not in busy]
        index = min(free, key=cost) if len(free) > 1 else free[0]
        sources = [other for other in (index, *range(len(slots))) if shared[other] == most]
        source = max(sources, key=lambda other: self._resume_point(other, most))
        if len(slots) > 1 and lost(index):
            self._overwritten.append(slots[index].tokens)
        for slot in slots:
            slot.regret += max(missed, 0)
        # A prompt that shares only a template's first lines with another does not continue it.
        continues = 2 * most > len(slots[source].tokens) and (most > 0.9 * len(slots[source].tokens) or missed > 0)
        if continues:
            slots[source].regret = 0
        kept = most if reuse else 0
        slots[index] = _Slot(list(prompt[:kept]), continues or missed > most, priority)
        return Placement(index, source, kept)

    def fill(self, slot: int, tokens: Sequence[Hashable]) -> None:
        """Notes the tokens that a slot now holds."""
        self._slots[slot].tokens = list(tokens)
