"""The draft layer, lowered for ONNX Runtime."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from dsa_edge.backends.ort_session import Session
from dsa_edge.description.architecture import Architecture
from dsa_edge.description.draft import of_draft
from dsa_edge.description.tensors import Tensors
from dsa_edge.ops.draft_io import CHANCE, CONTROL, DRAFT_HIDDEN, GUESS, PREVIOUS, draft_inputs, draft_tensors
from dsa_edge.ops.graph import Graph, onnx_type
from dsa_edge.ops.registry import calls
from dsa_edge.ops.step import POSITION, DraftStep, Guess


class OrtDraft:
    """`caches` are the back end's, with the layer's own among them."""

    def __init__(self, graph: Graph, shape: Architecture, caches: Tensors, exact: bool) -> None:
        assert shape.draft
        own, self._window = calls(graph.model, of_draft), shape.draft.window
        self.taps = list(dict.fromkeys(own[0].tensors[key] for key in ("early", "middle", "state")))
        self._appended = {out: name for call in own for out, name in call.in_place.items() if name in caches}
        self._caches = {name: caches[name] for name in self._appended.values()}
        inputs = {name: onnx_type(spec.dtype) for name, spec in draft_tensors(shape.hidden).items()}
        inputs |= dict.fromkeys([*self.taps, *self._caches], TensorProto.FLOAT)
        outputs = dict.fromkeys([CHANCE, DRAFT_HIDDEN, *self._appended], TensorProto.FLOAT)
        self._session = Session(own, graph.weights, inputs, outputs | {GUESS: TensorProto.INT32}, exact)
        self._previous = np.zeros((1, shape.hidden), np.float32)

    def guess(
        self, states: Tensors, sources: Sequence[int], following: Sequence[int], step: DraftStep, slot: int
    ) -> Guess:
        """`states` are the model's `taps`, and each token follows the row of them that `sources` gives."""
        guess, entry, tokens = Guess(len(following), [], []), step.entry, following
        for _ in range(step.guesses):
            outputs = self._run(states, sources[: len(tokens)], tokens, entry, slot)
            guess.tokens.append(int(outputs[GUESS][0]))
            guess.chances.append(float(outputs[CHANCE][0]))
            entry, sources, tokens, self._previous = (
                entry + len(tokens),
                [-1],
                guess.tokens[-1:],
                outputs[DRAFT_HIDDEN][-1:],
            )
        return guess

    def close(self) -> None:
        self._caches.clear()
        self._session.close()

    def _run(self, states: Tensors, sources: Sequence[int], tokens: Sequence[int], entry: int, slot: int) -> Tensors:
        """The lowering is shown only the window, as though the cache began there. RoPE keeps the true positions."""
        oldest, end = max(entry - self._window, 0), entry + len(tokens)
        inputs = draft_inputs(tokens, sources, range(entry, end), slot, len(tokens) - 1)
        inputs[CONTROL][:, POSITION] -= oldest
        past = {name: cache[slot, oldest : 1 + entry] for name, cache in self._caches.items()}
        outputs = self._session.run(inputs | states | past | {PREVIOUS: self._previous})
        for output, name in self._appended.items():
            self._caches[name][slot, 1 + entry : 1 + end] = outputs[output]
        return outputs
