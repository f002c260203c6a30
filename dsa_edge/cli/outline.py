"""How `plan` and `power simulate` take a model: as a bundle, or as a config with the options of its export."""

from pathlib import Path

import click

from dsa_edge.bundle.store import BUNDLE, open_bundle
from dsa_edge.cli.console import ConsoleProgress
from dsa_edge.cli.options import POSITIVE, cache_option, together
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.outline import ModelOutline
from dsa_edge.export.preview import CONFIG_FILE, preview, source_shape
from dsa_edge.export.recipe import load_recipe
from dsa_edge.files import DEFAULT_RECIPE
from dsa_edge.ops.mapping import WEIGHTS_FILE
from dsa_edge.runtime.costs import USUAL_PROMPT
from dsa_edge.runtime.prompts import check_context

outline_options = together(
    click.option("--context", type=int, help="The tokens that the cache holds.  [default: 4096, or the model's limit]"),
    click.option(
        "--prompt-tokens",
        type=POSITIVE,
        help=f"The prompt that the speeds are for.  [default: all of --context if that is given, or {USUAL_PROMPT}]",
    ),
    cache_option,
    click.option("--recipe", metavar="NAME|FILE", help=f"As for `export`.  [default: {DEFAULT_RECIPE}]"),
    click.option("--keep", type=float, metavar="SHARE", help="As for `export`."),
    click.option("--tune", is_flag=True, help="As for `export`: with the rates of a tuned bundle."),
)


def open_outline(model: str, cache: str | None, recipe: str | None, keep: float | None, tune: bool) -> ModelOutline:
    folder = Path(model).expanduser()
    if (folder / CONFIG_FILE).exists() or not any((folder / name).exists() for name in (BUNDLE.index, WEIGHTS_FILE)):
        settings = load_recipe(recipe or DEFAULT_RECIPE, keep)
        outline = preview(source_shape(model, ConsoleProgress()), settings, tune, cache)
    elif recipe is not None or keep is not None or tune:
        raise DsaEdgeError(
            f"{model} is a bundle, whose export is done. Drop --recipe, --keep and --tune, or give its source model."
        )
    else:
        outline = ModelOutline.of_bundle(open_bundle(folder, cache).manifest)
    if obstacle := outline.shape.why_no_kernels():
        raise DsaEdgeError(f"{obstacle} It could run on a CPU, which is not modelled. Choose another model.")
    return outline


def lengths(outline: ModelOutline, context: int | None, prompt_tokens: int | None) -> tuple[int, int]:
    """The context and the prompt. A long prompt widens the default context."""
    limit = outline.shape.max_context
    if prompt_tokens and prompt_tokens > (context or limit) > 0:
        holder = "--context" if context else "the model's limit"
        raise DsaEdgeError(f"--prompt-tokens {prompt_tokens} is more than {holder}, {context or limit:,}. Lower it.")
    checked = max(check_context(context, limit), prompt_tokens or 0)
    return checked, prompt_tokens or (checked if context else min(checked, USUAL_PROMPT))
