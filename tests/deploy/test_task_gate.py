import json

import pytest

from dsa_edge.deploy.bundles import identify
from dsa_edge.deploy.task_gate import TaskGate
from dsa_edge.errors import DsaEdgeError
from dsa_edge.runtime.client import DaemonClient
from dsa_edge.runtime.model import load
from tests.support.released import BUNDLE_1
from tests.support.scripted import FORMS, TOOLS, rewritten, scripted_daemon
from tests.support.seeing import picture
from tests.support.serving import serving

RIGHT = {"prompt": "Italy?", "expected": "Rome"}
WRONG = {"prompt": "France?", "expected": "Paris"}


def task_file(folder, *tasks):
    path = folder / "tasks.jsonl"
    path.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return path


def test_a_model_that_misses_too_many_tasks_is_rolled_back(installed, deploy, tmp_path):
    before = installed.running
    tasks = task_file(tmp_path, *[RIGHT] * 7, *[WRONG] * 3)
    steps = deploy("update", BUNDLE_1, "--tasks", tasks, "--min-accuracy", 0.7, "--dry-run").stdout
    assert f"the 10 tasks of {tasks}. If it gets under 70% right" in steps
    for options, lines in (([], "8"), (["--min-accuracy", 0.71], "8, 9, 10")):
        result = deploy("update", BUNDLE_1, "--tasks", tasks, *options)
        assert (result.exit_code, installed.running, installed.boot()) == (1, before, before)
        assert f"tasks.jsonl: {lines}." in result.stderr
    result = deploy("update", BUNDLE_1, "--tasks", tasks, "--min-accuracy", 0.7, "--json")
    assert (json.loads(result.stdout)["accuracy"], installed.boot()[1]) == (0.7, identify(BUNDLE_1))


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ([RIGHT, {"prompt": "Spain?"}], [], "line 2"),
        ([RIGHT | {"image": "absent.png"}], [], "line 1: Cannot read"),
        ([], ["--dry-run"], "is empty"),
        ([RIGHT], ["--min-accuracy", 90], "0<=x<=1"),
        (None, ["--min-accuracy", 0.9], "needs --tasks"),
    ],
)
def test_a_fault_in_the_tasks_stops_nothing(installed, deploy, tmp_path, tasks, options, message):
    file = [] if tasks is None else ["--tasks", task_file(tmp_path, *tasks)]
    result = deploy("update", BUNDLE_1, *file, *options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert installed.calls == []


def test_a_real_daemon_gets_each_tasks_tools_and_schema(bundle, tmp_path):
    def accuracy(wants, *tasks):
        served.backend.wants = wants
        return TaskGate.read(task_file(tmp_path, *tasks), 0).check(DaemonClient(*served.address, "key"), 60)

    asked = {"messages": [{"role": "user", "content": "Test it."}], "tools": TOOLS, "max_tokens": 99}
    numbers = [{"prompt": "Count.", "schema": {"enum": [4, 55]}, "expected": number} for number in (4, 55)]
    with scripted_daemon(rewritten(bundle, FORMS["unwrapped"]), api_key="key") as served:
        calls = [asked | {"expected_calls": expected} for expected in ([{"name": "lamp_test"}], [], [])]
        assert accuracy("[TOOL_CALLS]lamp_test[ARGS]{}", *calls) == 1 / 3
        assert accuracy("Five", *numbers) == 0.5
        with pytest.raises(DsaEdgeError, match=r"line 2: .* status 400: The prompt"):
            accuracy("Rome", RIGHT, RIGHT | {"prompt": "x" * 5000})


def test_a_real_daemon_sees_a_tasks_image_as_eval_does(seeing, tmp_path):
    schema = {"type": "string", "pattern": "^[a-z]{12}$"}
    tasks = []
    with load(seeing.path, backend="onnxruntime") as model:
        for seed in range(2):
            picture(90, 60, seed).save(tmp_path / f"{seed}.png")
            answer = model.generate("What?", images=tmp_path / f"{seed}.png", schema=schema).parsed
            tasks.append({"prompt": "What?", "image": f"{seed}.png", "schema": schema, "expected": answer})
    swapped = tasks[0] | {"image": "1.png"}
    with serving(seeing) as served:
        gate = TaskGate.read(task_file(tmp_path, *tasks, swapped), 0)
        assert gate.check(DaemonClient(*served.address, None), 60) == 2 / 3
