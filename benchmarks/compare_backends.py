"""Compare the cuda back end with the onnxruntime one and with the source, on a real bundle.

`record` runs on the GPU's machine and saves final hidden states, which are far smaller than logits.
`compare` scores them anywhere that has the checkpoint.
"""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

import click
import numpy as np

from dsa_edge.backends.select import open_backend
from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.evaluate.divergence import Divergence
from dsa_edge.evaluate.quality import text_windows

HEAD_ROWS = 8  # whose logits are saved too, to check the GPU's head


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--text", type=PATH, required=True)
@click.option("-o", "--output", type=PATH, required=True)
@click.option("--mode", default="adaptive")
@click.option("--attention-budget", type=int)
@click.option("--window", default=512)
@click.option("--windows", default=8)
def record(
    bundle: Path, text: Path, output: Path, mode: str, attention_budget: int | None, window: int, windows: int
) -> None:
    opened = open_bundle(bundle)
    tokens, sparsity = (
        text_windows(opened, text, window, windows),
        opened.manifest.sparsity(mode, None, attention_budget),
    )
    with closing(open_backend("cuda", opened.graph, opened.manifest.architecture, window)) as cuda:
        hidden, rates = zip(*(cuda.score(row[:-1].tolist(), 1, sparsity) for row in tokens), strict=True)
        logits = cuda.logits(hidden[0][-HEAD_ROWS:])
    budget = attention_budget or 0
    np.savez(output, tokens=tokens, hidden=hidden, rates=rates, logits=logits, mode=mode, budget=budget)


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("recording", type=PATH)
def compare(bundle: Path, recording: Path) -> None:
    from dsa_edge.backends.ort import OrtBackend
    from dsa_edge.evaluate.reference import Reference

    opened, saved = open_bundle(bundle), dict(np.load(recording))
    shape, sparsity = (
        opened.manifest.architecture,
        opened.manifest.sparsity(str(saved["mode"]), None, int(saved["budget"]) or None),
    )
    source = Reference(opened.manifest.source, shape)
    ort = OrtBackend(opened.graph, shape, saved["tokens"].shape[1])
    head = OrtBackend(opened.graph, shape, 2, exact=True)  # adds no rounding of its own to the GPU's states
    sums: dict[str, Divergence] = defaultdict(Divergence)
    rates = []
    for tokens, on_gpu in zip(saved["tokens"], saved["hidden"], strict=True):
        expected, (on_cpu, counted) = source.hidden(tokens[:-1].tolist()), ort.score(tokens[:-1].tolist(), 1, sparsity)
        rates.append(counted[1:])
        for start in range(0, len(expected), 256):
            rows = slice(start, start + 256)
            truth, cpu, gpu = source.logits(expected[rows]), ort.logits(on_cpu[rows]), head.logits(on_gpu[rows])
            sums["cuda from onnxruntime"].add(cpu, gpu, tokens[1:][rows])
            sums["cuda from the source"].add(truth, gpu, tokens[1:][rows])
            sums["onnxruntime from the source"].add(truth, cpu, tokens[1:][rows])
    rows_kept = head.logits(saved["hidden"][0][-HEAD_ROWS:])
    sums["the GPU's head from its lowering"].add(rows_kept, saved["logits"], saved["tokens"][0][-HEAD_ROWS:])
    print_table(
        [
            *((f"KL of {name}", f"{total.kl:.5f}") for name, total in sums.items()),
            ("Activation rate on cuda", f"{saved['rates'][:, 1:].mean():.4f}"),
            ("Activation rate on onnxruntime", f"{np.mean(rates):.4f}"),
        ]
    )


if __name__ == "__main__":
    main()
