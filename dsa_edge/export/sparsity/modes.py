"""From the measured ladder to the modes, and the verdict on the default one."""

from dsa_edge.bundle.manifest import DEFAULT_MODE, DENSE, Mode, Rung
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.recipe import Recipe
from dsa_edge.progress import Progress

DEFAULT_MAX_KL = 0.3  # about one likeliest token in three then differs from the source's
_ADVICE = "Keep more neurons, calibrate on more or closer text, or use a larger model."


def pick_modes(
    recipe: Recipe, ladder: list[Rung], max_kl: float | None, progress: Progress, default_mode: str = DEFAULT_MODE
) -> dict[str, Mode]:
    """Gives each mode its recipe's rate, or a higher rung if that rate costs more than the recipe allows.

    Refuses a model whose default mode is further from the source than `max_kl`, or else than the recipe's.
    """
    modes, rungs = {"dense": DENSE}, {"dense": ladder[0]}
    for name, wanted in recipe.modes.items():
        allowed = [r for r in ladder if r.rate >= wanted.rate and r.kl <= ladder[0].kl + wanted.max_added_kl]
        rungs[name] = allowed[-1]
        modes[name] = wanted.at_rate(rungs[name].rate)
        if rungs[name].rate > wanted.rate:
            progress.note(f"The mode {name} gets the rate {rungs[name].rate}: {wanted.rate} costs this model too much.")

    rung = rungs[default_mode]
    stated = recipe.kl_limit(max_kl)
    limit = DEFAULT_MAX_KL if stated is None else stated
    if not rung.kl <= limit:
        raise DsaEdgeError(
            f"Nothing was written, because of --max-kl {limit}: the {default_mode} mode has a KL of {rung.kl:.3f} from "
            f"the source (same top token: {rung.top1:.0%}). {_ADVICE} To accept the loss, run this again with a "
            "higher --max-kl. It resumes from the stages that are finished."
        )
    return modes
