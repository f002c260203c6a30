"""From the measured ladder to the modes, and the verdict on the default one."""

from dsa_edge.bundle.manifest import DEFAULT_MODE, DENSE, Mode, Rung
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.recipe import Recipe
from dsa_edge.progress import Progress

LARGE_KL = 0.3  # about one likeliest token in three then differs from the source's
_ADVICE = "Keep more neurons, calibrate on more or closer text, or use a larger model."


def pick_modes(recipe: Recipe, ladder: list[Rung], max_kl: float | None, progress: Progress) -> dict[str, Mode]:
    """A mode takes its recipe's rate, or a higher rung if that rate costs more than the recipe allows."""
    modes, rungs = {"dense": DENSE}, {"dense": ladder[0]}
    for name, wanted in recipe.modes.items():
        allowed = [r for r in ladder if r.rate >= wanted.rate and r.kl <= ladder[0].kl + wanted.max_added_kl]
        rungs[name] = allowed[-1]
        modes[name] = wanted.at_rate(rungs[name].rate)
        if rungs[name].rate > wanted.rate:
            progress.note(f"The mode {name} gets the rate {rungs[name].rate}: {wanted.rate} costs this model too much.")

    rung = rungs[DEFAULT_MODE]
    loss = f"the {DEFAULT_MODE} mode has a KL of {rung.kl:.3f} from the source (same top token: {rung.top1:.0%})"
    if max_kl is not None and rung.kl > max_kl:
        raise DsaEdgeError(f"Nothing was written, because of --max-kl {max_kl}: {loss}. {_ADVICE}")
    if rung.kl > LARGE_KL:
        progress.note(f"\n*** WARNING: A LARGE LOSS OF QUALITY ***\nOn held-out text, {loss}.\n{_ADVICE}\n")
    return modes
