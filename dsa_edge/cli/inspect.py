"""`inspect`."""

from pathlib import Path

import click

from dsa_edge.bundle.manifest import Provenance
from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.cli.console import print_json, print_table
from dsa_edge.cli.options import PATH, as_json


@click.command()
@click.argument("bundle", type=PATH)
@as_json
def inspect(bundle: Path, as_json: bool) -> None:
    """Verify BUNDLE, and show its source, sizes, modes and measured quality."""
    opened = open_bundle(bundle)
    manifest, parts = opened.manifest, opened.weight_bytes()
    if as_json:
        sizes = {"files": opened.files, "weight_bytes": parts}
        print_json({"format_version": BUNDLE.version, **manifest.model_dump(), **sizes})
        return
    shape, calibration, router = manifest.architecture, manifest.calibration, manifest.router
    neurons = " to ".join(f"{width:,}" for width in sorted({min(shape.ffn), max(shape.ffn)}))
    print_table(
        [
            ("Source", " @ ".join(filter(None, [manifest.source.model, manifest.source.revision]))),
            ("Recipe", f"{manifest.recipe['name']}, keeping {manifest.recipe['keep']:.0%} of the FFN neurons"),
            (
                "Calibration",
                f"{calibration.name}: {calibration.tokens:,} tokens, {calibration.sampled_tokens:,} sampled",
            ),
            ("Layers", f"{shape.layers}, hidden size {shape.hidden:,}, {neurons} FFN neurons"),
            ("Attention", f"{shape.heads} heads of {shape.head_size}, {shape.kv_heads} KV heads"),
            ("Limits", f"{shape.vocabulary:,} tokens in the vocabulary, {shape.max_context:,} in the context"),
            ("Router", f"{router.parameters:,} parameters, KL {router.distilled_kl:.3f} from the true attention"),
            ("Weights", ", ".join(f"{part} {size / 1e6:.1f} MB" for part, size in parts.items())),
            ("Files", f"{sum(opened.files.values()) / 1e6:.1f} MB, format {BUNDLE.version}, checksums verified"),
        ]
    )
    click.echo()
    modes = [(name, f"{m.rate:.2f}", str(m.attention_budget or "all keys")) for name, m in manifest.modes.items()]
    print_table(modes, ("Mode", "Rate", "Attention budget"))
    click.echo()
    print_ladder(manifest)


def print_ladder(model: Provenance) -> None:
    rows = [(f"{r.rate:.2f}", f"{r.counted_rate:.3f}", f"{r.kl:.3f}", f"{r.top1:.1%}") for r in model.ladder]
    print_table(rows, ("Rung", "Counted rate", "KL from the source", "Same top token"))
    click.echo(f"Measured on {model.calibration.held_out_tokens:,} held-out tokens of the calibration text.")
