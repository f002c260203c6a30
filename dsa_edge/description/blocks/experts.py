"""A mixture of experts: feed-forward blocks of which a router picks a few for each row."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from dsa_edge.description.block import Block, Builder
from dsa_edge.description.tensors import TensorSpec, TensorSpecs, floats
from dsa_edge.description.weights import GluType, Projection

MAX_EXPERTS = 1024  # one block of threads groups the rows, with a thread for each
MAX_CHOSEN = 32  # a warp holds a row's choices, with a lane for each
ROUTER = "experts.router"
ROUTER_NORM = "experts.router_norm"
# These three are for a block that runs beside an Mlp. Each result has a norm, and so has their sum.
MLP_NORM = "experts.mlp_norm"
OWN_NORM = "experts.own_norm"
SUM_NORM = "experts.sum_norm"
GAIN = "experts.gain"
# Successive rows choose alike, so n of them touch as many experts as n to this power would if they were independent.
# It fits Granite 3.1's 1B-A400M from 2 to 8 rows.
_LIKENESS = 0.75


class Experts(Block):
    """Adds the chosen experts' outputs, each times its weight.

    A routed expert's weight is its softmax among the chosen, or among all. A shared one is always chosen, and its
    weight is the sigmoid of its score. The shared ones come last.
    """

    part: ClassVar[str] = "experts"

    kind: Literal["experts"] = "experts"
    neurons: PositiveInt  # of one expert
    routed: PositiveInt
    chosen: PositiveInt  # of those, for a row
    shared: NonNegativeInt = 0
    renormalized: bool = True
    activation: GluType = "swiglu"
    beside_mlp: bool = False  # it also takes the result of the Mlp before it, as in Gemma 4

    @model_validator(mode="after")
    def _check_chosen(self) -> "Experts":
        if self.chosen > self.routed:
            raise ValueError("chosen must be at most routed")
        return self

    def matrices(self) -> tuple[Projection, Projection]:
        sizes = self.hidden, 2 * self.neurons
        gate_up = Projection("expert_gate_up", *sizes, self.format, norm=True, activation=self.activation)
        down = Projection("expert_down", self.neurons, self.hidden, self.format)
        experts = self.routed + self.shared
        chosen = self.chosen + self.shared
        return replace(gate_up, experts=experts, chosen=chosen), replace(down, experts=experts, chosen=chosen)

    def touched(self, rows: int, successive: bool) -> float:
        """Returns how many experts so many rows are expected to choose between them, as a multiple of one row's."""
        missed = (1 - self.chosen / self.routed) ** (rows**_LIKENESS if successive else rows)
        return float(self.routed * (1 - missed) + self.shared) / (self.chosen + self.shared)

    def add_nodes(self, builder: Builder) -> None:
        name = builder.local(self.kind)
        wiring = {"x": builder.stream, "router": builder.local(ROUTER), "norm": builder.local(ROUTER_NORM)}
        attributes = {"chosen": self.chosen, "shared": self.shared, "renormalized": int(self.renormalized)}
        route = builder.add("RouteExperts", name, wiring, attributes | {"epsilon": builder.epsilon})
        x = builder.stream
        reads = []
        for projection in self.projections:
            wiring = {"x": x, "experts": route["experts"], "threshold": route["thresholds"]}
            made = builder.add(
                "ExpertLinear", builder.local(projection.name), wiring, projection.attributes(builder.epsilon)
            )
            x = made["y"]
            reads.append(made["reads_out"])
        wiring = {"x": x, "weights": route["weights"], "residual": builder.stream, "reads": builder.reads}
        wiring |= {"first_reads": reads[0], "second_reads": reads[1]}
        joined = builder.add("JoinExperts", f"{name}.joined", wiring, {"residual": int(not self.beside_mlp)})
        builder.reads = joined["reads_out"]
        builder.stream = self._join_mlp(builder, joined["y"]) if self.beside_mlp else joined["y"]

    def own_tensors(self) -> TensorSpecs:
        specs = {ROUTER: TensorSpec("float16", (self.routed + self.shared, self.hidden))}
        norms = [ROUTER_NORM, *([MLP_NORM, OWN_NORM, SUM_NORM] if self.beside_mlp else [])]
        specs |= dict.fromkeys(norms, floats(self.hidden, role="norm"))
        return specs | ({GAIN: floats(1, role="norm")} if self.gain else {})

    def why_no_kernels(self) -> str | None:
        if self.routed + self.shared <= MAX_EXPERTS and self.chosen + self.shared <= MAX_CHOSEN:
            return None
        return f"The GPU kernels take up to {MAX_EXPERTS:,} experts in a layer, of which {MAX_CHOSEN} for a token."

    def _join_mlp(self, builder: Builder, own: str) -> str:
        def normed(norm: str, x: str, residual: str, gain: bool = False) -> str:
            wiring = {"x": x, "norm": builder.local(norm), "residual": residual, "gain": builder.local(GAIN)}
            attributes = {"epsilon": builder.epsilon, "residual": int(bool(residual)), "gain": int(gain)}
            return builder.add("PostNorm", builder.local(f"{norm}.applied"), wiring, attributes)["y"]

        both = normed(OWN_NORM, own, normed(MLP_NORM, builder.local("down.y"), ""))
        return normed(SUM_NORM, both, builder.stream, self.gain)
