"""The intent classifier on intent_prompts.yaml, with the examples of the `robot` policy."""

import time
from pathlib import Path
from statistics import median

import click

from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.files import read_yaml
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve.intents import Encoder, Intents
from dsa_edge.serve.rules import RulesFile


@click.command(help=__doc__)
@click.argument("bundle", type=PATH)
@click.option("--part", type=click.Choice(["held_out", "tuning"]), default="held_out")
@click.option("--encoder", type=PATH)
def main(bundle: Path, part: str, encoder: Path | None) -> None:
    opened, rules = open_bundle(bundle), RulesFile("robot").rules
    intents, rows, seconds = (
        Intents(rules.intents, opened, Prompts(opened).tokenizer, encoder and Encoder(encoder)),
        [],
        [],
    )
    for label, prompts in read_yaml(Path(__file__).with_name("intent_prompts.yaml"))[part].items():
        guesses = []
        for prompt in prompts:
            started = time.perf_counter()
            guesses.append(intents.guess(prompt, rules.least_intent_score).intent or "none")
            seconds.append(time.perf_counter() - started)
        rows.append((label, str(len(prompts)), str(guesses.count(label)), str(guesses.count("none"))))
    print_table(rows, ("Intent", "Prompts", "Right", "Abstained"))
    click.echo(f"{1e3 * median(seconds):.2f} ms a prompt, and {1e3 * max(seconds):.2f} at most")


if __name__ == "__main__":
    main()
