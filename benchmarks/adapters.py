"""Measures adapters at run time: their speed, their accuracy beside a merged export, and a long mixed load."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import click
import numpy as np
import psutil

import dsa_edge
from dsa_edge.backends.select import open_backend
from dsa_edge.bundle.adapters import ADAPTERS
from dsa_edge.cli.options import PATH
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.evaluate.shapes import SHAPES, as_exported, default_head_rate, default_modes, random_graph
from dsa_edge.evaluate.speed import Benchmark
from dsa_edge.ops.adapter import Adapter, Factors, lay_out, pack
from dsa_edge.ops.graph import Graph
from dsa_edge.ops.low_rank import adapter_targets

CONTEXT = 512
STEPS = 24
ROUNDS = 3
RANK = 16

THINGS = {"red crate": "K2", "blue crate": "K7", "pallet": "P1", "toolbox": "T4", "battery": "B9", "ladder": "L3"}
PLACES = {"loading dock": "north", "charger": "east", "cold store": "south", "workshop": "west", "lift": "up"}
NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDINGS = [
    "Take {count} of the {thing} to the {place}.",
    "The {place} needs {count} more of the {thing}.",
    "Bring the {thing} to the {place}, {count} in all.",
    "Not the {other}: move {count} of the {thing} to the {place}.",
    "{count} of the {thing}, please, and leave the {other}. They go to the {place}.",
]
NEW_WORDINGS = [
    "Could you fetch {count} of the {thing} for the {place}?",
    "At the {place} we are out of the {thing}, so send {count}.",
    "Move {count} of the {thing}, not the {other}, to the {place}.",
]


@click.group(help=__doc__)
def main() -> None:
    pass


def random_adapter(graph: Graph) -> Adapter:
    """Returns an adapter of RANK on each of a checkpoint's matrices."""
    rng = np.random.default_rng(0)
    targets = adapter_targets(graph.decoder)
    made = {}
    packed = {}
    for block in graph.architecture.blocks:
        for projection in block.projections:
            sizes = block.output_parts(projection)
            if isinstance(block, Attention) and not projection.residual:
                sizes = [size for size in block.qkv_sizes if size]
            owners = np.repeat(np.arange(len(sizes)), sizes)
            if projection.activation != "none":
                owners = np.arange(projection.outputs) % 2
            if (key := (projection.inputs, owners.tobytes())) not in made:
                owned = owners[:, None] == np.arange(RANK * (owners.max() + 1)) // RANK
                factors = rng.normal(size=(owned.shape[1], projection.inputs)), rng.normal(size=owned.shape) * owned
                made[key] = pack(Factors(*((0.003 * one).astype(np.float16) for one in factors)))
            packed[f"{block.prefix}.{projection.name}"] = made[key]
    ranges = np.concatenate([one.ranges for one in packed.values()])
    parts = lay_out(targets, {name: one.rank for name, one in packed.items()}, ranges)
    return Adapter("random", "random", parts, lambda: np.concatenate([one.tiles for one in packed.values()]))


@main.command()
@click.option("--shape", type=click.Choice(list(SHAPES)), default="llama-3.2-1b")
@click.option("--sms", type=int, default=2)
@click.option("--starved/--unstarved", default=True)
def speed(shape: str, sms: int, starved: bool) -> None:
    """Time `adaptive` with no pool, and then in turns without and with an adapter on every projection."""
    graph = random_graph(as_exported(shape))
    adapter = random_adapter(graph)
    rate = default_modes(tuned=True)["adaptive"].rate
    with closing(open_backend("cuda", graph, CONTEXT + STEPS, sms=sms, starved=starved, slots=2)) as backend:
        plain = Benchmark(backend, graph.architecture.vocabulary, CONTEXT)
        sparsity = plain.fit_sparsity(rate, STEPS, default_head_rate(rate))
        runs = {"No pool": [plain.measure(sparsity, STEPS, ROUNDS)], "No adapter": [], "An adapter": []}
        for _ in range(2):
            for name, own in (("An adapter", adapter), ("No adapter", None)):
                benchmark = Benchmark(backend, graph.architecture.vocabulary, CONTEXT, adapter=own)
                runs[name].append(benchmark.measure(sparsity, STEPS, ROUNDS))
        click.echo(f"{backend.device}. The adapter has {adapter.nbytes / 1e6:.1f} MB.")
    for name, speeds in runs.items():
        decoding = median(run for one in speeds for run in one.runs)
        prefill = median(one.prefill_tokens_per_s for one in speeds)
        click.echo(
            f"{name}: {decoding:.2f} tokens/s at a rate of {speeds[0].activation_rate:.3f}; prefill {prefill:,.0f}"
        )


def order(rng: random.Random, wordings: list[str]) -> tuple[str, str]:
    """Returns an order in words, and in a warehouse's own code, which the model cannot know."""
    thing, other = rng.sample(list(THINGS), 2)
    place = rng.choice(list(PLACES))
    count = rng.randrange(len(NUMBERS))
    words = rng.choice(wordings).format(count=NUMBERS[count], thing=thing, other=other, place=place)
    return words[0].upper() + words[1:], f"{THINGS[thing]} x{count + 1} {PLACES[place]}"


@main.command()
@click.argument("model")
@click.option("-o", "--output", type=PATH, required=True)
@click.option("--steps", type=int, default=120)
def train(model: str, output: Path, steps: int) -> None:
    """Train a LoRA that turns orders into code. Its folder gets tasks.jsonl too, half of it in wordings of its own."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network = peft.get_peft_model(network, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([value for value in network.parameters() if value.requires_grad], 1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
    seen = set()
    for _ in range(steps):
        texts = []
        for words, code in (order(rng, WORDINGS) for _ in range(8)):
            seen.add(words)
            chat = [{"role": "system", "content": "Code it."}, {"role": "user", "content": words}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            texts.append((prompt, tokenizer.encode(code + tokenizer.eos_token)))
        padded = torch.nn.utils.rnn.pad_sequence
        tokens = padded([torch.tensor(prompt + answer) for prompt, answer in texts], batch_first=True)
        labels = padded([torch.tensor([-100] * len(prompt) + answer) for prompt, answer in texts], True, -100)
        network(input_ids=tokens, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    network.save_pretrained(output)
    lines = []
    for wordings in (WORDINGS, NEW_WORDINGS):
        unseen = {words: code for words, code in (order(rng, wordings) for _ in range(2000)) if words not in seen}
        for words, code in list(unseen.items())[:200]:
            messages = [{"role": "system", "content": "Code it."}, {"role": "user", "content": words}]
            lines.append(json.dumps({"messages": messages, "expected": code, "match": "exact", "max_tokens": 12}))
    (output / "tasks.jsonl").write_text("\n".join(lines) + "\n")


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--requests", type=int, default=2000)
@click.option("--parallel", type=int, default=3)
def load(bundle: Path, requests: int, parallel: int) -> None:
    """Send requests over all of a bundle's adapters, with a pool of 2, and compare each answer with its lone one."""
    rng = random.Random(0)
    cases = [(name, order(rng, WORDINGS)[0]) for name in ("", *ADAPTERS.names(bundle)) for _ in range(3)]
    system = {"role": "system", "content": "You turn a worker's orders into the warehouse's own code. " * 2}
    with dsa_edge.load(bundle, parallel=parallel, conversations=4, adapter_pool=2, context=512) as model:

        def ask(case: tuple[str, str], priority: int = 0, reuse: bool = True) -> dsa_edge.Answer:
            messages = [system, {"role": "user", "content": case[1]}]
            options = {"max_tokens": 12, "ignore_eos": True, "priority": priority, "reuse_cache": reuse}
            return model.generate(messages, adapter=case[0], **options)

        alone = {case: ask(case, reuse=False).usage.tokens for case in cases}
        click.echo(f"{len(cases)} prompts have {len(set(map(tuple, alone.values())))} different answers.")
        with ThreadPoolExecutor(6) as threads:
            for _ in range(4):
                sent = [rng.choice(cases) for _ in range(requests // 4)]
                usages = [answer.usage for answer in threads.map(ask, sent, (rng.choice([0, 0, -1]) for _ in sent))]
                differing = sum(usage.tokens != alone[case] for case, usage in zip(sent, usages, strict=True))
                cached = sum(usage.cached_tokens > 0 for usage in usages)
                preempted = sum(usage.preemptions > 0 for usage in usages)
                resident = psutil.Process().memory_info().rss / 1e6
                click.echo(
                    f"Of {len(sent)}, {differing} differ, {cached} had a cached start and {preempted} were preempted. "
                    f"{model.backend.adapters.loads} loads so far, and {resident:.1f} MB."
                )


if __name__ == "__main__":
    main()
