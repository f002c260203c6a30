"""The draft layer: a model of one layer that guesses the next tokens from the real model's hidden states.

Its row for a position takes three of the model's states there, and the token that came next. The row for each further
guess takes the layer's own output, and the token that it guessed.
"""

from pydantic import Field, NonNegativeInt, PositiveInt

from dsa_edge.description.layers import ProjectionSpec
from dsa_edge.description.tensors import TensorSpec, TensorSpecs, floats, prefixed
from dsa_edge.description.weights import GROUP, WeightFormat
from dsa_edge.records import Record

DRAFT = "draft"  # the prefix of its tensors and its nodes
PARTS = 4  # of its input: the token's embedding, the two taps and the final state
WINDOW, MOST_NEURONS = 256, 4096


class Draft(Record):
    vocabulary: int = Field(gt=0, multiple_of=GROUP)  # the commonest tokens, which are all that it can guess
    ffn: PositiveInt
    window: PositiveInt
    taps: tuple[NonNegativeInt, NonNegativeInt]  # the layers whose outputs it takes. Neither is the last

    @classmethod
    def for_model(cls, ffn: list[int], tokens: int) -> "Draft | None":
        """For layers with these neurons, and at most so many tokens. None if there are too few of either."""
        if len(ffn) < 2 or tokens < GROUP:
            return None
        taps = len(ffn) // 6, min(2 * len(ffn) // 3, len(ffn) - 2)
        return cls(vocabulary=tokens // GROUP * GROUP, ffn=min(max(ffn), MOST_NEURONS), window=WINDOW, taps=taps)

    def fusion(self, hidden: int, form: WeightFormat) -> ProjectionSpec:
        """It makes the layer's residual stream of the parts."""
        return ProjectionSpec("fusion", PARTS * hidden, hidden, form)

    def outer_tensors(self, hidden: int, form: WeightFormat) -> TensorSpecs:
        """Those before and after the layer. The head is some columns of the model's scan."""
        vectors = {"norm": floats(hidden), "mean": floats(hidden), "bias": floats(self.vocabulary)}
        head = form.tensors(hidden, self.vocabulary) | vectors | {"choices": TensorSpec("int32", (self.vocabulary,))}
        return {"input.norm": floats(PARTS * hidden), **self.fusion(hidden, form).tensors(), **prefixed("head", head)}


def of_draft(name: str) -> bool:
    """Whether a tensor or a node is the draft layer's."""
    return name.startswith(f"{DRAFT}.")
