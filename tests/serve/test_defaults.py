"""What a request gets when it names little, and what nothing may take from it when it names more."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

import dsa_edge
from dsa_edge.bundle.store import open_bundle
from dsa_edge.power.dvfs.governor import Governor, PowerSettings
from dsa_edge.runtime.output_processor import OutputProcessor
from tests.support.jetson import eventually
from tests.support.released import BUNDLE_1
from tests.support.scripted import FORMS, TOOLS, rewritten, said, scripted_daemon, scripted_model
from tests.support.serving import daemon_process, hello, serving

TUNED = Path(__file__).parents[1] / "bundle/released/bundle-3-tuned"
CALL = '<tool_call>\n{"name": "lamp_test", "arguments": {}}\n</tool_call>'
LONG = {"max_tokens": 24, "ignore_eos": True}


@pytest.fixture
def lowest_rate(board, monkeypatch):
    """The settings of a governor that always wants the lowest rung."""
    monkeypatch.setattr(Governor, "decoding", lambda self: 0.5)
    return "cap:watts=15"


def test_a_named_mode_or_rate_is_a_floor_and_the_reply_and_the_log_give_the_rate_that_ran(lowest_rate, caplog):
    caplog.set_level("INFO")
    asks = [{}, {"mode": "dense"}, {"mode": "conservative"}, {"rate": 0.7}, {"headers": {"X-DSA-Mode": "adaptive"}}]
    with serving(open_bundle(BUNDLE_1), power=PowerSettings.of(lowest_rate, None, False)) as served:
        replies = [served.post(**LONG, **ask).json()["dsa_edge"] for ask in asks]
    assert [reply["rate"] for reply in replies] == [0.5, 1, 0.85, 0.7, 0.74]
    assert [reply["activation_rate"] for reply in replies] == pytest.approx([0.5, 1, 0.85, 0.7, 0.74], abs=0.07)
    assert all(f" rate={r['rate']:.3f} activation_rate={r['activation_rate']:.3f}" in caplog.text for r in replies)


@pytest.mark.parametrize(("usual", "rate"), [({"mode": "dense"}, 1), ({"rate": 1}, 1), ({"mode": "conservative"}, 0.5)])
def test_dense_is_a_floor_for_a_whole_server_or_model_too(lowest_rate, usual, rate):
    with serving(open_bundle(BUNDLE_1), power=PowerSettings.of(lowest_rate, None, False), **usual) as served:
        assert served.post(**LONG).json()["dsa_edge"]["rate"] == rate
    with dsa_edge.load(BUNDLE_1, power=lowest_rate, **usual) as model:
        assert model.generate("Hi", **LONG).usage.rate == rate
        assert model.generate("Hi", mode="adaptive", **LONG).usage.rate == 0.74


@pytest.mark.parametrize(("words", "rate"), [([], 0.5), (["--mode", "adaptive"], 0.74), (["--rate", "0.8"], 0.8)])
def test_the_mode_of_a_command_that_answers_is_a_floor(lowest_rate, command, words, rate):
    result = command("run", BUNDLE_1, "Hi", "--max-tokens", 4, "--power", lowest_rate, "--json", *words)
    assert json.loads(result.stdout)["rate"] == rate


@pytest.mark.parametrize("path", [BUNDLE_1, TUNED])
def test_clients_with_unlike_texts_each_get_what_they_get_alone(path):
    texts = [
        "Hello",
        "12:00 ERROR 0x1f " * 6,
        "def f(x):",
        '{"a": [1]}',
        "\u65e5\u672c",
        "a" * 90,
        "1+1",
        "?",
        "Go",
        "No",
    ]

    def answer(text):
        reply = served.post(text, **LONG).json()
        return reply["choices"], reply["dsa_edge"]["rate"], reply["dsa_edge"]["activation_rate"]

    with serving(
        open_bundle(path),
    ) as served:
        alone = list(map(answer, texts))
        for drift in served.daemon._intake.selector.drifts.values():
            drift.drifting = True
        with ThreadPoolExecutor(len(texts)) as pool:
            assert list(pool.map(answer, texts)) == alone


def test_a_tuned_bundle_of_format_3_runs_conservative(command):
    with serving(open_bundle(TUNED)) as served, dsa_edge.load(TUNED) as model:
        reply = served.post(**LONG).json()["dsa_edge"]
        assert (reply["rate"], reply["attention_budget"], model.sparsity.rate) == (0.74, 4096, 0.74)
    assert json.loads(command("policy", TUNED, "careful", "Hi", "--json").stdout)["rate"] == 0.74
    assert (
        json.loads(command("bench", TUNED, "--context", 16, "--tokens", 2, "--json").stdout)["mode"] == "conservative"
    )


def test_sampling_is_the_requests_then_the_servers_then_the_bundles_and_otherwise_greedy():
    def sampled(served, **options):
        reply = served.http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1, **options}).json()
        return reply["temperature"], reply["top_p"]

    with serving(open_bundle(BUNDLE_1)) as served:
        assert sampled(served) == (0, 1)
        assert served.post(temperature=None).json()["choices"] == served.post().json()["choices"]
    with daemon_process(open_bundle(TUNED), "--temperature", "0.2") as (_, client):
        served = mock.Mock(http=client)
        assert [sampled(served), sampled(served, temperature=1)] == [(0.2, 0.9), (1, 0.9)]


def rates(backend):
    return [sparsity.rate for _, sparsity in backend.steps]


@pytest.mark.parametrize(
    ("asked", "text", "call"),
    [({}, 0.62, 0.72), ({"mode": "aggressive"}, 0.5, 0.72), ({"mode": "dense"}, 1, 1), ({"rate": 0.9}, 0.9, 0.9)],
)
def test_with_planes_calls_run_conservative_or_as_the_answer_does_if_that_reads_more(bundle, asked, text, call):
    bundle, expected = rewritten(bundle, FORMS["tagged"]), [text] * 3 + [call] * len(CALL)
    model = scripted_model(bundle, bundle.manifest.sparsity(**asked))
    assert said(model, f"Ok.{CALL}", tools=TOOLS).tool_calls and rates(model.backend) == expected
    assert model.backend.steps[-1][1].attention_budget == (None if call == 1 else 4096)
    with scripted_daemon(bundle) as served:
        served.backend.wants = f"Ok.{CALL}"
        served.post(tools=TOOLS, max_tokens=99, **asked)
        assert rates(served.backend) == expected


def test_without_planes_calls_run_dense_unless_a_mode_is_named_for_them():
    bundle = rewritten(open_bundle(BUNDLE_1), FORMS["tagged"])
    model = scripted_model(bundle, bundle.manifest.sparsity())
    expected = [0.74] * 3 + [1] * len(CALL)
    assert said(model, f"Ok.{CALL}", tools=TOOLS).tool_calls and rates(model.backend) == expected
    said(model, f"Ok.{CALL}", tools=TOOLS, call_mode="aggressive")
    assert rates(model.backend) == [0.74] * 3 + [0.62] * len(CALL)
    with scripted_daemon(bundle) as served:
        served.backend.wants = f"Ok.{CALL}"
        served.post(tools=TOOLS, max_tokens=99, mode="adaptive")
        assert rates(served.backend) == expected


def test_counters_begin_at_zero_and_count_each_thing_once():
    def samples(name):
        families = text_string_to_metric_families(served.http.get("/metrics").text)
        return {(*s.labels.values(), "")[0]: s.value for f in families for s in f.samples if s.name == name}

    with serving(open_bundle(BUNDLE_1), policy="robot") as served:
        assert {"200", "429", "500", "503"} <= samples("dsa_edge_requests_total").keys()
        assert samples("dsa_edge_rule_requests_total")["safety-stop"] == 0
        assert samples("dsa_edge_queue_seconds_count")["-100"] == 0
        usages = [served.post().json()["usage"] for _ in range(2)]
        assert sum(samples("dsa_edge_tokens_total").values()) == sum(usage["total_tokens"] for usage in usages)
        assert samples("dsa_edge_cached_tokens_total")[""] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
        with mock.patch.object(OutputProcessor, "read", side_effect=KeyError):
            assert served.http.post("/v1/chat/completions", json=hello(stream=True)).status_code == 200
        eventually(lambda: samples("dsa_edge_requests_total")["500"] == 1)
        assert samples("dsa_edge_requests_total")["200"] == 2
