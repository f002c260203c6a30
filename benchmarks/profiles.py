"""Measures what a domain profile gains, and how soon a change of text counts as drift."""

import shutil
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from dsa_edge.backends.running import score
from dsa_edge.backends.select import open_on_bundle
from dsa_edge.bundle.profiles import PROFILES, read_profile
from dsa_edge.bundle.store import Bundle, open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.evaluate.profiling import add_profile
from dsa_edge.evaluate.quality import measure_quality, text_windows
from dsa_edge.export.sparsity.bypass import plain_kl
from dsa_edge.runtime.drift import Drift, DriftLimits


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--text", type=PATH, required=True, help="To make the profile from.")
@click.option("--held-out", type=PATH, required=True, help="Other text of that kind.")
@click.option("--windows", default=6)
def gain(bundle: Path, text: Path, held_out: Path, windows: int) -> None:
    """Compare the KL with a new profile and without it, at the same counted rate."""
    with TemporaryDirectory() as folder:
        opened = open_bundle(shutil.copytree(bundle, Path(folder, "bundle")))
        started = time.monotonic()
        add_profile(opened, "trial", text)
        share = PROFILES.path(opened.path, "trial").stat().st_size / sum(opened.files.values())
        click.echo(f"The profile took {time.monotonic() - started:.0f} s, and adds {share:.2%}.")
        tokens = text_windows(opened, held_out, None, windows)
        manifest = opened.manifest
        _, profile = read_profile(opened, "trial")
        own = []  # the ladder without the profile, as measured on this text
        rows = []
        for rung in manifest.ladder:
            found = measure_quality(opened, tokens, manifest.sparsity(rate=rung.rate), "auto")
            own.append(rung.model_copy(update={"counted_rate": found.activation_rate, "kl": found.kl}))
        for rung in own[1:]:
            found = measure_quality(opened, tokens, manifest.sparsity(rate=rung.rate, profile=profile), "auto")
            kl_without = plain_kl(own, found.activation_rate)
            figures = (rung.rate, rung.counted_rate, found.activation_rate, kl_without, found.kl)
            rows.append([f"{figure:.3f}" for figure in figures])
    print_table(rows, ("Rung", "Counted without", "With", "KL without, at that rate", "With"))
    click.echo(f"In dense the KL is {own[0].kl:.3f}.")


def drift_figures(bundle: Bundle, before: list[tuple], steps: list[tuple]) -> list[str]:
    """Shows the drift monitor each step's hidden state and rate. Tokens are counted from the end of `before`."""
    monitor = Drift(bundle, None, DriftLimits())
    usual_rate = bundle.manifest.sparsity().rate
    drifted_at = None
    largest = {"rate_gap": 0.0, "mean_distance": 0.0}
    for count, (state, rate) in enumerate(before + steps, 1 - len(before)):
        monitor.observe(state, rate, usual_rate)
        if monitor.drifting and drifted_at is None:
            drifted_at = count
        for name in largest:
            largest[name] = max(largest[name], abs(monitor.figures.get(name, 0)))
    return [str(len(steps)), str(drifted_at or "never"), *(f"{value:.3f}" for value in largest.values())]


@main.command()
@click.argument("bundle", type=PATH)
@click.argument("texts", type=PATH, nargs=-1, required=True)
@click.option("--windows", default=40, help="Of the first text, which is of the calibration's kind.")
def drift(bundle: Path, texts: tuple[Path, ...], windows: int) -> None:
    """Count the tokens until drift in the first text, and in each later text after four windows of the first."""
    opened = open_bundle(bundle)
    rows = []
    sparsity = opened.manifest.sparsity()
    with closing(open_on_bundle("auto", opened, 512, 0)) as backend:

        def steps(path: Path, count: int) -> list[tuple]:
            scored = (
                score(backend, window.tolist(), 1, sparsity) for window in text_windows(opened, path, None, count)
            )
            return [step for states, rates in scored for step in zip(states[1:], rates[1:], strict=True)]

        usual = steps(texts[0], windows)
        rows.append([texts[0].name, *drift_figures(opened, [], usual)])
        for path in texts[1:]:
            rows.append([path.name, *drift_figures(opened, usual[: 4 * 511], steps(path, 4))])
    print_table(rows, ("Text", "Tokens", "Fires after", "Largest rate gap", "Largest distance"))


if __name__ == "__main__":
    main()
