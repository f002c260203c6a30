"""A PyTorch INT4 decoder to measure ours against, with random weights.

It has tinygemm at group 128 for every projection and the head, flash attention, compiled code in
between, and greedy sampling, all in one CUDA graph. The graph is replayed at one position with no
host work between steps, which flatters it.
"""

from collections.abc import Callable
from statistics import median

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsa_edge.description.architecture import Architecture
from dsa_edge.description.blocks.attention import Attention

GROUP = 128
INNER_TILES = 8
STEPS = 32
RUNS = 5


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


class OnHost:
    """A copy of a tensor's bytes in pinned host memory, which torch takes for memory on the card."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.pinned = tensor.contiguous().view(torch.uint8).cpu().pin_memory()
        layout = {"shape": tuple(self.pinned.shape), "typestr": "|u1", "data": (self.pinned.data_ptr(), False)}
        self.__cuda_array_interface__ = {**layout, "version": 2}


def placed(tensor: torch.Tensor, starved: bool) -> torch.Tensor:
    return torch.as_tensor(OnHost(tensor), device="cuda").view(tensor.dtype) if starved else tensor


class Int4Linear:
    def __init__(self, inputs: int, outputs: int, starved: bool) -> None:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        self.codes = placed(torch.ops.aten._convert_weight_to_int4pack(codes, INNER_TILES), starved)
        self.scales_and_zeros = placed(normal(inputs // GROUP, outputs, 2) / (5 * inputs**0.5), starved)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._weight_int4pack_mm(x, self.codes, GROUP, self.scales_and_zeros)


@torch.compile(dynamic=False)
def add_and_norm(hidden: torch.Tensor, update: torch.Tensor, norm: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = hidden + update
    wide = hidden.float()
    return hidden, (wide * torch.rsqrt(wide.square().mean() + 1e-5)).bfloat16() * norm


@torch.compile(dynamic=False)
def rotate_and_cache(qkv: torch.Tensor, rope: torch.Tensor, cache_row: torch.Tensor) -> torch.Tensor:
    """Applies RoPE, writes the keys and values to `cache_row` ([2, KV heads, size]), and returns the queries."""
    kv_heads, size = cache_row.shape[1:]
    vectors = qkv.view(-1, size)
    rotated = vectors * rope[0] + vectors.roll(size // 2, 1) * rope[1]
    is_value = torch.arange(2 * kv_heads, device=qkv.device)[:, None] >= kv_heads
    cache_row.copy_(torch.where(is_value, vectors[-2 * kv_heads :], rotated[-2 * kv_heads :]).view_as(cache_row))
    return rotated[: -2 * kv_heads].clone()


@torch.compile(dynamic=False)
def swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=1)
    return functional.silu(gate) * up


class TorchPeer:
    """The decoder. When it is `starved`, its matrices and its cache lie in pinned host memory."""

    def __init__(self, architecture: Architecture, starved: bool = False) -> None:
        self.attention = architecture.blocks_of(Attention)[0]
        self.starved = starved
        self.layers = [
            {
                one.name: Int4Linear(one.inputs, one.outputs, starved)
                for block in architecture.layer(index)
                for one in block.projections
            }
            for index in range(architecture.layers)
        ]
        self.embedding = placed(normal(architecture.vocabulary, architecture.hidden), starved)
        self.head = Int4Linear(architecture.hidden, architecture.vocabulary, starved)
        self.norm = 1 + normal(architecture.hidden) / 10
        self.zero = 0 * normal(1, architecture.hidden)
        self.rope = normal(2, self.attention.head_size).clamp(-1, 1)  # for one position's cosines and signed sines
        self.token = torch.zeros(1, dtype=torch.long, device="cuda")

    def step(self, caches: list[torch.Tensor]) -> None:
        hidden = self.embedding[self.token]
        update = self.zero
        for layer, cache in zip(self.layers, caches, strict=True):
            hidden, x = add_and_norm(hidden, update, self.norm)
            queries = rotate_and_cache(layer["qkv"](x), self.rope, cache[-1])
            keys, values = cache.permute(1, 2, 0, 3)[:, None]
            mixed = functional.scaled_dot_product_attention(queries[None, :, None], keys, values, enable_gqa=True)
            hidden, x = add_and_norm(hidden, layer["out"](mixed.reshape(1, -1)), self.norm)
            update = layer["down"](swiglu(layer["gate_up"](x)))
        self.token.copy_(self.head(add_and_norm(hidden, update, self.norm)[1]).argmax(dim=1))

    def bytes_per_token(self, context: int) -> int:
        matrices = [self.head, *(linear for layer in self.layers for linear in layer.values())]
        cache = len(self.layers) * (context + 1) * 4 * self.attention.kv_heads * self.attention.head_size
        return cache + sum(linear.codes.nbytes + linear.scales_and_zeros.nbytes for linear in matrices)

    def tokens_per_s(self, context: int, stream_handle: int) -> float:
        run = self.timer(context, stream_handle)
        return median(run() for _ in range(RUNS))

    def timer(self, context: int, stream_handle: int) -> Callable[[], float]:
        """Returns a function that times one run, on the caller's stream, which may belong to a green context."""
        sizes = context + 1, 2, self.attention.kv_heads, self.attention.head_size
        caches = [placed(normal(*sizes), self.starved) for _ in self.layers]
        stream = torch.cuda.ExternalStream(stream_handle)
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            self.step(caches)  # compiles
            with torch.cuda.graph(graph, stream=stream):
                self.step(caches)

        def run(kept_alive: object = caches) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            with torch.cuda.stream(stream):
                start.record()
                for _ in range(STEPS):
                    graph.replay()
                end.record()
            end.synchronize()
            return 1000 * STEPS / start.elapsed_time(end)

        run()
        return run
