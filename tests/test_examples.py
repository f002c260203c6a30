import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.encoder import save_encoder_model
from tests.support.jetson import eventually
from tests.support.released import BUNDLE_1
from tests.support.scripted import FORMS, rewritten, scripted_daemon

EXAMPLES = Path(__file__).parent.parent / "examples"
ENVIRONMENT = os.environ | {"DSA_EDGE_API_KEY": "key", "NO_PROXY": "*", "no_proxy": "*"}


@pytest.fixture(scope="module")
def served(bundle, tmp_path_factory):
    embedder = tmp_path_factory.mktemp("embedder")
    save_encoder_model(embedder)
    shutil.copy(BUNDLE_1 / "tokenizer.json", embedder)
    with scripted_daemon(rewritten(bundle, FORMS["unwrapped"]), api_key="key", embedder=embedder) as running:
        yield running


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    if not (Path("/usr/include/nlohmann").is_dir() and shutil.which("curl-config")) and not os.environ.get("CI"):
        pytest.skip("needs libcurl and nlohmann-json")
    program = tmp_path_factory.mktemp("client") / "client"
    subprocess.run(
        ["g++", "-std=c++17", "-Wall", "-Werror", EXAMPLES / "client.cpp", "-lcurl", "-o", program], check=True
    )
    return program


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, timeout=60, **{"env": ENVIRONMENT} | options)


def test_the_voice_agent_acts_and_speaks_by_sentences(served, monkeypatch):
    backend = served.backend
    prefill = backend.prompt_logits
    replies = iter(['[TOOL_CALLS]drive[ARGS]{"place": "dock"}', "I am at bay 1.5 now. Anything else?", "Bye"])

    def next_reply(span):
        backend.wants = next(replies)
        return prefill(span)

    monkeypatch.setattr(backend, "prompt_logits", next_reply)
    result = run(sys.executable, EXAMPLES / "voice_agent.py", served.url, input="Go to the dock.\n\nNo.\n")
    assert result.stdout.splitlines() == ["I am at bay 1.5 now.", "Anything else?", "Bye"], result.stderr
    assert "<|s|>tool\nArrived at the dock.<|e|>" in backend.prompt


def test_the_manuals_nearest_passages_reach_the_model(served, tmp_path):
    passages = ["111 222", "Charge the battery.", "### ###", "ZZZ XXX", "(((((", "=====", "99999"]
    (tmp_path / "manual.txt").write_text("\n\n".join(passages))
    served.backend.wants = "At night."
    result = run(sys.executable, EXAMPLES / "ask_manual.py", tmp_path / "manual.txt", "Charge the battery?", served.url)
    assert result.stdout == "At night.\n", result.stderr
    assert "Charge the battery.\n\nAnswer from" in served.backend.prompt
    assert sum(passage in served.backend.prompt for passage in passages) == 3


def test_the_cpp_client_streams_and_reports_a_refusal(served, client):
    served.backend.wants = 'Say "é"\n\nand 箱.'
    result = run(client, 'A "b"\n', served.url)
    assert (result.returncode, result.stdout) == (0, 'Say "é"\n\nand 箱.\n')
    assert 'A "b"\n<|e|>' in served.backend.prompt
    result = run(client, "x" * 5000, served.url)
    assert result.returncode == 1
    assert "the context holds" in result.stderr


def test_the_cpp_client_cancels_its_answer(served, client):
    served.backend.wants = "A" * 500
    with served.stepping("decode") as (steps, _):
        with subprocess.Popen([client, "Hi", served.url], stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
            steps.release(3)
            assert process.stdout.read(2) == b"AA"
            [request] = served.manager.requests
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        eventually(lambda: request.cancelled)
    eventually(lambda: request.finished)
    assert len(request.usage.tokens) < 10
