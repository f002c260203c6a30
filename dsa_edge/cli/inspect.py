"""`inspect` and `profile`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from dsa_edge.backends.memory import megabytes
from dsa_edge.bundle.adapters import ADAPTERS, adapter_faults
from dsa_edge.bundle.manifest import Provenance, Tuning
from dsa_edge.bundle.profiles import PROFILES, profile_faults, read_profile
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import ConsoleProgress, budget_words, print_json, print_table
from dsa_edge.cli.options import PATH, as_json, cache_option, reserve_memory, with_names
from dsa_edge.cli.plan import context_asked, conversations_option, conversations_that_fit
from dsa_edge.description.blocks.attention import Attention
from dsa_edge.description.blocks.experts import Experts
from dsa_edge.description.vision import Vision
from dsa_edge.errors import DsaEdgeError
from dsa_edge.evaluate.planning import fit_on, usual_pool_bytes
from dsa_edge.evaluate.profiling import add_profile
from dsa_edge.power.hardware.boards import board_names, find_board
from dsa_edge.runtime.prompts import check_context
from dsa_edge.version import BuildInfo


@click.command()
@click.argument("bundle", type=PATH)
@click.option(
    "--device",
    metavar="NAME",
    help=with_names("Say whether it fits this board; `auto` is the one at hand.", board_names()),
)
@click.option("--context", type=int, help="The context for --device.  [default: 4096, or the model's limit]")
@conversations_option
@cache_option
@reserve_memory
@as_json
def inspect(
    bundle: Path,
    device: str | None,
    context: int | None,
    reserve: int,
    as_json: bool,
    cache: str | None = None,
    conversations: int | None = None,
) -> None:
    """Verify BUNDLE with its profiles and adapters, and show its source, sizes, modes and measured quality."""
    for option, value in (("--context", context), ("--conversations", conversations)):
        if value is not None and device is None:
            raise click.UsageError(f"{option} is for --device. Name a board too.")
    board = None if device is None else find_board(device)
    opened = open_bundle(bundle, cache)
    manifest = opened.manifest
    faults = profile_faults(opened)
    of_adapters = adapter_faults(opened)
    limit = manifest.architecture.max_context
    reserve += 0 if of_adapters else usual_pool_bytes(opened)
    fit = board and fit_on(board, manifest.architecture, check_context(context, limit), reserve, conversations)
    if as_json:
        sizes = {"files": opened.files, "weight_bytes": opened.weight_bytes(), "fit": fit and asdict(fit)}
        profiles = {"profiles": PROFILES.names(opened.path), "profile_faults": faults}
        profiles |= {"adapters": ADAPTERS.names(opened.path), "adapter_faults": of_adapters}
        versions = {"format_version": manifest.format_version, **asdict(BuildInfo(opened.id))}
        print_json({**versions, **manifest.model_dump(), "default_mode": manifest.default_mode, **sizes, **profiles})
    else:
        _print_bundle(opened, faults, of_adapters)
        if board and fit:
            verdict = "fits" if fit.fits else "does not fit"
            click.echo(f"\nIt {verdict} a {board.title} at {context_asked(fit, conversations)}.")
            click.echo(f"It needs {fit.needed}. That board has an estimated {megabytes(fit.room)} for it.")
            longest = fit.longest_context
            click.echo(f"The longest context that fits is {longest:,}." if longest else "No context fits.")
            click.echo(f"Of cached conversations, {conversations_that_fit(fit)}.")
    if reasons := [*faults.values(), *of_adapters.values()]:
        raise DsaEdgeError(f"`dsa-edge serve` would refuse this bundle. {' '.join(reasons)}")


def _print_bundle(bundle: Bundle, faults: dict[str, str], of_adapters: dict[str, str]) -> None:
    manifest = bundle.manifest
    profiles = [f"{name} (unusable)" if name in faults else name for name in PROFILES.names(bundle.path)]
    adapters = [f"{name} (unusable)" if name in of_adapters else name for name in ADAPTERS.names(bundle.path)]
    architecture = manifest.architecture
    calibration = manifest.calibration
    router = manifest.router
    calibrated = f"{calibration.name}: {calibration.tokens:,} tokens, {calibration.sampled_tokens:,} sampled"
    file_mb = sum(bundle.files.values()) / 1e6
    widths = architecture.neurons or [block.neurons for block in architecture.blocks_of(Experts)]
    neurons = " to ".join(f"{width:,}" for width in sorted({min(widths), max(widths)}))
    experts = {f"{b.chosen} of {b.routed}, and {b.shared} shared" for b in architecture.blocks_of(Experts)}
    kinds = Counter(block.kind for block in architecture.blocks)
    heads = {f"{b.heads} heads of {b.head_size}, {b.kv_heads} KV heads" for b in architecture.blocks_of(Attention)}
    scale_types = {block.format.scale_type for block in architecture.blocks}
    codes = f"{architecture.bits:.2f} bits a weight in planes" if architecture.graded else "INT4 without planes"
    cache = f", {architecture.cache_type} cache" if heads else ""
    routing = f"{router.parameters:,} parameters, KL {router.distilled_kl:.3f} from the true attention"
    print_table(
        [
            ("Versions", str(BuildInfo(bundle.id))),
            ("Source", " @ ".join(filter(None, [manifest.source.model, manifest.source.revision]))),
            ("Recipe", f"{manifest.recipe['name']}, keeping {manifest.recipe['keep']:.0%} of the FFN neurons"),
            ("Calibration", calibrated),
            ("Tuned", _tuned_on(manifest.tuning)),
            ("Default mode", manifest.default_mode),
            ("Draft layer", _draft_layer(manifest)),
            ("Vision encoder", _encoder(architecture.vision) if architecture.vision else None),
            ("Layers", f"{architecture.layers}, hidden size {architecture.hidden:,}, {neurons} FFN neurons"),
            ("Blocks", ", ".join(f"{count} {kind}" for kind, count in kinds.items())),
            ("Experts", "; ".join(sorted(experts)) or None),
            ("Attention", "; ".join(sorted(heads)) or None),
            ("Types", f"{codes}, {' and '.join(sorted(scale_types))} scales{cache}"),
            (
                "Head",
                f"{'gated' if architecture.gated_head else 'not gated'}, {architecture.head.buckets:,} tokens rescored",
            ),
            (
                "Limits",
                f"{architecture.vocabulary:,} tokens in the vocabulary, {architecture.max_context:,} in the context",
            ),
            ("Router", routing if router.parameters else None),
            ("Never gated", ", ".join(manifest.ungated) or "nothing"),
            ("Weights", ", ".join(f"{part} {size / 1e6:.1f} MB" for part, size in bundle.weight_bytes().items())),
            ("Profiles", ", ".join(profiles) or "none"),
            ("Adapters", ", ".join(adapters) or "none"),
            ("Files", f"{file_mb:.1f} MB, format {manifest.format_version}, checksums verified"),
        ]
    )
    click.echo()
    modes = [
        (name, f"{mode.rate:g}", f"{mode.rate * architecture.bits:.2f}", budget_words(mode))
        for name, mode in manifest.modes.items()
    ]
    print_table(modes, ("Mode", "Rate", "Bits a weight", "Attention budget"))
    click.echo()
    print_ladder(manifest)


def _encoder(vision: Vision) -> str:
    return f"{vision.layers} INT8 layers, hidden size {vision.hidden:,}, up to {vision.most_tokens:,} tokens a frame"


def _tuned_on(tuning: Tuning | None) -> str:
    if tuning is None:
        return "no"
    return f"yes, on {tuning.tokens:,} tokens of its own text" + (f" and {tuning.text}" if tuning.text else "")


def _draft_layer(model: Provenance) -> str:
    draft = model.architecture.draft
    if not draft:
        return "none"
    acceptance = model.tuning and model.tuning.draft_acceptance
    return f"predicts among {draft.vocabulary:,} tokens" + (f", {acceptance:.0%} of them right" if acceptance else "")


def print_ladder(model: Provenance) -> None:
    if model.tuning:
        compared = [(c.text, f"{c.rate:g}", f"{c.before:.3f}", f"{c.after:.3f}") for c in model.tuning.comparisons]
        print_table(compared, ("Held-out text", "Rate", "KL before tuning", "KL after"))
        click.echo()
    bits = model.architecture.bits
    rows = [
        (
            f"{rung.rate:g}",
            f"{rung.counted_rate:.3f}",
            f"{rung.counted_rate * bits:.2f}",
            f"{rung.head_rate:.3f}",
            f"{rung.kl:.3f}",
            f"{rung.top1:.1%}",
        )
        for rung in model.ladder
    ]
    print_table(rows, ("Rung", "Counted rate", "Bits a weight", "Head rate", "KL from the source", "Same top token"))
    if model.bypass:
        bypassed = [
            (f"{r.rate:g}", f"{r.share:.1%}", f"{r.kl:.3f}", f"{r.plain_kl:.3f}", "yes" if r.used else "no")
            for r in model.bypass.ladder
        ]
        print_table(bypassed, ("With bypass", "Blocks skipped", "KL", "Without, at equal bytes", "Used"))
    measured, kind = (model.tuning, "tuning") if model.tuning else (model.calibration, "calibration")
    click.echo(f"Measured on {measured.held_out_tokens:,} held-out tokens of the {kind} text.")


@click.group()
def profile() -> None:
    """Recalibrate a bundle's gate for one kind of text."""


@profile.command()
@click.argument("bundle", type=PATH)
@click.argument("name")
@click.option("--text", type=PATH, required=True, help="UTF-8 text of that kind. About 12 KB is enough.")
@click.option("--replace", is_flag=True, help="Overwrite a profile of that name.")
@reserve_memory
@as_json
def add(bundle: Path, name: str, text: Path, replace: bool, reserve: int, as_json: bool) -> None:
    """Measure the profile NAME, and store it in BUNDLE."""
    opened = open_bundle(bundle)
    PROFILES.check_free(opened.path, name, replace)
    add_profile(opened, name, text, ConsoleProgress(), reserve)
    _show(opened, [name], as_json)


@profile.command("list")
@click.argument("bundle", type=PATH)
@as_json
def list_profiles(bundle: Path, as_json: bool) -> None:
    """Verify and list the profiles of BUNDLE."""
    opened = open_bundle(bundle)
    faults = profile_faults(opened)
    sound = [name for name in PROFILES.names(opened.path) if name not in faults]
    if sound or not faults:
        _show(opened, sound, as_json)
    if faults:
        raise DsaEdgeError(" ".join(faults.values()))


@profile.command()
@click.argument("bundle", type=PATH)
@click.argument("name")
def remove(bundle: Path, name: str) -> None:
    """Delete the profile NAME from BUNDLE."""
    PROFILES.remove(bundle.expanduser(), name)


def _show(bundle: Bundle, names: list[str], as_json: bool) -> None:
    found = [(name, read_profile(bundle, name)[0], PROFILES.path(bundle.path, name).stat().st_size) for name in names]
    if as_json:
        print_json({"profiles": [{"name": name, **record.model_dump(), "bytes": size} for name, record, size in found]})
    elif found:
        whole = sum(bundle.files.values())
        rows = [(name, r.text, f"{r.tokens:,}", f"{size / 1e6:.2f} MB, {size / whole:.2%}") for name, r, size in found]
        print_table(rows, ("Profile", "From", "Tokens", "Size"))
    else:
        click.echo("There are no profiles.")
