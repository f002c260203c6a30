"""All that `plan` and `power simulate` need to know of a model. It holds no weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from dsa_edge.bundle.manifest import Manifest, Mode
from dsa_edge.description.architecture import Architecture
from dsa_edge.power.dvfs.plan import Rates
from dsa_edge.power.model import ModelCost
from dsa_edge.runtime.costs import Reads, counted_reads, model_cost


@dataclass(frozen=True)
class ModelOutline:
    shape: Architecture
    modes: Mapping[str, Mode]
    reads: Reads
    keep: float  # the share of the source's FFN neurons that it has
    basis: str  # where these came from, as words that can follow "from"
    default_mode: str

    @classmethod
    def of_bundle(cls, manifest: Manifest) -> "ModelOutline":
        basis = "the bundle's sizes and its counted rates"
        reads = counted_reads(manifest)
        return cls(manifest.architecture, manifest.modes, reads, manifest.recipe["keep"], basis, manifest.default_mode)

    def cost(self, mode: str, prompt: int) -> ModelCost:
        return model_cost(self.shape, self.reads, self.modes[mode].budget_at(prompt), prompt)

    def rates(self, mode: str, prompt: int) -> Rates:
        """As the governor would be told of it."""
        modes = {name: settings.rate for name, settings in self.modes.items()}
        return Rates(sorted(self.reads, reverse=True), modes, modes[mode], self.cost(mode, prompt))
