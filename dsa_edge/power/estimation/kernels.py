"""The board model with dsa-edge's own kernels as the runtime. benchmarks/fit_kernel_model.py fits the constants.

The kernels were timed on an H100 only. An SM of a board is assumed to need as many cycles as one of that card.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dsa_edge.power.estimation.model import BoardModel, RuntimeCoefficients, overlapped

HOST_S = 0.0004  # for each token. Most of it is the time that a thread needs to wake from its wait for the GPU
# Below a knee, the GPU's clock limits even a kernel that only reads. It is what the matrix-vector points of
# benchmarks/board_points.csv give for each bit of the memory's bus.
BYTES_PER_GPU_CYCLE = 0.732
# A step that checks four rows, with four guesses of the draft layer, in lone dense rows. docs/drafts.md has both.
ROUND_OF_MEMORY, ROUND_OF_CYCLES = 1.22, 1.54


class ModelCost(NamedTuple):
    """What one model asks of a GPU for a token, at one context and one attention budget."""

    rates: tuple[float, ...]  # rising. The next two fields have a value for each
    gb: tuple[float, ...]
    megacycles: tuple[float, ...]  # that the SMs divide among themselves
    serial_megacycles: float  # in which kernels start and end, however many SMs there are
    prefill_megacycles: float  # for each token of a prompt, divided among the SMs
    stall_gb: float = 0.0  # the memory's idle time between kernels, as the bytes that it could have given

    def gb_at(self, rate: float) -> float:
        return float(np.interp(rate, self.rates, self.gb))

    def drafted(self, tokens_per_step: float) -> "ModelCost":
        """Of one token of a round. Its rows run dense, so no rate changes it."""
        gb, cycles = ROUND_OF_MEMORY / tokens_per_step, ROUND_OF_CYCLES / tokens_per_step
        fixed = cycles * self.serial_megacycles, self.prefill_megacycles, gb * self.stall_gb
        return ModelCost((1.0,), (gb * self.gb[-1],), (cycles * self.megacycles[-1],), *fixed)

    def rate_reading(self, gb: float) -> float:
        """The rate at which a lone row would read as much, by a straight line through the ladder's ends."""
        per_rate = (self.gb[-1] - self.gb[0]) / (1 - self.rates[0])
        return min(max(1 - (self.gb[-1] - gb) / per_rate, 0.0), 1.0)

    def computing_s(self, rate: float, sms: int, mhz: float) -> float:
        return float(np.interp(rate, self.rates, self.megacycles)) / (sms * mhz)

    def gpu_s(self, rate: float, sms: int, mhz: float, ceiling_gb_per_s: float) -> float:
        """Computing and reading are assumed to overlap as well as they were measured to in llama.cpp on a board."""
        reading = (self.gb_at(rate) + self.stall_gb) / ceiling_gb_per_s
        streaming = overlapped(self.computing_s(rate, sms, mhz), reading, RuntimeCoefficients().knee)
        return self.serial_megacycles / mhz + streaming

    def prefill_s(self, tokens: int, sms: int, mhz: float) -> float:
        return tokens * self.prefill_megacycles / (sms * mhz)


@dataclass(frozen=True)
class KernelModel(BoardModel):
    cost: ModelCost = field(kw_only=True)

    @classmethod
    def on(cls, board: BoardModel, cost: ModelCost) -> "KernelModel":
        return cls(board.draw, board.sms, board.memory_mhz, cost.gb_at(1), silicon=board.silicon, cost=cost)

    def read_ceiling(self, mhz: float) -> float:
        """The GB/s of a kernel that only reads."""
        return min(self._memory_gb_per_s, BYTES_PER_GPU_CYCLE * self.draw.bus_bits * mhz / 1e3)

    def token_s(self, mhz: float, rate: float = 1) -> float:
        return HOST_S + self.cost.gpu_s(rate, self.sms, mhz, self.read_ceiling(mhz))

    def prefill_pace(self, mhz: float, tokens: int) -> float:
        """However short a prompt is, every weight is read once."""
        return tokens / (self.token_s(mhz) + self.cost.prefill_s(tokens, self.sms, mhz))

    def _gb_at(self, rate: float) -> float:
        return self.cost.gb_at(rate)

    def _computing_s(self, mhz: float, rate: float) -> float:
        """For the watts. Every SM is at work while a kernel starts, since each lists all the inputs for itself."""
        return self.cost.computing_s(rate, self.sms, mhz) + self.cost.serial_megacycles / mhz
