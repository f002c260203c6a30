"""One request's work, which the engine's thread fills in and the HTTP side reads."""

import secrets
from dataclasses import dataclass, field

from dsa_edge.runtime.engine.request_state import GenerationState
from dsa_edge.serve.protocol.errors import ApiError, as_api_error
from dsa_edge.serve.request_policy.selection import SparsitySelection


@dataclass(eq=False)
class RequestState(GenerationState[SparsitySelection]):
    id: str = field(default_factory=lambda: secrets.token_hex(12))  # /status shows it, so it must unlock nothing

    @property
    def rate(self) -> float:
        """The rate that it ran at. With no decode step yet, it is the rate that it was given."""
        return self.usage.rate or self.allowance.sparsity.rate

    @property
    def refusal(self) -> ApiError | None:
        """Its error, as a client gets it."""
        return as_api_error(self.error) if self.error else None
