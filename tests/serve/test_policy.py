import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import httpx
import pytest

from dsa_edge.bundle.store import open_bundle
from dsa_edge.errors import DsaEdgeError
from dsa_edge.files import REQUEST_POLICIES
from dsa_edge.ops.step import Span
from dsa_edge.power.dvfs.governor import PowerSettings
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.runtime.tokenizer import Tokenizer
from dsa_edge.serve.protocol.requests import SparsityParams
from dsa_edge.serve.request_policy.policy import RequestFeatures, RequestPolicy
from dsa_edge.serve.request_policy.selection import SparsitySelector
from tests.support.jetson import eventually
from tests.support.released import save_plain_profile
from tests.support.serving import CHAT, hello, serving

RULES = r"""
rules:
  - {name: danger, when: {patterns: '\bfire\b', turns: 1}, mode: dense}
  - {name: part, when: {patterns: ['(a+)+!', 'px-\d+'], turns: 4}, rate_floor: 0.8, attention_budget: 64}
  - {name: long, when: {min_prompt_tokens: 300, max_temperature: 0.5}, profile: mine}
  - {name: sums, when: {intent: sums}, rate_floor: conservative}
  - {name: chat, when: {intent: [greeting]}, mode: aggressive, attention_budget: 16}
intents:
  sums: [add 1 and 2, multiply 3 by 4, add 7 to 9]
  greeting: [hello there, good morning, hello friend]
least_intent_score: 0.45
cooldown_turns: 2
"""


@pytest.fixture(scope="module")
def ruled(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ruled")
    opened = open_bundle(shutil.copytree(bundle.path, folder / "bundle"))
    save_plain_profile(opened, "mine")
    (folder / "rules.yaml").write_text(RULES)
    with serving(opened, policy=str(folder / "rules.yaml"), rate=0.62, attention_budget=32) as running:
        running.bundle, running.rules = opened, folder / "rules.yaml"
        yield running


def decided(served, *turns, **options):
    messages = [{"role": role, "content": text} for one in turns for role, text in (("user", one), ("assistant", "Ok"))]
    ours = served.post(messages=[{"role": "system", "content": "fire"}, *messages[:-1]], **options).json()["dsa_edge"]
    return ours["rule"], ours["rate"], ours["attention_budget"]


def test_the_first_rule_that_matches_decides(ruled):
    assert decided(ruled, "FIRE near PX-1") == decided(ruled, "\uff46ire") == ("danger", 1, None)
    assert decided(ruled, "Order px-22") == ("part", 0.8, 64)
    assert decided(ruled, "add 5 and 6") == ("sums", 0.72, 4096)
    assert decided(ruled, "hello, good friend")[::2] == ("chat", 16)
    assert decided(ruled, "?!") == (None, 0.62, 32)
    assert [decided(ruled, "?" * 300, temperature=t)[0] for t in (0.5, 0.6)] == ["long", None]


@pytest.mark.parametrize("typed", ["\u6b62\u307e\u308c\uff01", "arre\u0302t", "5 m\u00b2"])
def test_a_pattern_finds_its_own_text_whatever_its_characters(bundle, tmp_path, typed):
    rules = tmp_path / "rules.yaml"
    rules.write_text(f"rules: [{{name: own, when: {{patterns: '{typed}'}}}}]", "utf-8")
    policy = RequestPolicy(str(rules), bundle, Prompts(bundle).tokenizer, {})
    assert policy.match(RequestFeatures([[typed]], 9, 0), 1).rule.name == "own"


def test_a_client_may_ask_for_more_but_never_for_less_than_the_floor(ruled):
    cheap = {"rate": 0.5, "attention_budget": 8}
    assert decided(ruled, "fire", **cheap) == ("danger", 1, None)
    assert decided(ruled, "px-1", **cheap) == ("part", 0.8, 64)
    assert decided(ruled, "px-1", mode="dense") == ("part", 1, None)
    assert decided(ruled, "hello there", rate=0.5)[1] == 0.5


def test_the_cooldown_holds_a_careful_rule_and_never_a_cheap_one(ruled):
    hi = "hello there"
    assert [decided(ruled, "fire", *[hi] * later)[0] for later in range(4)] == ["danger"] * 3 + ["chat"]
    assert [decided(ruled, "px-1", *[hi] * later)[0] for later in (5, 6)] == ["part", "chat"]
    assert decided(ruled, hi, "?!")[0] is None


def test_an_earlier_turn_never_lifts_the_latest_turn_s_floors(bundle, tmp_path):
    (tmp_path / "r.yaml").write_text(
        "rules:\n- {name: a, when: {patterns: a, turns: 1}, mode: conservative}\n"
        "- {name: b, when: {patterns: b, turns: 1}, rate_floor: 0.7}\n- {name: c, attention_budget: 64}"
    )
    with serving(bundle, policy=str(tmp_path / "r.yaml")) as served:
        assert decided(served, "a", "b", rate=0.5)[:2] == ("b", 0.7)
        assert decided(served, "b", "c", rate=0.5, attention_budget=8) == ("b", 0.7, 64)


def test_a_rules_floor_holds_in_a_long_context_too(bundle, tmp_path):
    (tmp_path / "r.yaml").write_text(
        "rules:\n- {name: a, when: {patterns: a}, rate_floor: conservative}\n"
        "- {name: b, when: {patterns: b}, attention_budget: 4096}"
    )
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    selector = SparsitySelector(bundle, tokenizer, SparsityParams(mode="adaptive"), str(tmp_path / "r.yaml"))

    def budget(text, **wish):
        return selector.select(SparsityParams(**wish), RequestFeatures([[text]], 1, 0))[0].sparsity.budget_at(32767)

    assert [budget("a", attention_budget=8), budget("b"), budget("c", attention_budget=8)] == [16384, 8192, 8]


def test_a_rules_floor_and_a_call_read_all_that_both_of_their_settings_would(bundle, tmp_path):
    (tmp_path / "r.yaml").write_text(
        "rules:\n- {name: a, when: {patterns: a}, rate_floor: conservative}\n"
        "- {name: b, when: {patterns: b}, attention_budget: 3072}"
    )
    coverages = {"conservative": (0.99, 0), "adaptive": (0.97, 0.85)}
    modes = bundle.manifest.modes | {
        name: bundle.manifest.modes[name].model_copy(update={"attention_coverage": own, "prefill_coverage": prefill})
        for name, (own, prefill) in coverages.items()
    }
    covering = replace(bundle, manifest=bundle.manifest.model_copy(update={"modes": modes}))
    tokenizer = Tokenizer(bundle.text, bundle.manifest.template_tokens)
    selector = SparsitySelector(covering, tokenizer, SparsityParams(), str(tmp_path / "r.yaml"))

    def reads(text, segment=None, **wish):
        selection = selector.select(SparsityParams(**wish), RequestFeatures([[text]], 1, 0))[0]
        sparsity = selection.segments.get(segment, selection.sparsity)
        return Span([0], 0, sparsity).least_keys(8191), sparsity.attention_coverage, sparsity.prefill_coverage

    assert [reads("c"), reads("c", "call"), reads("a")] == [(512, 0.97, 0.85), (1024, 0.99, 0), (1024, 0.99, 0)]
    assert [reads("b"), reads("c", attention_budget=64)] == [(3072, 0.97, 0), (64, 0, 0)]
    assert reads("c", "call", attention_budget=6000) == (6000, 0.99, 0)


def test_a_pattern_that_would_backtrack_for_ever_does_not(ruled):
    assert decided(ruled, "a" * 200)[0] != "part"


def test_a_profile_switches_by_request_and_leaves_no_trace(ruled):
    answers = [ruled.post(logprobs=True, **options).json() for options in ({}, {"profile": "mine"}, {})]
    assert [answer["dsa_edge"]["profile"] for answer in answers] == [None, "mine", None]
    assert answers[0]["choices"] == answers[2]["choices"] != answers[1]["choices"]
    assert ruled.post("?" * 300).json()["dsa_edge"]["profile"] == "mine"
    assert ruled.post(headers={"X-DSA-Profile": "other"}).json()["error"]["param"] == "profile"


def test_forced_dense_gives_dense_s_tokens_under_the_tightest_cap(ruled, board):
    def ask(served, text, **options):
        return served.post(text, max_tokens=200, temperature=1, seed=1, logprobs=True, **options).json()

    power = PowerSettings.of("cap:watts=1,target_tokens_per_s=1e9,rate_floor=0.5", None, False)
    with serving(ruled.bundle, policy=str(ruled.rules), power=power) as capped, board.drawing():
        eventually(lambda: ask(capped, "?!")["dsa_edge"]["activation_rate"] < 0.65)
        forced = ask(capped, "fire", mode="aggressive", profile="mine")
        floored = ask(capped, "px-1")["dsa_edge"]["rate"]
        assert board.limits == (306, 306)
    assert forced["choices"] == ask(ruled, "fire", mode="dense")["choices"]
    assert forced["dsa_edge"]["activation_rate"] == 1 and floored == 0.8


def test_a_rule_forces_blocks(bypassing, tmp_path):
    rules = "rules:\n- {name: skip, when: {patterns: skip}, skip_blocks: [0, 1]}\n- {name: keep, keep_blocks: [0, 1]}"
    (tmp_path / "r.yaml").write_text(rules)
    with serving(bypassing, policy=str(tmp_path / "r.yaml"), rate=0.74) as served:
        answers = [
            served.post(text, **more) for text, more in (("skip", {}), ("keep", {}), ("skip", {"mode": "dense"}))
        ]
    skipped, kept, dense = (answer.json()["dsa_edge"]["activation_rate"] for answer in answers)
    assert skipped < 0.41 and 0.7 < kept < 1 == dense


def test_drift_steps_up_a_rung_and_shows_in_the_metrics(bundle):
    with serving(bundle, rate=0.74, on_drift="step") as served:
        stuck = {"max_tokens": 600, "logit_bias": {"70": 100}}
        assert [served.post(**stuck).json()["dsa_edge"]["rate"] for _ in range(3)] == [0.74, 0.74, 0.85]
        assert served.post().json()["dsa_edge"]["drift"] and served.post(rate=0.74).json()["dsa_edge"]["rate"] == 0.74
        text = served.http.get("/metrics").text
    assert (
        'dsa_edge_drift_active{profile=""} 1.0' in text and 'dsa_edge_drift_mean_distance{profile=""} NaN' not in text
    )


def test_sighup_reloads_and_a_bad_file_leaves_the_old_rules(bundle, tmp_path):
    path = tmp_path / "r.yaml"
    path.write_text("rules:\n- name: first\n")
    words = [sys.executable, "-m", "dsa_edge", "serve", bundle.path, "--port", "0", "--policy", path]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:

        def after(text):
            path.write_text(text)
            process.send_signal(signal.SIGHUP)
            said = next(line for line in process.stderr if "eloaded" in line)
            return said, httpx.post(url + CHAT, json=hello(), trust_env=False).json()["dsa_edge"]["rule"]

        try:
            url = next(line for line in process.stderr if line.startswith("Serving on")).split()[-1]
            said, rule = after("rules:\n- name: second\n  mode: fast\n")
            assert "r.yaml, line 3: rules.0.mode: There is no mode 'fast'" in said and rule == "first"
            said, rule = after("rules:\n- name: 2026-13-45\n")
            assert "is no date" in said and "line 2" in said and rule == "first"
            assert after("rules:\n- name: third\n")[1] == "third"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("moed: dense", "line 4: rules.1.moed"),
        ("mode:", "line 4: .* empty"),
        ("rate_floor: 7", "line 4: .* from 0 to 1"),
        ("rate_floor: careful", "line 4: .* no mode 'careful'"),
        ("attention_budget: 5", "line 4: .* multiple of 8"),
        ("profile: absent", "line 4: .* no such profile"),
        ("when: {intent: absent}", "line 4: .* no examples of absent"),
        ("when:\n    patterns:\n    - a\n    - (?=b)", "line 7: .* RE2 refuses"),
        ("when: {patterns: []}", "line 4: "),
        ("keep_blocks: [2]", "line 4: .* 0 to 1"),
        ("skip_blocks: [1]", "line 4: .*use: always"),
        ("\n- name: a", "line 5: .* earlier rule"),
        ("name: c", "name is set twice.* line 4"),
        ("mode: [", "not valid YAML.* line 4"),
        (r'when: {patterns: ["\bdef\b"]}', r"line 4: .*patterns\.0: .*U\+0008.* single quotes"),
        ('when:\n    patterns:\n    - a\n    - "\\PL"', r"line 7: .*U\+2029.* single quotes"),
        (r'when: {patterns: "part\_no"}', r"line 4: .*U\+00A0.* single quotes"),
        (r'when: {patterns: "\d+"}', "escape character 'd', at line 4.* single quotes"),
        ("when: {patterns: [\u2018fire\u2019]}", "line 4: .* curly quotes"),
        ("profile: 2026-13-45", "'2026-13-45' is no date .* line 4"),
        ("profile: no", "line 4: .* reads it as False.* single quotes"),
        ("when: {min_intent_score: 0.5}", "line 4: .* needs an intent"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(bundle, tmp_path, line, cause):
    (tmp_path / "r.yaml").write_text(f"rules:\n- name: a\n- name: b\n  {line}")
    with pytest.raises(DsaEdgeError, match=cause):
        RequestPolicy(str(tmp_path / "r.yaml"), bundle, Prompts(bundle).tokenizer, {})


def test_a_dry_run_says_which_rule_and_why(ruled, command):
    found = json.loads(command("policy", ruled.bundle.path, ruled.rules, "Order PX-7", "--json").stdout)
    assert (found["rule"], found["lowest_rate"]) == ("part", 0.8)
    assert [check["why"] for check in found["checks"]] == ["no pattern matches", r"px-\d+ matches"]
    assert "held by the cooldown" in command("policy", ruled.bundle.path, ruled.rules, "fire", "hello there").stdout
    assert "may not go under 0.8." in command("policy", ruled.bundle.path, ruled.rules, "px-1").stdout
    assert "`aggressive` (0.5) by default" in command("policy", ruled.bundle.path, ruled.rules, "?!").stdout


def test_help_lists_the_shipped_policies_without_the_serve_extra():
    absent = ["fastapi", "uvicorn", "prometheus_client", "llguidance", "re2", "wordllama", "safetensors"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from dsa_edge.cli.main import main; main()"
    assert "one of: careful, robot." in subprocess.check_output([sys.executable, "-c", code, "policy", "-h"], text=True)


@pytest.mark.parametrize("name", sorted(path.stem for path in REQUEST_POLICIES.iterdir()))
def test_a_shipped_policy_runs_a_part_number_dense(bundle, command, name):
    assert json.loads(command("policy", bundle.path, name, "Find KX-20417", "--json").stdout)["rate"] == 1
