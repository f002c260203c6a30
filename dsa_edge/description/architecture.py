"""A model as a manifest stores it: a list of blocks between an embedding and a head."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, SerializeAsAny, model_validator

from dsa_edge.description import blocks
from dsa_edge.description.block import Block
from dsa_edge.description.blocks.attention import FREQUENCIES, Attention
from dsa_edge.description.blocks.experts import Experts
from dsa_edge.description.blocks.layer_embedding import LAYER_TABLE, LayerEmbedding
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.description.cache import MARGIN, CacheType
from dsa_edge.description.state import StateLayout
from dsa_edge.description.tensors import TensorSpecs, ceil_div, floats, ints, prefixed, round_up, total_bytes
from dsa_edge.description.vision import Vision
from dsa_edge.description.weights import (
    BUCKETS,
    GROUP,
    MAX_BITS,
    MIN_BITS,
    Head,
    Projection,
    WeightFormat,
    table_tensors,
)
from dsa_edge.discovery import import_submodules
from dsa_edge.records import Record

DRAFT = "draft"  # the prefix of the draft layer's tensors and nodes
DRAFT_PARTS = 4  # of its input that come from the model: the token's embedding, the two taps and the final state
_DRAFT_WINDOW = 256
_MOST_DRAFT_NEURONS = 4096
_USUAL_DRAFT_WIDTH = 1024  # unless the model's is less, or more than twice that
_MOST_DRAFT_RANK = 384

Kind = TypeVar("Kind", bound=Block)

import_submodules(blocks.__name__)
KINDS: dict[str, type[Block]] = {kind.model_fields["kind"].default: kind for kind in Block.__subclasses__()}


def _read_block(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    kind = str(stored.get("kind"))
    if kind not in KINDS:
        raise ValueError(f"there is no block of the kind {kind!r} in this release, only {', '.join(KINDS)}")
    return KINDS[kind].model_validate(stored)


class LongRope(Record):
    """LongRoPE's frequencies for a long context. Every position of that context uses them."""

    beyond: PositiveInt  # the longest context that keeps the usual ones
    frequencies: list[float]


class Narrowing(Record):
    """The sizes by which a draft layer reads fewer bytes than one of the model's own width would."""

    width: int = Field(gt=0, multiple_of=GROUP)  # of its residual stream
    kv_heads: PositiveInt  # each with as many query heads as the model's
    rank: int = Field(gt=0, multiple_of=GROUP)  # of its head, which follows a projection to so many values


class Draft(Record):
    """The draft layer: a model of one layer that predicts the next tokens from the real model's hidden states.

    Its row for a position takes three of the model's states there, and the token that came next. The row for each
    further draft token takes the layer's own output, and the token before it.
    """

    vocabulary: int = Field(gt=0, multiple_of=GROUP)  # the commonest tokens, which are all that it can predict
    ffn: PositiveInt
    window: PositiveInt
    taps: tuple[NonNegativeInt, NonNegativeInt]  # the layers whose outputs it takes. Neither is the last
    narrowing: Narrowing | None = None  # without one, its own output takes the place of the final state


class Architecture(Record):
    hidden: PositiveInt
    vocabulary: PositiveInt
    max_context: PositiveInt
    norm_epsilon: float
    tied: bool
    blocks: tuple[Annotated[SerializeAsAny[Block], BeforeValidator(_read_block)], ...] = Field(min_length=1)
    head_format: WeightFormat = WeightFormat()  # the draft layer has it too
    gated_head: bool = False
    head_buckets: PositiveInt = BUCKETS
    soft_cap: PositiveFloat | None = None  # of the logits
    long_rope: LongRope | None = None
    draft: Draft | None = None
    vision: Vision | None = None

    @model_validator(mode="after")
    def _check_blocks(self) -> "Architecture":
        layers = [block.layer for block in self.blocks]
        if layers != sorted(layers) or len(set(layers)) != self.layers:
            raise ValueError("the blocks must be in the order of their layers, with none left out")
        if any(block.hidden != self.hidden for block in self.blocks):
            raise ValueError(f"every block must have the hidden size {self.hidden}")
        if self.head_format.graded:
            raise ValueError("the head cannot have a graded format")
        return self

    @property
    def layers(self) -> int:
        return self.blocks[-1].layer + 1

    def layer(self, index: int) -> list[Block]:
        return [block for block in self.blocks if block.layer == index]

    def blocks_of(self, kind: type[Kind]) -> list[Kind]:
        return [block for block in self.blocks if isinstance(block, kind)]

    def with_options(self, **options: Any) -> "Architecture":
        """Returns a copy in which each option is set on the model and on every block that has such a field."""
        unknown = set(options).difference(Architecture.model_fields, *(kind.model_fields for kind in KINDS.values()))
        if unknown:
            raise ValueError(f"Neither a model nor a block has the option {min(unknown)!r}.")

        def own(owner: Record) -> dict[str, Any]:
            return {name: value for name, value in options.items() if name in type(owner).model_fields}

        changed = tuple(block.model_copy(update=own(block)) for block in self.blocks)
        return self.model_copy(update={"blocks": changed} | own(self))

    @property
    def neurons(self) -> list[int]:
        """The width of each feed-forward block."""
        return [block.neurons for block in self.blocks_of(Mlp)]

    def with_neurons(self, neurons: list[int]) -> "Architecture":
        """Returns a copy whose feed-forward blocks have these widths."""
        widths = dict(zip(self.blocks_of(Mlp), neurons, strict=True))
        changed = [b.model_copy(update={"neurons": widths[b]}) if isinstance(b, Mlp) else b for b in self.blocks]
        return self.with_options(blocks=tuple(changed))

    @property
    def cache_type(self) -> CacheType:
        return next((block.cache_type for block in self.blocks_of(Attention)), "float16")

    @property
    def rope_axes(self) -> bool:
        """Whether RoPE takes an image token's row and column too."""
        return any(block.rope_axes for block in self.blocks_of(Attention))

    @property
    def bidirectional_rows(self) -> int:
        """The most rows of an image that attend to each other in both directions, or 0 if its rows are causal."""
        looks_ahead = any(block.bidirectional_images for block in self.blocks_of(Attention))
        return self.vision.most_tokens if self.vision and looks_ahead else 0

    @property
    def states(self) -> dict[str, StateLayout]:
        """Each block's state, by the prefix of its tensors."""
        return {f"{block.prefix}.{block.kind}": state for block in self.blocks if (state := block.state)}

    @property
    def read_states(self) -> list[StateLayout]:
        """The states that a step reads, each as often as it does."""
        return [state for block in self.blocks if (state := block.read_state)]

    @property
    def prompt_layers(self) -> int:
        """The layers that every row of a prompt needs. The later ones write no state."""
        return max((block.layer for block in self.blocks if block.state), default=self.layers - 1) + 1

    @property
    def takes_branches(self) -> bool:
        """Whether a step can verify a tree of draft tokens that is more than a chain."""
        return all(state.takes_branches for state in self.states.values())

    @property
    def projections(self) -> dict[str, Projection]:
        """Every block's gated matrices, by the prefix of their tensors."""
        return {f"{block.prefix}.{one.name}": one for block in self.blocks for one in block.projections}

    @property
    def layer_weights(self) -> int:
        """The weights of all blocks that a token uses."""
        return sum(projection.active_weights for projection in self.projections.values())

    @property
    def stored_weights(self) -> int:
        """The same, with every expert."""
        return sum(projection.stored_weights for projection in self.projections.values())

    @property
    def has_experts(self) -> bool:
        return bool(self.blocks_of(Experts))

    def expert_bytes(self) -> tuple[int, int]:
        """Returns the sizes of all that a token's own experts hold, and of their codes alone."""
        stacks = [projection for projection in self.projections.values() if projection.experts]
        return sum(one.chosen * total_bytes(one.matrix_tensors()) for one in stacks), sum(
            one.code_bytes for one in stacks
        )

    def experts_touched(self, rows: int, successive: bool) -> float:
        """Returns what `Experts.touched` does, which is 1 for a model with none."""
        return next((block.touched(rows, successive) for block in self.blocks_of(Experts)), 1.0)

    @property
    def code_bytes(self) -> int:
        """The size of those weights' codes: what an activation rate of 1 reads."""
        return sum(projection.code_bytes for projection in self.projections.values())

    @property
    def bits(self) -> float:
        """The mean bits of codes that are stored for one of those weights. A token reads its rate's share of them."""
        return 8 * self.code_bytes / self.layer_weights

    @property
    def graded(self) -> bool:
        return any(block.format.graded for block in self.blocks)

    def with_fine(self, fine: Mapping[str, int]) -> "Architecture":
        """Returns a copy in which each projection, named as in `projections`, has so many inputs with a third plane."""
        counts = (tuple(fine[f"{block.prefix}.{one.name}"] for one in block.projections) for block in self.blocks)
        pairs = zip(self.blocks, counts, strict=True)
        return self.with_options(
            blocks=tuple(b.model_copy(update={"fine": own if any(own) else ()}) for b, own in pairs)
        )

    def with_int8_prefill(self, names: Collection[str]) -> "Architecture":
        """Returns a copy in which just these projections, named as in `projections`, take a prompt in INT8."""

        def changed(block: Block) -> Block:
            own = tuple(one.name for one in block.projections if f"{block.prefix}.{one.name}" in names)
            return block.model_copy(update={"int8_prefill": own})

        return self.with_options(blocks=tuple(map(changed, self.blocks)))

    def with_dense_heads(self, router: Collection[str]) -> "Architecture":
        """Returns a copy in which a block has dense heads just if the names of this router's tensors mark some."""

        def changed(block: Block) -> Block:
            if not isinstance(block, Attention):
                return block
            return block.model_copy(update={"dense_heads": f"{block.prefix}.router.dense" in router})

        return self.with_options(blocks=tuple(map(changed, self.blocks)))

    @property
    def int8_share(self) -> float:
        """The share of a token's weights whose products for a prompt are in INT8."""
        return sum(one.active_weights for one in self.projections.values() if one.int8_prefill) / self.layer_weights

    def with_bits(self, bits: float) -> "Architecture":
        """Returns a graded copy that stores about so many bits, with the same share of fine inputs in each projection.

        Export gives the third planes to other inputs, but to as many weights: of the experts, and of the rest.
        """
        graded = self.with_options(format=self.blocks[0].format.model_copy(update={"graded": True}), fine=())
        share = (bits - MIN_BITS) / (MAX_BITS - MIN_BITS)
        owed = defaultdict[int, float](float)  # weights, by the number of experts
        fine = {}
        for name, projection in graded.projections.items():
            due = owed[projection.experts] + share * projection.inputs * projection.outputs
            fine[name] = min(GROUP * max(round(due / (GROUP * projection.outputs)), 0), projection.inputs)
            owed[projection.experts] = due - fine[name] * projection.outputs
        return graded.with_fine(fine)

    @property
    def embedding_parts(self) -> int:
        """The vectors that an image token has: its embedding, and DeepStack's features for the first layers."""
        return 1 + len(self.vision.taps) if self.vision else 1

    @property
    def layer_width(self) -> int:
        """The values in all the per-layer embeddings of a row."""
        return sum(block.width for block in self.blocks_of(LayerEmbedding))

    @property
    def embedding_width(self) -> int:
        """The values that an image token has, of which its per-layer embeddings are the last."""
        return self.embedding_parts * self.hidden + self.layer_width

    @property
    def head(self) -> Head:
        table = "embedding" if self.tied else "head"
        buckets = min(self.head_buckets, self.vocabulary)
        return Head(self.hidden, self.vocabulary, self.head_format, table, buckets, self.gated_head, self.soft_cap)

    def why_no_kernels(self) -> str | None:
        """Says which size the GPU kernels do not take, if any."""
        return next(filter(None, (block.why_no_kernels() for block in self.blocks)), None)

    def frequencies_for(self, context: int) -> dict[str, list[float]]:
        """Returns the RoPE tables that a context of this length replaces, by name."""
        long_rope = self.long_rope
        return {FREQUENCIES: long_rope.frequencies} if long_rope and context > long_rope.beyond else {}

    def with_draft(self, tokens: int) -> "Architecture":
        """Returns a copy with a draft layer for at most so many tokens. With too few tokens or layers it has none."""
        tokens = min(tokens, self.vocabulary) // GROUP * GROUP
        if self.layers < 2 or not tokens or not self.blocks_of(Attention):
            return self.with_options(draft=None)
        taps = (
            min(self.layers // 6, self.prompt_layers - 1),
            min(2 * self.layers // 3, self.layers - 2, self.prompt_layers - 1),
        )
        neurons = [*self.neurons, *(block.chosen * block.neurons for block in self.blocks_of(Experts))]
        ffn = min(max(neurons), _MOST_DRAFT_NEURONS)
        width = min(max(_USUAL_DRAFT_WIDTH, round_up(self.hidden // 2, GROUP)), self.hidden)
        kv_heads = ceil_div(self.blocks_of(Attention)[0].kv_heads * width, self.hidden)
        rank = min(round_up(width // 2, GROUP), _MOST_DRAFT_RANK)
        narrowing = Narrowing(width=width, kv_heads=kv_heads, rank=rank)
        draft = Draft(vocabulary=tokens, ffn=ffn, window=_DRAFT_WINDOW, taps=taps, narrowing=narrowing)
        return self.with_options(draft=draft)

    @property
    def draft_width(self) -> int:
        return self.draft.narrowing.width if self.draft and self.draft.narrowing else self.hidden

    @property
    def draft_model(self) -> "Architecture":
        """The draft layer as a model of its own. Its cache never wraps, so it can resume wherever this model can."""
        assert self.draft
        common = {"layer": 0, "hidden": self.draft_width, "format": self.head_format}
        first = self.blocks_of(Attention)[0]
        kv_heads = self.draft.narrowing.kv_heads if self.draft.narrowing else first.kv_heads
        heads = {"heads": first.heads // first.kv_heads * kv_heads, "kv_heads": kv_heads}
        heads |= first.model_dump(include={"head_size", "cache_type"})
        window = {"window": self.draft.window, "window_margin": max(self.max_context, MARGIN)}
        return Architecture(
            **self.model_dump(include={"max_context", "norm_epsilon", "head_format"}),
            hidden=self.draft_width,
            vocabulary=self.draft.vocabulary,
            tied=False,
            blocks=(
                Attention.model_validate(common | heads | window),
                Mlp.model_validate(common | {"neurons": self.draft.ffn}),
            ),
        )

    @property
    def draft_fusion(self) -> Projection:
        """The projection from the draft layer's inputs to its residual stream."""
        own = self.draft_width if self.draft_bottleneck else 0
        return Projection("fusion", DRAFT_PARTS * self.hidden + own, self.draft_width, self.head_format)

    @property
    def draft_bottleneck(self) -> Projection | None:
        """The projection from a narrow draft layer's residual stream to its head."""
        if not (self.draft and self.draft.narrowing):
            return None
        return Projection("bottleneck", self.draft_width, self.draft.narrowing.rank, self.head_format, norm=True)

    def block_tensors(self) -> TensorSpecs:
        return {name: spec for block in self.blocks for name, spec in block.tensors().items()}

    def decoder_tensors(self) -> TensorSpecs:
        """Returns the weights that every step uses."""
        table = table_tensors(self.vocabulary, self.hidden)
        specs = prefixed("embedding", table) | self.block_tensors()
        return specs | self.head.tensors() | prefixed(self.head.table, table)

    def draft_tensors(self) -> TensorSpecs:
        """Returns the draft layer's weights, if there is one."""
        if not self.draft:
            return {}
        specs = self.draft_model.block_tensors()
        specs["input.norm"] = floats(self.draft_fusion.inputs, role="norm")
        specs |= self.draft_fusion.tensors()
        head = self.draft_model.head
        if bottleneck := self.draft_bottleneck:
            specs |= bottleneck.tensors()
            head = replace(head, hidden=bottleneck.outputs)
        specs |= head.tensors()
        specs["head.choices"] = ints(self.draft.vocabulary)
        return prefixed(DRAFT, specs)

    def vision_tensors(self) -> TensorSpecs:
        return self.vision.tensors(self.hidden) if self.vision else {}

    def host_tensors(self) -> TensorSpecs:
        """Returns the INT8 table of per-layer embeddings, if there is one. Each has a scale of its own."""
        if not (count := len(self.blocks_of(LayerEmbedding))):
            return {}
        rows = ints(self.vocabulary, self.layer_width // 4, role="host")
        return prefixed(LAYER_TABLE, {"rows": rows, "row_scales": floats(self.vocabulary, count, role="host")})

    def loaded_tensors(self) -> TensorSpecs:
        """Returns the weights that a back end holds in memory."""
        return self.decoder_tensors() | self.draft_tensors() | self.vision_tensors()

    def tensors(self) -> TensorSpecs:
        """Returns every weight of a bundle, in the order of the weights file."""
        return self.loaded_tensors() | self.host_tensors()

    def weight_bytes_read(self, rate: float, head_rate: float = 1.0) -> float:
        """Returns the bytes of weights that the kernels read for one token. On a Jetson, bytes set the speed.

        Codes count at their rates, tables by the rows looked up, and all else whole, even a bypassed block's scales.
        Of experts, only the token's own count.
        """
        specs = self.decoder_tensors()
        whole = total_bytes(specs) - total_bytes(specs, "table", "table_scales")
        stacks = (one for one in self.projections.values() if one.experts)
        whole -= sum((one.experts - one.chosen) * total_bytes(one.matrix_tensors()) for one in stacks)
        looked_up = total_bytes(table_tensors(1 + self.head.buckets, self.hidden)) + 4 * self.layer_width
        skipped = (1 - rate) * self.code_bytes + (1 - head_rate) * self.head.code_bytes
        return whole + looked_up - skipped

    def state_bytes_read(self, position: int, budget: int | None) -> int:
        """Returns the bytes of state that the kernels read for the row at `position`."""
        return sum(state.bytes_read(position, budget) for state in self.read_states)

    def draft_bytes_read(self, passes: int, position: int) -> float:
        """Returns the bytes that the draft layer reads in so many passes.

        The fusion skips the codes of inputs that are zeros: its own output in the first pass, and then the states.
        """
        if not (self.draft and passes):
            return 0.0
        each = total_bytes(self.draft_tensors()) + self.draft_model.state_bytes_read(position, None)
        fusion = self.draft_fusion
        taken = DRAFT_PARTS * self.hidden + (passes - 1) * (self.hidden + self.draft_width)
        return passes * each - (passes * fusion.inputs - taken) * fusion.row_bytes
