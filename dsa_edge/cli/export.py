"""`quantize`, `export` and `tune`."""

import shlex
from pathlib import Path
from typing import Any

import click

from dsa_edge.bundle.manifest import Provenance
from dsa_edge.cli.console import ConsoleProgress, note, print_json
from dsa_edge.cli.inspect import print_ladder
from dsa_edge.cli.options import PATH, as_json, together
from dsa_edge.errors import require
from dsa_edge.export.recipe import DEFAULT_MAX_KL, MAX_TUNING_TOKENS, shipped_recipes
from dsa_edge.files import DEFAULT_RECIPE

_output = click.option("-o", "--output", type=PATH, required=True, help="The folder to write.")
_max_kl = click.option(
    "--max-kl",
    type=float,
    help=f"Fail if the default mode's KL from the source is higher.  [default: the recipe's, or {DEFAULT_MAX_KL}]",
)
_tokens = click.option(
    "--tokens", type=click.IntRange(1, MAX_TUNING_TOKENS), help="Tokens to tune on.  [default: 2 to 4 million]"
)
_images = click.option(
    "--images", type=PATH, metavar="FOLDER", help="Pictures like those that a vision model will see.  [default: drawn]"
)
_options = together(
    click.argument("model"),
    _output,
    click.option("--base", metavar="CHECKPOINT", help="The base of a LoRA adapter.  [default: the one that it names]"),
    click.option(
        "--recipe",
        metavar="NAME|FILE",
        help=f"One of {', '.join(shipped_recipes())}, or a YAML file.  [default: {DEFAULT_RECIPE}]",
    ),
    click.option(
        "--calibration", type=PATH, help="Text, or .jsonl chats, like the model's input.  [default: built in]"
    ),
    _images,
    click.option("--keep", type=float, metavar="SHARE", help="The share of FFN neurons that pruning keeps."),
    click.option("--bits", type=float, help="The mean bits to store for a weight, from 4 to 6.  [default: 5]"),
    _max_kl,
    as_json,
)
_NEEDED = ("torch", "transformers", "safetensors", "huggingface_hub")
_TRY_IT = "Try it with `dsa-edge run` or `dsa-edge chat`."


@click.command()
@_options
def quantize(output: Path, as_json: bool, **options: Any) -> None:
    """Calibrate, prune and quantize MODEL, a Hugging Face name or folder, for `export` to finish."""
    require("export", "quantize", *_NEEDED)
    from dsa_edge.export import pipeline

    _report(pipeline.quantize(output=output, progress=ConsoleProgress(), **options), output, as_json)
    _note_written(output, "`dsa-edge export` makes a bundle of it.")


@click.command()
@_options
@click.option("--tune", is_flag=True, help="Also tune it, with the calibration text as `tune --text`.")
@_tokens
def export(output: Path, as_json: bool, **options: Any) -> None:
    """Make a bundle of MODEL: a checkpoint or a LoRA adapter, by name or folder, or the output of `quantize`."""
    if options.get("tokens") and not options.get("tune"):
        raise click.UsageError("--tokens is for --tune. Add that, or drop it.")
    require("export", "export", *_NEEDED)
    from dsa_edge.export import pipeline

    manifest = pipeline.export(output=output, progress=ConsoleProgress(), **options)
    _report(manifest, output, as_json)
    _note_written(output, _TRY_IT)
    if not manifest.tuning and not manifest.bypass:
        folder = output.resolve() if output.name in ("", "..") else output
        words = ["dsa-edge", "tune", folder, "-o", f"{folder}-tuned"]
        for option, key in (("--text", "calibration"), ("--images", "images"), ("--max-kl", "max_kl")):
            if options.get(key) is not None:
                words += [option, options[key]]
        note(f"For drafts and closer modes, tune it, on a GPU if you can:\n  {shlex.join(map(str, words))}")


@click.command()
@click.argument("bundle", type=PATH)
@_output
@click.option("--text", type=PATH, help="Text, or .jsonl chats, to mix with what the model writes.")
@_images
@_tokens
@click.option("--reference", metavar="CHECKPOINT", help="The source checkpoint, if it has moved since export.")
@_max_kl
@as_json
def tune(output: Path, as_json: bool, **options: Any) -> None:
    """Train BUNDLE against its source with the gate on, so that each mode comes closer to it, and add a draft layer."""
    require("export", "tune", *_NEEDED)
    from dsa_edge.export import pipeline

    _report(pipeline.tune(output=output, progress=ConsoleProgress(), **options), output, as_json)
    _note_written(output, _TRY_IT)


def _note_written(output: Path, advice: str) -> None:
    note(f"Wrote {output}. {advice}")
    if output.expanduser().samefile(Path()):
        note("It replaced the folder that your shell is in. Run `cd .` to enter the new one.")


def _report(result: Provenance, output: Path, as_json: bool) -> None:
    if as_json:
        print_json({"output": str(output), **result.model_dump()})
    else:
        print_ladder(result)
