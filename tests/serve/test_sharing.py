"""Clients that share the daemon: priorities, cached conversations and batches."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.jetson import eventually
from tests.support.serving import serving

ENDLESS = {"logit_bias": {"257": -100}}  # it bans the token that ends an answer


def metrics_of(served):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    return {(s.name.removeprefix("dsa_edge_"), *s.labels.values()): s.value for f in families for s in f.samples}


def states(served):
    return [(one["state"], one["priority"]) for one in served.http.get("/status").json()["requests"]]


def post_in_turn(served, pool, *bodies):
    """Each is sent once the one before it has its place."""
    futures = []
    for body in bodies:
        before = {*served.manager.requests}
        futures.append(pool.submit(served.post, **body))
        eventually(lambda before=before: {*served.manager.requests} - before or futures[-1].done())
    return futures


def test_an_urgent_request_preempts_and_takes_the_place_of_a_lesser_one_in_a_full_queue(bundle):
    with serving(bundle, queue=2) as served, ThreadPoolExecutor(8) as pool:
        alone = served.post(**ENDLESS).json()["choices"]
        with served.stepping("decode") as (steps, calls):
            [first] = post_in_turn(served, pool, ENDLESS)
            eventually(lambda: calls)
            lesser = post_in_turn(served, pool, {"priority": 3}, {"priority": 5}, {"priority": 5})
            [urgent] = post_in_turn(served, pool, ENDLESS | {"priority": -1})
            steps.release()
            eventually(lambda: states(served) == [("decode", -1), ("preempted", 0), ("waiting", 3)])
        assert [future.result().status_code for future in (urgent, *lesser)] == [200, 200, 429, 429]
        assert first.result().json()["choices"] == alone
        found = metrics_of(served)
    assert found["preemptions_total",] == found["queue_seconds_count", "-1"] == found["queue_seconds_count", "3"] == 1


def test_robot_makes_a_stop_urgent_and_the_waits_are_counted_by_priority(bundle):
    with serving(bundle, policy="robot") as served:
        served.chat("Stop!")
        served.chat("There is smoke!", extra_body={"priority": 7})
        served.chat("Tell me a joke.", extra_body={"priority": 3})
        counts = {key[1]: count for key, count in metrics_of(served).items() if key[0] == "queue_seconds_count"}
        assert {priority: count for priority, count in counts.items() if count} == {"-100": 1, "7": 1, "3": 1}


def test_a_stranger_leaves_a_conversation_cached(bundle):
    with serving(bundle) as served:
        usages = [served.chat(text).usage for text in ("A long story. " * 20, "Hi", "Bye", "A long story. " * 20)]
        cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
        assert cached[-1] == usages[-1].prompt_tokens - 1
        assert metrics_of(served)["cache_hit_rate",] == sum(cached) / sum(usage.prompt_tokens for usage in usages)


def test_a_batch_keeps_each_rows_floor_and_shares_out_its_joules(bundle, board, tmp_path):
    rule = {"name": "exact", "when": {"patterns": ["sum"]}, "rate_floor": "dense"}
    (tmp_path / "rules.yaml").write_text(json.dumps({"rules": [rule]}))
    settings = {"parallel": 2, "policy": str(tmp_path / "rules.yaml"), "mode": "aggressive"}
    with serving(bundle, **settings) as served, ThreadPoolExecutor(2) as pool:
        with served.stepping("prefill"):
            bodies = [{"messages": [{"role": "user", "content": text}], "max_tokens": 200} for text in ("sum", "joke")]
            futures = post_in_turn(served, pool, *(body | ENDLESS for body in bodies))
        exact, cheap = (future.result().json()["dsa_edge"] for future in futures)
        found = metrics_of(served)
    assert cheap["activation_rate"] < exact["activation_rate"] == 1
    assert found["batch_size_sum",] == 2 * 199 and found["batch_size_count",] <= 201
    assert found["joules_total",] == pytest.approx(exact["joules"] + cheap["joules"]) and cheap["joules"] > 0


@pytest.mark.parametrize(("settings", "warned"), [({}, False), ({"conversations": 1}, True), ({"parallel": 2}, True)])
def test_the_daemon_says_at_start_if_it_has_no_spare_slot(bundle, caplog, settings, warned):
    with caplog.at_level(logging.INFO, "dsa_edge"), serving(bundle, **settings):
        eventually(lambda: "Serving on" in caplog.text)
    assert ("spare" in caplog.text) == warned
