import json

import pytest

import dsa_edge
from dsa_edge.evaluate.tasks import Task, read_tasks, score_tasks
from dsa_edge.runtime.prompts import Prompts
from tests.support.scripted import FORMS, rewritten, scripted_model


@pytest.mark.parametrize(
    ("expected", "match", "answer", "right"),
    [
        ("Rome", "contains", "It is ROME.", True),
        ("Rome", "contains", "Ask Romeo.", False),
        (["New  York", "NYC"], "contains", "in new\nyork", True),
        (4, "contains", "2 + 2 = 4.", True),
        (4, "contains", "42, -4, 4.5 or 1.4", False),
        ("C++", "contains", "Use C++17", True),
        ("罗马", "contains", "首都是罗马市", True),
        ("yes", "exact", " Yes.\n", True),
        ("yes", "exact", "yes and no", False),
    ],
)
def test_matching(expected, match, answer, right):
    assert Task(prompt="?", expected=expected, match=match).accepts(answer) == right


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (
            "no",
            [
                "No.",
                "no",
                "**No**, it is clear.",
                "No there isn't.",
                "The answer is no.",
                "No\nAll is clear",
                "No - clear",
            ],
            ["Yes, there is no danger.", "I have no idea.", "No idea.", "Yes and no.", "Yes, a no-go area.", "Nobody."],
        ),
        ("yes", ["Yes, there is no danger.", "No doubt: yes.", "Yes it is"], ["No. I cannot say yes.", "Yes or no?"]),
        ("true", ["True.", "That is not false."], ["That is not true.", "False. The opposite is true."]),
        (
            "Rome",
            ["Rome, not Milan.", "Not Milan but Rome."],
            ["It is not Rome.", "Is it Rome? No, Milan.", "It isn't in Rome, but in Milan."],
        ),
        (
            4,
            ["4", "3 + 1 = 4", "First 7, then it is **4**.", "4, not 5.", "She had 5, so 4 are left.", "4.0", "是4个"],
            ["3 + 4 = 7", "1, 2, 3, 4, 5", "3 or 4", "4 or 5", "Not 4.", "2 + 2 = 4. Add 1 to get 5.", "4 + 4", "B4"],
        ),
        (
            "No.",
            ["No, it isn't", 'My answer is "no" given the picture.', "No. 5 people are in it."],
            ["Aisle No. 5 is on fire.", "There is no **safe** path.", "It has no (visible) damage.", "I can't say no."],
        ),
        ("yes", ['Yes, there is no "danger".', "Yes, in aisle no. 5."], ["I can't say yes.", "I can't say no."]),
        ("true", ["**True**"], ["It is not **true**.", "That cannot be true.", "It is not always true."]),
        ("left", ["Turn *left*."], ["Do not turn left.", "Left or right?", "Left is wrong.", "Neither left nor up."]),
        ("A", ["A", "The answer is (A).", "A. B is wrong."], ["B, a good one.", "A cat is in C.", "A or B", "Not A."]),
        (
            4,
            ["Four.", "The answer is 4. They have 2 cars.", "That one has 4."],
            ["More than 4.", "It is not **4**.", "Five people are in aisle 4.", "\u22124", "It is 3 or it is 4."],
        ),
        (4, ["#### 4\nIt took 2 steps."], ["The answer is 5. (4 are dogs.)", "The answer is 4. No, it's 5."]),
        (3, ["3kg", "1. Add 1 and 2.\n2. That is 3."], ["1. Apples 2. Pears 3. Figs", "3rd", "3k", "Is it 3?"]),
        (0.5, ["0.50", "It is .5"], ["0.55", "5", "50"]),
        ("4 kg", ["1 kg + 3 kg = 4 kg"], ["4 kg + 3 kg = 7 kg"]),
        (-1000, ["It is -1,000.", "\u22121000.0"], ["1000", "2000-1000", "-1,000,000"]),
        (["1", "one"], ["One.", "There is one person."], ["Two people, one with a hat.", "Twenty-one"]),
    ],
)
def test_an_answer_that_only_passes_by_the_expected_one_is_wrong(expected, right, wrong):
    task = Task(prompt="?", expected=expected)
    assert [answer for answer in right + wrong if task.accepts(answer)] == right


@pytest.mark.parametrize(
    ("prompt", "expected", "right", "wrong"),
    [
        ("Add 53 and 31.", 84, "84 is the sum of 53 and 31.", "It is near 84. The sum is 53."),
        ("What is 8 - 4?", 4, "8 - 4 = 4", "8 - 4 = 8"),
        ("What is 8 minus 4?", 4, "8 minus 4 is 4.", "What is 8 minus 4?"),
        ("Are there any people?", "no", "No people are here.", "Yes, but no people are hurt."),
        ("Is there danger?", "no", "There is no danger.", "There is no exit."),
        ("Order 582 has 6 cups. How many?", 6, "Order 582 has 6 cups.", "It has 6 cups. So, 582."),
    ],
)
def test_an_answer_is_read_in_the_light_of_its_question(prompt, expected, right, wrong):
    task = Task(messages=[{"role": "user", "content": prompt}], expected=expected)
    assert task.accepts(right) and not task.accepts(wrong)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"prompt": "Hi", "answer": "x"}, "answer: Extra inputs"),
        ({"messages": [{"role": "User", "content": "Hi"}], "expected": "x"}, "role: Input should be 'system'"),
        ({"prompt": "Hi", "expected": {"to": 1}}, "needs a schema"),
        ({"prompt": "Hi", "schema": {"type": "array"}, "expected": [1, 2]}, "an array inside it"),
        ({"prompt": "Hi", "schema": {"type": "colour"}, "expected": "x"}, "colour"),
        ({"expected": "x"}, "either prompt or messages"),
        ({"prompt": "Hi", "expected": " "}, "at least 1 character"),
        ({"prompt": "", "expected": "x"}, "prompt is empty"),
        ({"prompt": "x" * 700, "expected": "x"}, "context holds 640"),
    ],
)
def test_a_bad_line_is_named(bundle, tmp_path, line, message):
    (tmp_path / "tasks").write_text(f'{{"prompt": "Hi", "expected": "x"}}\n\n{json.dumps(line)}\n')
    with pytest.raises(dsa_edge.DsaEdgeError, match=f"line 3: .*{message}"):
        read_tasks(tmp_path / "tasks", Prompts(bundle))


@pytest.mark.parametrize(
    ("expected", "match", "right", "wrong"),
    [
        ({"to": "dock"}, "contains", '{"why": "Low.", "to": "Dock"}', '{"to": "hall", "why": "dock"}'),
        ({"to": "dock"}, "exact", '{"to": "dock"}', '{"why": "Low.", "to": "dock"}'),
        ({"to": "dock"}, "contains", '{"to": "dock"}', '{"to": "dock", "why": "Lo'),
        ({"at": {"x": 1}}, "contains", '{"at": {"x": 1.0, "y": 2}}', '{"at": {"x": true}}'),
        ([{"n": 1}, {"n": 2}], "contains", '{"n": 2}', '{"n": "2"}'),
        ([[1, 2]], "contains", "[1, 2]", "[1, 2, 3]"),
        (False, "contains", "false", "0"),
        ("Zoë", "exact", '"Zo\\u00eb"', '"Zoe"'),
        (4, "exact", "4", "44"),
    ],
)
def test_an_answer_to_a_schema_is_compared_as_json(expected, match, right, wrong):
    task = Task(prompt="Where?", schema={}, expected=expected, match=match)
    assert task.accepts(right) and not task.accepts(wrong)


def test_a_withheld_call_is_a_miss(bundle):
    model = scripted_model(rewritten(bundle, FORMS["tagged"]))
    model.backend.wants = '<tool_call>{"name": "go", "arguments": {"to": 13}}</tool_call>'
    tools = [{"name": "go", "parameters": {"properties": {"to": {"not": {"const": 13}}}}}]
    score = score_tasks(model, {1: Task(prompt="Stay.", tools=tools, expected_calls=[])}, model.sparsity, "")
    assert score.correct == 0 and "withheld" in score.misses[0].answer


def test_each_mode_is_scored(command, bundle, tmp_path):
    model = dsa_edge.load(bundle.path, backend="onnxruntime", mode="dense")
    answers = ((name, model.generate(name, max_tokens=12)) for name in (f"{n} rivers" * n for n in range(1, 30)))
    question, answer = next(pair for pair in answers if pair[1].strip())  # a random model may write only spaces
    lines = [
        {
            "messages": [{"role": "user", "content": question}],
            "expected": answer,
            "match": "exact",
            "max_tokens": 12,
        },
        {"id": 9, "prompt": "Hi", "expected": "Constantinople", "max_tokens": 4},
    ]
    (tmp_path / "tasks").write_text("\n".join(map(json.dumps, lines)), "utf-8-sig", newline="\r\n")
    words = ("eval", bundle.path, "--tasks", tmp_path / "tasks", "--backend", "onnxruntime")
    modes = json.loads(command(*words, "--json").stdout)["modes"]
    assert list(modes) == list(bundle.manifest.modes)
    assert (modes["dense"]["accuracy"], [(m["line"], m["id"]) for m in modes["dense"]["misses"]]) == (0.5, [(2, "9")])
    assert modes["aggressive"]["activation_rate"] < modes["conservative"]["activation_rate"] < 1
    only = command(*words, "--mode", "dense").stdout
    assert "1 of 2" in only and "adaptive" not in only
