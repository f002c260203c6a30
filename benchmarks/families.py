"""Compares families whose real weights are not at hand: by their speed, and by small models that are trained alike."""

import json
import resource
import sysconfig
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import click
from tokenizers import ByteLevelBPETokenizer

from dsa_edge.backends.cuda import CudaBackend, StarvedBackend
from dsa_edge.backends.select import open_gpu
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import ConsoleProgress
from dsa_edge.cli.options import PATH
from dsa_edge.description.blocks.experts import ROUTER, Experts
from dsa_edge.description.blocks.mlp import Mlp
from dsa_edge.evaluate.shapes import SHAPES, as_exported, default_head_rate, default_modes, random_graph
from dsa_edge.evaluate.speed import Benchmark, gpu_use
from dsa_edge.ops.step import Sparsity

CONTEXT = 512
PROMPT = 2048
STEPS = 16
RUNS = 3
INT4_BITS = 4.25  # of a weight, with its share of a scale, as the PyTorch peer has them
WINDOW = 256
HELD_OUT = 20  # one file in so many
SIZES = {
    **{"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "vocab_size": 2048},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 512},
    **{"tie_word_embeddings": True, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 0},
}
MIXTURE = {
    **{"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 40960},
    **{"vocab_size": 151936, "norm_topk_prob": True, "eos_token_id": 0},
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen3_5_text": {
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "intermediate_size": 672},
        **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    },
    "gemma4_text": {
        **{"layer_types": ["sliding_attention", "full_attention"] * 4, "sliding_window": 128, "global_head_dim": 128},
        **{"num_kv_shared_layers": 4, "use_double_wide_mlp": True, "intermediate_size": 480},
        **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 2048, "final_logit_softcapping": 30.0},
    },
}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("shape", type=click.Choice(list(SHAPES)))
def speed(shape: str) -> None:
    """Time a shape's dense decoding on 2 starved SMs, and its prefill on 16."""
    graph = random_graph(as_exported(shape))
    vocabulary = graph.architecture.vocabulary
    with closing(StarvedBackend(graph, CONTEXT + STEPS, open_gpu(2))) as backend:
        decoding = Benchmark(backend, vocabulary, CONTEXT).measure(Sparsity(), STEPS, RUNS)
        use = gpu_use(backend, decoding, STEPS, Sparsity(), False)
    share = use.gb_per_s / use.ceiling_gb_per_s
    click.echo(f"Decoding: {decoding.tokens_per_s:.1f} tokens/s, {share:.0%} of {use.ceiling_gb_per_s:.1f} GB/s")
    with closing(CudaBackend(graph, PROMPT + STEPS, open_gpu(16))) as backend:

        def prefill_speed() -> float:
            runs = (Benchmark(backend, vocabulary, PROMPT).measure(Sparsity(), 1, 1) for _ in range(RUNS))
            return median(run.prefill_tokens_per_s for run in runs)

        click.echo(f"Prefill: {prefill_speed():,.0f} tokens/s")
        if backend._prompt_calls:
            backend._prompt_calls = 0
            click.echo(f"Through every layer: {prefill_speed():,.0f} tokens/s")


@main.command()
@click.option("--part", default=8, help="The share of the layers and of the LM head to build, as a divisor.")
def experts(part: int) -> None:
    """Time Qwen3-30B-A3B's shape: decoding on 2 starved SMs, and prefill on 16 beside as many dense weights."""
    whole = as_exported("qwen3-30b-a3b")
    blocks = whole.blocks[: len(whole.blocks) // part]
    head = {"vocabulary": whole.vocabulary // part, "head_buckets": whole.head_buckets // part}
    architecture = whole.with_options(blocks=blocks, **head)
    graph = random_graph(architecture)
    routers = sum(block.own_tensors()[ROUTER].nbytes for block in architecture.blocks_of(Experts))
    cache = architecture.with_options(cache_type="float16").state_bytes_read(CONTEXT, None)
    in_int4 = (
        (architecture.layer_weights + architecture.vocabulary * architecture.hidden) * INT4_BITS / 8 + routers + cache
    )
    with closing(StarvedBackend(graph, CONTEXT + STEPS, open_gpu(2))) as backend:
        benchmark = Benchmark(backend, architecture.vocabulary, CONTEXT)
        for rate in (default_modes(experts=True)["adaptive"].rate, 1):
            sparsity = benchmark.fit_sparsity(rate, STEPS, default_head_rate(rate))
            decoding = benchmark.measure(sparsity, STEPS, RUNS)
            use = gpu_use(backend, decoding, STEPS, sparsity, True)
            ratio = decoding.tokens_per_s * in_int4 / (0.88e9 * use.ceiling_gb_per_s)
            click.echo(
                f"At {decoding.activation_rate:.3f}: {decoding.tokens_per_s:.1f} tokens/s, "
                f"{use.bytes_per_token / 1e6:.0f} MB, {use.ceiling_share:.0%} of {use.ceiling_gb_per_s:.1f} GB/s, "
                f"{ratio:.2f}x INT4 at 88%."
            )
            click.echo(", ".join(f"{name} {1e6 * seconds:.0f} us" for name, seconds in use.breakdown_s.items()))
    dense = [
        Mlp(layer=b.layer, hidden=b.hidden, neurons=b.chosen * b.neurons) if isinstance(b, Experts) else b
        for b in blocks
    ]
    alike = random_graph(architecture.with_options(blocks=tuple(dense)).with_bits(architecture.bits))
    for name, one in (("experts", graph), ("dense", alike)):
        with closing(CudaBackend(one, PROMPT + STEPS, open_gpu(16))) as backend:
            speed = Benchmark(backend, architecture.vocabulary, PROMPT).measure(Sparsity(), 1, 1).prefill_tokens_per_s
            click.echo(f"Prefill, {name}: {speed:,.0f} tokens/s")


@main.command()
@click.argument("text", type=PATH)
@click.option("-o", "--output", type=PATH, required=True)
@click.option("--layers", default=3, help="With fewer, export would not save memory as it does for the whole.")
def memory(text: Path, output: Path, layers: int) -> None:
    """Export a few layers of Qwen3-30B-A3B with random weights, calibrated on a long TEXT, and report the peaks."""
    import torch

    from dsa_edge.export.pipeline import export

    output.mkdir(parents=True)
    saving = get_context("spawn").Process(target=_save_mixture, args=(text, output / "model", layers))
    saving.start()
    saving.join()
    export(str(output / "model"), output / "bundle", calibration=text, progress=ConsoleProgress(), max_kl=10)
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    click.echo(json.dumps({"host_gb": host / 1e9, "gpu_gb": torch.cuda.max_memory_reserved() / 1e9}))


def _save_mixture(text: Path, folder: Path, layers: int) -> None:
    import torch
    import transformers

    config = transformers.AutoConfig.for_model("qwen3_moe", **MIXTURE, num_hidden_layers=layers)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    _tokenizer([text.read_text()]).save(str(folder / "tokenizer.json"))


@main.command()
@click.argument("family", type=click.Choice(list(FAMILIES)))
@click.option("-o", "--output", type=PATH, required=True)
@click.option("--steps", default=4000)
@click.option("--batch", default=32)
def quality(family: str, output: Path, steps: int, batch: int) -> None:
    """Train a model of 6 million weights on Python's standard library, export it, and score its default mode."""
    from dsa_edge.evaluate.quality import measure_quality, text_windows
    from dsa_edge.export.pipeline import export

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [source.read_text(errors="ignore") for source in sources]
    taught = [text for number, text in enumerate(texts) if number % HELD_OUT]
    output.mkdir(parents=True)
    (output / "calibration.txt").write_text("".join(taught))
    (output / "held-out.txt").write_text("".join(texts[::HELD_OUT]))
    _train(family, taught, output / "model", steps, batch)
    export(str(output / "model"), output / "bundle", calibration=output / "calibration.txt", max_kl=1)
    bundle = open_bundle(output / "bundle")
    windows = text_windows(bundle, output / "held-out.txt", WINDOW)
    for mode in ("dense", bundle.manifest.default_mode):
        found = measure_quality(bundle, windows, bundle.manifest.sparsity(mode), "auto")
        figures = {"rate": found.activation_rate, "kl": found.kl, "perplexity": found.perplexity}
        click.echo(
            json.dumps({"family": family, "weights": bundle.graph.architecture.layer_weights, "mode": mode, **figures})
        )


def _tokenizer(texts: list[str]) -> ByteLevelBPETokenizer:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, SIZES["vocab_size"], show_progress=False, special_tokens=["<|end|>"])
    return tokenizer


def _train(family: str, texts: list[str], folder: Path, steps: int, batch: int) -> None:
    import torch
    import transformers

    from dsa_edge.export.device import half_precision
    from dsa_edge.export.tuning.trainer import Muon

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = _tokenizer(texts)
    tokens = torch.tensor([token for one in tokenizer.encode_batch(texts) for token in one.ids], device=device)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    is_matrix = {weight: weight.ndim == 2 and "embed" not in name for name, weight in model.named_parameters()}
    matrices = Muon([weight for weight in is_matrix if is_matrix[weight]])
    others = torch.optim.Adam([weight for weight in is_matrix if not is_matrix[weight]], betas=(0.9, 0.99))
    for step in range(steps):
        windows = tokens.unfold(0, WINDOW, 1)[torch.randint(len(tokens) - WINDOW, (batch,))]
        with half_precision(device):
            loss = model(windows, labels=windows, use_cache=False).loss
        loss.backward()
        share = min(1, (step + 1) / (0.05 * steps)) * (1 - step / steps)
        matrices.step(0.015 * share)
        others.param_groups[0]["lr"] = 0.004 * share
        others.step()
        others.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    main()
