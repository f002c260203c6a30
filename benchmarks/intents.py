"""Scores the `robot` policy on intent_prompts.yaml: how often its intent is right, and which prompts it runs cheap."""

import tempfile
import time
from pathlib import Path
from statistics import median

import click
import yaml

from dsa_edge.bundle.store import open_bundle
from dsa_edge.cli.console import print_table
from dsa_edge.cli.options import PATH
from dsa_edge.files import read_yaml
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.runtime.sentence_encoder import SentenceEncoder
from dsa_edge.serve.request_policy.intents import IntentClassifier
from dsa_edge.serve.request_policy.policy import RequestFeatures, RequestPolicy
from dsa_edge.serve.request_policy.rules import RulesFile


@click.command(help=__doc__)
@click.argument("bundle", type=PATH)
@click.option("--part", type=click.Choice(["held_out", "tuning"]), default="held_out")
@click.option("--encoder", type=PATH)
@click.option("--policy", "spec", default="robot", help="A changed copy of `robot`, to compare.")
def main(bundle: Path, part: str, encoder: Path | None, spec: str) -> None:
    opened = open_bundle(bundle)
    tokenizer = Prompts(opened).tokenizer
    settings = read_yaml(RulesFile(spec).path)
    sentence_encoder = None
    if encoder:
        settings["encoder"] = str(encoder.resolve())
        sentence_encoder = SentenceEncoder(encoder)
    with tempfile.NamedTemporaryFile("w") as file:
        yaml.safe_dump(settings, file, sort_keys=False)
        policy = RequestPolicy(file.name, opened, tokenizer, {})
    classifier = IntentClassifier(policy.settings.intents, opened, tokenizer, sentence_encoder)
    rows = []
    seconds = []
    for label, prompts in read_yaml(Path(__file__).with_name("intent_prompts.yaml"))[part].items():
        guesses = []
        modes = []
        for prompt in prompts:
            intent = classifier.predict(prompt, policy.settings.least_intent_score).intent or "none"
            guesses.append("safety" if intent == "distress" else intent)  # one rule takes both
            started = time.perf_counter()
            rule = policy.match(RequestFeatures([[prompt]], 0, 1), opened.manifest.sparsity().rate).rule
            seconds.append(time.perf_counter() - started)
            modes.append(rule.mode if rule else None)
        right = len(prompts) - guesses.count("small_talk") if label == "not_small_talk" else guesses.count(label)
        counts = len(prompts), right, guesses.count("none"), modes.count("aggressive"), modes.count("dense")
        rows.append((label, *map(str, counts)))
    print_table(rows, ("Intent", "Prompts", "Right", "Abstained", "Run cheap", "Run dense"))
    click.echo(f"{1e3 * median(seconds):.2f} ms to judge a prompt, and {1e3 * max(seconds):.2f} at most")


if __name__ == "__main__":
    main()
