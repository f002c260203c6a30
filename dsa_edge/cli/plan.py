"""`plan`, with the options and words that `inspect --device` and `power simulate` share."""

import re
import textwrap
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import click

from dsa_edge.backends.backend import MAX_SLOTS
from dsa_edge.backends.memory import megabytes
from dsa_edge.bundle.manifest import MODES
from dsa_edge.bundle.store import ADAPTERS_FOLDER, BUNDLE, open_bundle
from dsa_edge.cli.console import ConsoleProgress, print_json, print_table
from dsa_edge.cli.options import (
    POSITIVE,
    FiniteRange,
    as_json,
    cache_option,
    embedder_option,
    image_detail_option,
    reserve_memory,
    together,
    with_names,
)
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.planning import (
    PROCESS_BYTES,
    BoardSetup,
    Fit,
    Forecast,
    ModelOutline,
    Nearest,
    alternatives,
    fit_on,
    forecast,
    forecast_image,
    nearest_setup,
    usual_pool_bytes,
)
from dsa_edge.export.preview import CONFIG_FILE, preview, source_architecture
from dsa_edge.export.recipe import load_recipe
from dsa_edge.files import DEFAULT_RECIPE
from dsa_edge.ops.mapping import WEIGHTS_FILE
from dsa_edge.power.hardware.boards import board_names
from dsa_edge.runtime.costs import USUAL_PROMPT
from dsa_edge.runtime.engine.slots import USUAL_CONVERSATIONS
from dsa_edge.runtime.prompts import check_context
from dsa_edge.runtime.sentence_encoder import embedder_bytes

conversations_option = click.option(
    "--conversations",
    type=int,
    help=f"Prompts that stay cached, as for `serve`.  [default: {USUAL_CONVERSATIONS} if they fit, or else 1]",
)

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
    click.option("--bits", type=float, help="As for `export`."),
    click.option("--tune", is_flag=True, help="As for `export`: with a tuned bundle's rates and drafts."),
)

_QUESTION_TOKENS = 32  # beside an image, unless --prompt-tokens says
_SPEED_BASIS = (
    "Speeds come from the bytes that a token reads, from our kernels' times on an H100, and from other runtimes' "
    "published figures on Orin boards. `dsa-edge doctor BUNDLE --full` measures them on a board."
)


def context_asked(fit: Fit, conversations: int | None) -> str:
    each = f" for each of {conversations} conversations" if (conversations or 1) > 1 else ""
    return f"a context of {fit.context:,}{each}"


def conversations_that_fit(fit: Fit) -> str:
    most = fit.max_conversations
    count = f"{most or 'none'} would fit" + (", the most that `serve` takes" if most == MAX_SLOTS else "")
    if not fit.fits:
        return count
    return f"{count}; `serve` would keep {fit.conversations}, and need {megabytes(fit.served.total)} in all"


def open_outline(
    model: str,
    cache: str | None,
    recipe: str | None,
    keep: float | None,
    bits: float | None,
    tune: bool,
    drafts: bool = True,
) -> ModelOutline:
    folder = Path(model).expanduser()
    if (folder / CONFIG_FILE).exists() or not any((folder / name).exists() for name in (BUNDLE.index, WEIGHTS_FILE)):
        load_recipe(recipe or DEFAULT_RECIPE, keep, bits)  # which refuses a bad one before any download
        architecture = source_architecture(model, ConsoleProgress())
        settings = load_recipe(recipe or DEFAULT_RECIPE, keep, bits, experts=architecture.has_experts)
        outline = preview(architecture, settings, tune, cache)
        outline = outline.with_drafts() if drafts else outline
    elif recipe is not None or keep is not None or bits is not None or tune:
        raise DsaEdgeError(
            f"{model} is a bundle, whose export is done. Drop --recipe, --keep, --bits and --tune, "
            "or give its source model."
        )
    else:
        outline = ModelOutline.of_bundle(open_bundle(folder, cache).manifest, drafts)
    return modelled(outline)


def modelled(outline: ModelOutline) -> ModelOutline:
    if obstacle := outline.architecture.why_no_kernels():
        raise DsaEdgeError(f"{obstacle} It could run on a CPU, which is not modelled. Choose another model.")
    return outline


def lengths(outline: ModelOutline, context: int | None, prompt_tokens: int | None) -> tuple[int, int]:
    """Settle the lengths of the context and the prompt. A long prompt widens the default context."""
    limit = outline.architecture.max_context
    if prompt_tokens and prompt_tokens > (context or limit) > 0:
        holder = "--context" if context else "the model's limit"
        raise DsaEdgeError(f"--prompt-tokens {prompt_tokens} is more than {holder}, {context or limit:,}. Lower it.")
    checked = max(check_context(context, limit), prompt_tokens or 0)
    return checked, prompt_tokens or (checked if context else min(checked, USUAL_PROMPT))


def _memory_clock(context: click.Context, option: click.Parameter, text: str | None) -> float | str | None:
    return text if text in (None, "auto") else float(FiniteRange(50, 5000).convert(text, option, context))


def _image_size(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([1-9]\d{0,4}) ?[xX] ?([1-9]\d{0,4})", text)):
        raise click.BadParameter("give a width and a height in pixels, as in 640x480.")
    return int(found[1]), int(found[2])


def device_option(meaning: str, required: bool = False) -> Callable[[Any], Any]:
    words = with_names(f"{meaning}; `auto` is the one at hand.", board_names())
    return click.option("--device", metavar="NAME", required=required, help=words)


setup_options = together(
    click.option(
        "--nvpmodel", metavar="MODE", help="The board's power mode.  [default: its fastest, or the one it is in]"
    ),
    click.option("--watts", type=FiniteRange(0, 1000, min_open=True), help="A cap on the board's mean power."),
    click.option("--memory-mhz", metavar="MHZ|auto", callback=_memory_clock, help="A cap on the memory's clock."),
    click.option("--no-super", "plain", is_flag=True, help="The Nano or NX is not flashed as Super."),
)


@click.command()
@click.argument("model")
@device_option("The board", required=True)
@setup_options
@click.option("--mode", type=click.Choice(MODES), help="The model's usual mode.  [default: the model's own]")
@conversations_option
@embedder_option
@click.option("--image", metavar="WIDTHxHEIGHT", callback=_image_size, help="Give the first token's time for one too.")
@image_detail_option
@outline_options
@click.option("--no-drafts", is_flag=True, help="Give a tuned model's speeds as with `--speculate off`.")
@reserve_memory
@as_json
def plan(
    model: str,
    device: str,
    nvpmodel: str | None,
    watts: float | None,
    memory_mhz: float | Literal["auto"] | None,
    plain: bool,
    mode: str | None,
    conversations: int | None,
    embedder: Path | None,
    image: tuple[int, int] | None,
    image_detail: Literal["auto", "low"],
    context: int | None,
    prompt_tokens: int | None,
    no_drafts: bool,
    reserve: int,
    as_json: bool,
    **export: Any,
) -> None:
    """Estimate whether MODEL fits a board, and its speed and energy there.

    MODEL is a bundle, a Hugging Face name, or a folder with as little as its config.json. No weights are downloaded.
    """
    setup = replace(BoardSetup.named(device, nvpmodel, plain), watts=watts, memory_mhz=memory_mhz)
    outline = open_outline(model, **export, drafts=not no_drafts)
    mode = mode or outline.default_mode
    context, prompt = lengths(outline, context, prompt_tokens)
    beside = embedder_bytes(embedder) if embedder else 0
    if any(Path(model).expanduser().glob(f"{ADAPTERS_FOLDER}/*.npz")):
        reserve += usual_pool_bytes(open_bundle(model))
    fit = fit_on(setup.board, outline.architecture, context, reserve, conversations, beside)
    speeds = forecast(outline, setup, prompt, mode) if fit.fits else None
    text = prompt_tokens or _QUESTION_TOKENS
    seen = forecast_image(outline, setup, text, image, image_detail) if image else None
    if seen and seen.tokens + text > context:
        raise DsaEdgeError(
            f"The image and its prompt have {seen.tokens + text:,} tokens, and the context holds {context:,}. "
            "Raise --context, or give --image-detail low."
        )
    nearest = nearest_setup(outline, setup, prompt, mode) if speeds and not speeds.holds_cap else None
    instead = [] if fit.fits else list(alternatives(fit, outline, reserve))
    basis = f"These are estimates, from {outline.basis}. {_SPEED_BASIS if speeds else ''}"
    if as_json:
        board = {"device": setup.board.name, "nvpmodel": setup.mode.name if setup.mode else None, "cap_watts": watts}
        asked = {"model": model, **board, "mode": mode, "context": context, "prompt_tokens": prompt}
        rest = {"nearest": nearest and asdict(nearest), "would_fit": list(map(asdict, instead)), "basis": basis.strip()}
        rest["image"] = asdict(seen) if seen and speeds else None
        print_json({"estimated": True, **asked, **_memory_figures(fit), **_speed_figures(speeds, mode), **rest})
        return
    verdict = "fits" if fit.fits else "does not fit"
    click.echo(f"{model} {verdict} a {setup.board.flashed_title} at {context_asked(fit, conversations)}.\n")
    _print_memory(fit, setup, reserve, outline.architecture.max_context)
    if instead:
        click.echo("\nIt would fit with any one of these:")
        print_table((f"  {change.options or 'another model'}", change.detail) for change in instead)
    if speeds:
        _print_speeds(speeds, setup, prompt)
    if speeds and seen:
        click.echo(
            f"After the image and {text:,} tokens of text, the first token takes {seen.first_token_s:,.3f} s. "
            f"Of that, {seen.encode_s:,.3f} s go to encoding its {seen.tokens:,} tokens."
        )
    if speeds and not speeds.holds_cap:
        click.echo(f"Even the lowest GPU clock draws more than the cap.\n{_advice(nearest, mode)}")
    click.echo(f"\n{textwrap.fill(basis, 110, break_on_hyphens=False)}")


def _memory_figures(fit: Fit) -> dict[str, Any]:
    parts = {f"{name}_mb": size / 1e6 for name, size in asdict(fit.needed).items()}
    sizes = {"memory_mb": fit.needed.total / 1e6, **parts, "room_mb": fit.room / 1e6, "embedder_mb": fit.embedder / 1e6}
    served = {"conversations": fit.conversations, "served_memory_mb": fit.served.total / 1e6}
    limits = {"max_context": fit.longest_context, "max_conversations": fit.max_conversations}
    return {"fits": fit.fits, **sizes, **served, **limits}


def _speed_figures(speeds: Forecast | None, mode: str) -> dict[str, Any]:
    """Give the speeds, the usual mode's first. Without speeds every key is still there, and null."""
    if speeds is None:
        return dict.fromkeys(("tokens_per_s", "joules_per_token", *Forecast.__dataclass_fields__))
    usual = speeds.modes[mode]
    return {"tokens_per_s": usual.tokens_per_s, "joules_per_token": usual.joules_per_token, **asdict(speeds)}


def _print_memory(fit: Fit, setup: BoardSetup, reserve: int, limit: int) -> None:
    embedder = f", {megabytes(fit.embedder)} for the embedder" if fit.embedder else ""
    taken = f"{megabytes(PROCESS_BYTES)} for Python and CUDA{embedder} and {reserve / 1e6:,.0f} MB reserved"
    longest = f"{fit.longest_context:,}" if fit.longest_context else "none"
    print_table(
        [
            ("It needs", str(fit.needed)),
            ("There is", f"{megabytes(max(fit.room, 0))} ({setup.board.available_mb:,} MB free, less {taken})"),
            ("Longest context", f"{longest}, the model's limit" if fit.longest_context == limit else longest),
            ("Conversations", conversations_that_fit(fit)),
        ]
    )


def _print_speeds(speeds: Forecast, setup: BoardSetup, prompt: int) -> None:
    where = f"In {setup.mode.name}" if setup.mode else "In its fastest power mode"
    where += f" under a cap of {setup.watts:g} W" if setup.watts else ""
    clocks = f"{speeds.sms} SMs at up to {setup.steps[-1]:g} MHz, memory at {speeds.memory_mhz:g} MHz"
    click.echo(f"\n{where} ({clocks}), after a prompt of {prompt:,} tokens:")
    rows = []
    for name, mode in speeds.modes.items():
        row = [name, f"{mode.rate:g}", f"{mode.bits_per_weight:.2f}", f"{mode.mb_per_token:,.0f}"]
        row += [f"{mode.tokens_per_s:,.1f}", f"{speeds.first_token_s:,.3f} s", f"{mode.gpu_mhz:.0f}"]
        row += [f"{mode.watts:.1f}", f"{mode.joules_per_token:.3f}"] if mode.watts else ["?", "?"]
        rows.append(row)
    print_table(
        rows, ("Mode", "Rate", "Bits", "MB a token", "Tokens/s", "First token", "GPU MHz", "Watts", "J a token")
    )
    if not setup.board.draw:
        click.echo("This board's power was never measured, so there are no watts or joules.")


def _advice(nearest: Nearest | None, mode: str) -> str:
    if nearest is None:
        return "No other nvpmodel mode draws less. Raise the cap."
    options = [f"--nvpmodel {nearest.nvpmodel}"] if nearest.nvpmodel else []
    if nearest.memory_auto:
        options.append("--memory-mhz auto")
    verdict = "holds it" if nearest.holds_cap else "comes nearest"
    return (
        f"{' '.join(options)} {verdict}: in {mode}, {nearest.tokens_per_s:,.1f} tokens/s at {nearest.watts:.1f} W, "
        f"and {nearest.joules_per_token:.3f} J a token. Without the cap it draws {nearest.uncapped_watts:.1f} W."
    )
