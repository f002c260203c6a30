"""The report of `eval --tasks`: each mode's accuracy and cost, and the mode to ship."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import click

from dsa_edge.cli.console import print_json, print_table
from dsa_edge.evaluate.mode_choice import Interval, PairedDifference, Recommendation, recommend
from dsa_edge.evaluate.planning import AnswerForecast
from dsa_edge.evaluate.tasks import TaskScore


@dataclass(frozen=True)
class TaskReport:
    backend: str
    scores: Mapping[str, TaskScore]  # by mode, from `dense` down
    device: str | None
    forecasts: Mapping[str, AnswerForecast]  # of a mean answer on that board

    @property
    def differences(self) -> dict[str, PairedDifference]:
        if "dense" not in self.scores:
            return {}
        misses = {name: {miss.line for miss in score.misses} for name, score in self.scores.items()}
        dense = misses.pop("dense")
        total = self.scores["dense"].total
        return {name: PairedDifference.of_misses(lines, dense, total) for name, lines in misses.items()}

    @property
    def recommendation(self) -> Recommendation | None:
        """The mode to ship. An answer's cost is the board's joules, or else its seconds, or else bytes."""
        costs = {name: score.mean_answer.bytes_read for name, score in self.scores.items()}
        costs |= {name: forecast.joules or forecast.seconds for name, forecast in self.forecasts.items()}
        return recommend(self.differences, costs) if self.differences else None

    def print_as_json(self) -> None:
        differences = self.differences
        modes = {}
        for name, score in self.scores.items():
            paired = asdict(differences[name]) if name in differences else None
            estimate = asdict(self.forecasts[name]) if self.forecasts else None
            modes[name] = asdict(score) | {"against_dense": paired, "estimate": estimate}
        recommendation = self.recommendation
        advice = recommendation and asdict(recommendation)
        print_json({"backend": self.backend, "device": self.device, "modes": modes, "recommendation": advice})

    def print(self) -> None:
        for name, score in self.scores.items():
            for miss in score.misses:
                wanted = miss.expected_calls or ("no call" if miss.expected is None else miss.expected)
                click.echo(f"{name}, line {miss.line}: expected {wanted!r}, got {miss.calls or miss.answer!r}")
        if any(score.misses for score in self.scores.values()):
            click.echo()
        self._print_times()
        click.echo()
        self._print_accuracy()
        if self.forecasts:
            click.echo(f"The board's figures are estimates for a mean answer on {self.device}, without images.")
        if recommendation := self.recommendation:
            click.echo(f"\n{recommendation.reason}")

    def _print_times(self) -> None:
        rows = []
        for name, score in self.scores.items():
            row = [name, _cell(score.activation_rate, ".3f"), _cell(score.tokens_per_step, ".2f")]
            row += [f"{seconds:.2f}" for seconds in (score.first_token_s, score.answer_s, score.slowest_answer_s)]
            rows.append(row)
        print_table(rows, ("Mode", "Activation rate", "Tokens a step", "First token, s", "Answer, s", "Slowest, s"))

    def _print_accuracy(self) -> None:
        differences = self.differences
        header = ["Mode", "Correct", "Accuracy, % (95% interval)", "Against dense, points", "MB a token"]
        rows = []
        for name, score in self.scores.items():
            paired = differences.get(name)
            row = [name, f"{score.correct} of {score.total}", _percent(score.accuracy, score.interval, ".1f")]
            row.append(_percent(paired.difference, paired.interval, "+.1f") if paired else "")
            row.append(_cell(score.bytes_per_token and score.bytes_per_token / 1e6, ",.1f"))
            if forecast := self.forecasts.get(name):
                row += [f"{forecast.seconds:.3f}", _cell(forecast.joules, ".2f")]
            rows.append(row)
        print_table(rows, [*header, "Board, s", "Board, J"] if self.forecasts else header)


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _percent(value: float, interval: Interval, form: str) -> str:
    return f"{100 * value:{form}} ({100 * interval.low:{form}} to {100 * interval.high:{form}})"
