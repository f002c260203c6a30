"""`released` holds request policies of release 0.1.0, and in verdicts.json what that release made of them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from dsa_edge.bundle.manifest import Bypass
from dsa_edge.bundle.profiles import read_profile
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve.request_policy.policy import RequestFeatures, RequestPolicy
from tests.support.encoder import save_encoder_model
from tests.support.released import copy_bundle

RELEASED = Path(__file__).parent / "released"


def open_policy(name, folder):
    bundle = copy_bundle(folder / "bundle", "mine")
    gates = Bypass(parameters=1, keep=[], skip=[], ladder=[])
    (folder / "encoder").mkdir()
    save_encoder_model(folder / "encoder")
    shutil.copy(bundle.path / "tokenizer.json", folder / "encoder")
    profiles = {"mine": read_profile(bundle, "mine")[1]}
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"bypass": gates}))
    path = shutil.copy(RELEASED / f"{name}.yaml", folder)
    return RequestPolicy(str(path), bundle, Prompts(bundle).tokenizer, profiles)


def judged(policy, turns, prompt_tokens, temperature):
    verdict = policy.match(RequestFeatures([[turn] for turn in turns], prompt_tokens, temperature), 0.74)
    rule = verdict.rule
    return [rule and rule.name, rule and policy.floor(rule), verdict.turns_ago, verdict.least_budget]


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.yaml")))
def test_a_released_policy_opens_whole_and_judges_as_it_did(name, tmp_path):
    stored, policy = json.loads((RELEASED / "verdicts.json").read_text())[name], open_policy(name, tmp_path)
    assert policy.settings.model_dump(exclude_unset=True, exclude={"intents"}) == stored["settings"]
    assert [[asked, judged(policy, *asked)] for asked, _ in stored["cases"]] == stored["cases"]
    assert {verdict[0] for _, verdict in stored["cases"]} >= {rule.name for rule in policy.settings.rules}
