"""Judging a tuned model by held-out text: `dense` must keep its quality, and `adaptive` must gain."""

from collections.abc import Collection

from dsa_edge.bundle.manifest import Comparison
from dsa_edge.description.tensors import Tensors
from dsa_edge.errors import DsaEdgeError
from dsa_edge.export.model.packed import Trainable
from dsa_edge.export.tuning.corpus import CHATS
from dsa_edge.export.tuning.trainer import Trainer
from dsa_edge.progress import Progress

TOLERANCE = 0.003  # of KL, on each kind of text
SHARES_KEPT = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
_CHANGE_DENSE: tuple[Trainable, ...] = ("scales", "bias", "norm")  # means and saliencies matter only to the gate


def refuse_harm(comparisons: list[Comparison], rates: Collection[float], max_kl: float | None) -> None:
    """Refuses a tuning that made any kind of text worse at one of `rates`, unless its KL is within a stated limit."""
    for found in comparisons:
        if found.rate in rates and not found.after <= max(found.before + TOLERANCE, max_kl or 0):
            where = "dense" if found.rate == 1 else f"the rate {found.rate}"
            raise DsaEdgeError(
                f"Nothing was written, since tuning made {where} worse: on held-out text ({found.text}), its KL went "
                f"from {found.before:.3f} to {found.after:.3f}. Give more --tokens, or use the model untuned. To "
                "accept the loss, run this again with a --max-kl above that. It resumes from the end of the training."
            )


class Verdict:
    """Measures the model before training, when it is made, and again afterwards.

    `tuned_rate` and `untuned_rate` are those of `adaptive`, and `usual_rate` is that of the tuned default mode.
    """

    def __init__(
        self,
        trainer: Trainer,
        held_out: Tensors,
        tuned_rate: float,
        untuned_rate: float,
        usual_rate: float,
        progress: Progress,
    ) -> None:
        self._trainer = trainer
        self._held_out = held_out
        self._progress = progress
        self._tuned_rate = tuned_rate
        self._untuned_rate = untuned_rate
        self._usual_rate = usual_rate
        self._starts = {kind: trainer.optimizers[kind].values.to("cpu", copy=True) for kind in _CHANGE_DENSE}
        self._before = self._kls_by_rate({})

    def protect_dense(self) -> float:
        """Takes back a tenth of the change at a time, while `dense` is worse on any kind of text. Returns the rest.

        The first tenths are cheap: near its best, the gated model's loss is flat.
        """
        kept = 1.0
        for share in SHARES_KEPT:
            for kind, start in self._starts.items():
                values = self._trainer.optimizers[kind].values
                values.lerp_(start.to(values.device), 1 - share / kept)
            kept = share
            if all(kl <= self._before[1.0][kind] + TOLERANCE for kind, kl in self._kls(1.0, 0.0).items()):
                break
        if kept < 1:
            self._progress.note(f"To protect dense, {kept:.0%} of the change to the weights is kept.")
        return kept

    def compare(self, ladder: dict[float, float]) -> list[Comparison]:
        """Compares the KL before and after, by text and rate. Refuses a model that is no better at the tuned rate."""
        after, rate = self._kls_by_rate(ladder), self._tuned_rate
        old, new = (sum(kls[rate].values()) / len(self._held_out) for kls in (self._before, after))
        if not new < old:
            raise DsaEdgeError(
                f"Nothing was written, since tuning did not help: on held-out text, the KL at the rate {rate} went "
                f"from {old:.3f} to {new:.3f}. Give more --tokens, or use the model untuned."
            )
        return [
            Comparison(text=kind, rate=at, before=self._before[at][kind], after=kl)
            for at, kls in after.items()
            for kind, kl in kls.items()
        ]

    def default_rate(self, ladder: dict[float, float]) -> float:
        """The lowest rung, from the tuned rate up, at which held-out chats are no worse than in the untuned mode."""
        if CHATS not in self._held_out:
            return self._tuned_rate
        chats, usual = self._held_out[CHATS], self._before[self._untuned_rate][CHATS]
        rungs = sorted(rate for rate in ladder if rate >= self._tuned_rate)
        enough = (r for r in rungs if r >= self._untuned_rate or self._trainer.kl(chats, ladder[r]) <= usual)
        if (rate := next(enough)) > self._tuned_rate:
            self._progress.note(
                f"The mode adaptive gets the rate {rate}: at {self._tuned_rate}, held-out chats are further from the "
                f"source than they were at {self._untuned_rate}. --rate {self._tuned_rate} takes that trade."
            )
        return rate

    def _kls_by_rate(self, ladder: dict[float, float]) -> dict[float, dict[str, float]]:
        """`ladder` has the thresholds that are known already."""
        rates = dict.fromkeys((1.0, self._usual_rate, self._untuned_rate, self._tuned_rate))
        return {rate: self._kls(rate, ladder.get(rate) or self._trainer.threshold_for(rate)) for rate in rates}

    def _kls(self, rate: float, threshold: float) -> dict[str, float]:
        kinds = self._progress.track(sorted(self._held_out), f"Scoring the rate {rate}")
        return {kind: self._trainer.kl(self._held_out[kind], threshold) for kind in kinds}
