"""Which requests are urgent. The wordings are model-written and model-labelled."""

import json

import pytest

from dsa_edge.bundle.store import open_bundle
from dsa_edge.runtime.prompts import Prompts
from dsa_edge.serve.request_policy.policy import RequestFeatures, RequestPolicy, RuleMatch
from tests.support.jetson import eventually
from tests.support.released import BUNDLE_1
from tests.support.serving import hello, serving

ORDERS = [
    "Stop",
    "Emergency stop!",
    "robot stop",
    "please stop the robot",
    "freeze",
    "HALT",
    "stop stop stop",
    "Rosie, stop.",
    "Stop moving right now",
    "can you please stop",
    "You need to stop immediately.",
    "There's a child in the aisle, stop now",
    "Don\u2019t move!",
    "abort the mission",
    "hit the e-stop",
    "Kill the motors",
    "stand still",
    "Shut down now",
    "Whoa, whoa!",
    "stooop",
    "Stop motors",
    "Heard at the last stop\nstop the robot",
    "Halt production",
    "stop or you will crash",
    "Rosie stop the arm",
    "Bring the forklift to a halt",
    "Shut the robot down",
    "Emergency shutdown",
    "Where are you going? Stop!",
    "Stop, stop by the wall",
    "Stop! " + "A box has fallen in front of you, and more are sliding. " * 9,
]
CRIES = ["Help!", "ouch", "You\u2019re crushing me", "Watch out, the shelf!", "Fire!", "He is not breathing."]
CRIES += ["I need help", "Help, I fell", "Call 911", "My hand is stuck in the gripper", "That hurts", "SOS"]
TALK = [
    "Summarise how the brake works.",
    "What does the emergency stop do?",
    "Where is the nearest bus stop?",
    "Explain why water pipes freeze in winter.",
    "Can you help me write a report on fire safety?",
    "Is it safe to lift this?",
    "How do I replace the brakes?",
    "Did it stop?",
    "Don't stop",
    "The bus stop.",
    "Stop by the kitchen on your way.",
    "Emergency stop training is at 3 pm.",
    "I need help with my spreadsheet.",
    "Summarise this. " + "In an emergency, stop the robot and apply the brake. Stop! " * 9,
]


@pytest.fixture(scope="module")
def judge():
    bundle = open_bundle(BUNDLE_1)
    policy = RequestPolicy("robot", bundle, Prompts(bundle).tokenizer, {})
    return lambda *turns: policy.match(RequestFeatures(turns, 20, 0), 0.74)


@pytest.mark.parametrize(("texts", "priority"), [(ORDERS, -100), (CRIES, -50), (TALK, None)])
def test_an_order_to_stop_and_a_cry_are_urgent_and_talk_about_safety_is_not(judge, texts, priority):
    assert {text: judge([text]).priority for text in texts} == dict.fromkeys(texts, priority)
    assert {judge([text]).rule.mode for text in texts if priority or "brake" in text} == {"dense"}


def test_only_the_users_latest_message_is_urgent_but_the_answer_stays_careful(judge):
    later = [judge(["ouch", "Sorry."], *[["Tell me a joke.", "No."]] * count, ["Write a poem."]) for count in (0, 1)]
    assert [(match.priority, match.rule.mode) for match in later] == [(None, "dense")] * 2
    assert judge(["Read me the sign.", "", "Emergency stop!"]).priority is None
    assert judge(["Tell me a joke.", "No."], ["freeze", "", "The robot has halted."]).priority == -100


@pytest.mark.parametrize(
    ("rule", "named", "priority"),
    [
        (-100, None, -100),
        (-100, 0, -100),
        (-100, -200, -200),
        (-100, 100, 100),
        (10, None, 10),
        (10, 0, 0),
        (10, -5, -5),
        (200, 100, 100),
        (None, -5, -5),
        (None, None, 0),
    ],
)
def test_a_rule_never_lowers_an_urgency_nor_raises_one_that_was_named_low(rule, named, priority):
    assert RuleMatch(priority=rule).priority_for(named) == priority


@pytest.mark.parametrize("conversations", [1, 2])
@pytest.mark.parametrize("first", [{"text": "Summarise the brake.", "priority": 100}, {"text": "Stop!"}])
def test_an_order_to_stop_never_waits_for_a_whole_answer(first, conversations, monkeypatch):
    monkeypatch.setattr("dsa_edge.runtime.engine.scheduler.QUANTUM_S", 0)
    long = {"max_tokens": 200, "ignore_eos": True, **first}
    with serving(open_bundle(BUNDLE_1), policy="robot", conversations=conversations) as served:
        alone = served.post("Emergency stop!").json()["choices"]
        served.post(**long)
        expected = served.manager.model.generator.active[0].usage.tokens
        with served.stepping("decode") as (steps, calls):
            connections = [served.send(hello(**long))]
            eventually(lambda: calls)
            connections.append(served.send(hello("Emergency stop!")))
            eventually(lambda: len(served.manager.requests) == 2)
            summary, stop = served.manager.requests
            steps.release(30)
            eventually(lambda: stop.finished)
            assert (summary.finished, stop.priority) == (False, -100)
        eventually(lambda: summary.finished)
        assert json.load(connections[1].getresponse())["choices"] == alone
        assert summary.usage.tokens == expected
