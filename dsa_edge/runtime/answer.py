"""What Python's `generate` and `stream` return."""

import json
from collections.abc import Generator, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from dsa_edge.errors import DsaEdgeError, explain
from dsa_edge.runtime.engine.request_state import State, TokenOutput, Usage
from dsa_edge.runtime.options import Json
from dsa_edge.runtime.sampling import Logprob

Schema = Json | type[BaseModel]


class Answer(str):
    """An answer's text, which also carries the rest of it."""

    reasoning: str  # the model's thought, if it had one
    tool_calls: list[Json]  # in OpenAI's form
    logprobs: list[Logprob]  # of every token, if they were asked for
    usage: Usage
    _schema: Schema | None

    @property
    def parsed(self) -> Any:
        """The JSON that `schema` asked for, as an instance if that was a pydantic model."""
        if self._schema is None or self.usage.finish_reason != "stop" or self.tool_calls:
            raise DsaEdgeError("This answer is not whole JSON. Give a schema, and enough max_tokens to finish in.")
        try:
            return json.loads(self) if isinstance(self._schema, dict) else self._schema.model_validate_json(str(self))
        except ValidationError as error:  # a validator may ask more than its JSON schema says
            raise DsaEdgeError(f"The answer follows the schema, but not its validators: {explain(error)}.") from error

    @property
    def message(self) -> Json:
        """To append to the conversation."""
        extra = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": str(self), **{key: value for key, value in extra.items() if value}}


class Stream(Iterator[str]):
    """Yields an answer's text in pieces of whole characters."""

    def __init__(self, state: State, turns: Generator[None, None, None], schema: Schema | None) -> None:
        self._state, self._turns, self._schema = state, turns, schema
        self._read: list[TokenOutput] = []
        self.usage = state.usage

    def __next__(self) -> str:
        return next(filter(None, (piece.text for piece in self.outputs())))

    def outputs(self) -> Iterator[TokenOutput]:
        """In the place of the text alone, each token's `text`, `reasoning` and `logprob`."""
        for _ in self._turns:
            self._read.append(piece := self._state.pieces[0])
            yield piece

    @property
    def answer(self) -> Answer:
        """What has been read of it so far."""
        answer = Answer("".join(piece.text for piece in self._read))
        answer.reasoning = "".join(piece.reasoning for piece in self._read)
        answer.logprobs = [piece.logprob for piece in self._read if piece.logprob]
        answer.tool_calls, answer.usage = list(self._state.tool_calls), self.usage
        answer._schema = self._schema
        return answer

    def cancel(self) -> None:
        """Any thread may call it. The answer ends within a token, or a chunk of prefill."""
        self._state.cancelled = True

    def close(self) -> None:
        self._turns.close()
