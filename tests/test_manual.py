"""The manual's examples, each taken as far as it cheaply can be.

A block that is not for dsa-edge itself says so after its language, as in ```yaml other. Only its syntax is checked.
"""

import json
import re
from pathlib import Path

import click
import pytest

import dsa_edge
from dsa_edge.backends.tensorrt.library import AbsentError
from dsa_edge.bundle.store import open_bundle
from dsa_edge.evaluate.tasks import Task
from dsa_edge.export.recipe import load_recipe
from dsa_edge.files import REQUEST_POLICIES, read_yaml, shipped_names
from dsa_edge.power.dvfs.policy import load_policy
from dsa_edge.power.hardware.boards import Board, find_board
from dsa_edge.runtime.template import Chat
from dsa_edge.serve.protocol.requests import ChatRequest, CompletionRequest
from dsa_edge.serve.request_policy.rules import RulesFile
from tests.support.manual import MANUAL, ROOT, anchors, command_lines, examples, is_placeholder, local_links, parse
from tests.support.released import BUNDLE_1
from tests.support.seeing import picture
from tests.support.serving import serving

SHELLS = ("sh", "bash", "shell", "console", "")
COMMANDS = [(found, words) for found in examples(*SHELLS, "inline") for words in command_lines(found.text)]
CONTEXT = 256


@pytest.fixture(scope="module")
def served():
    with serving(open_bundle(BUNDLE_1), context=CONTEXT) as running:
        yield running


def one_accepts(readers, value):
    """A block does not say what kind of file it is, so any reader may take it."""
    faults = []
    for read in readers:
        try:
            return read(value)
        except (dsa_edge.DsaEdgeError, ValueError, TypeError) as error:
            faults.append(str(error))
    pytest.fail("No reader takes it:\n" + "\n".join(faults))


def load_rules(path):
    file = RulesFile(path)
    for index, rule in enumerate(file.rules.rules):
        assert set(rule.when.intent) <= set(file.rules.intents)
        for at in range(len(rule.when.patterns)):
            file.pattern(index, at)


def load_board(path):
    Board.model_validate({"name": "example", **read_yaml(Path(path))})


@pytest.mark.parametrize("example", list(examples("yaml", "yaml other")), ids=str)
def test_yaml_loads(example, tmp_path):
    (path := tmp_path / "example.yaml").write_text(example.text, encoding="utf-8")
    assert read_yaml(path)
    if example.language == "yaml":
        one_accepts([load_rules, load_recipe, load_policy, load_board], str(path))


@pytest.mark.parametrize("example", list(examples("json", "jsonl", "json other")), ids=str)
def test_json_parses_and_inputs_and_replies_have_the_real_keys(example, served):
    text = example.text.strip()
    text, values = f"{{{text}}}" if text.startswith('"') else text, []  # a few keys out of a larger object
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        text = text[end:].lstrip()
        values.append(value)
    for value in values if example.language != "json other" else ():
        if "dsa_edge" in value:
            assert set(value["dsa_edge"]) <= set(served.post().json()["dsa_edge"])
        elif "messages" in value or "prompt" in value:
            kinds = [Task] if "expected" in value else [Chat, ChatRequest, CompletionRequest]
            one_accepts([kind.model_validate_json for kind in kinds], json.dumps(value))


@pytest.mark.parametrize("page", sorted({example.page for example in examples("python", "python other")}))
def test_python_runs_on_a_tiny_bundle(page, served, board, tmp_path, monkeypatch, request):
    """A page's blocks share their variables. Any bundle is a tiny one, and any server is the test's own."""
    real, models, variables = dsa_edge.load, [], {}

    def load(name, **options):
        path = request.getfixturevalue("seeing").path if name == "smolvlm" else BUNDLE_1
        models.append(real(path, **options | {"backend": "onnxruntime", "context": None, "profile": None}))
        return models[-1]

    monkeypatch.setattr(dsa_edge, "load", load)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smol").symlink_to(BUNDLE_1)
    picture(64, 48).save("frame.jpg")
    try:
        for example in (found for found in examples("python", "python other") if found.page == page):
            code = compile(re.sub(r"https?://[^/\"'\s]+", served.url, example.text), str(example), "exec")
            if example.language == "python":
                exec(code, variables)
    except AbsentError as error:
        pytest.skip(str(error))
    finally:
        for model in models:
            model.close()


@pytest.mark.parametrize(("example", "words"), COMMANDS, ids=[str(example) for example, _ in COMMANDS])
def test_a_command_line_parses_and_names_what_exists(example, words):
    values = parse(words, whole=example.language != "inline")
    readers = {"power": load_policy, "recipe": load_recipe}
    readers["policy"] = load_policy if words[0] == "power" else shipped_names(REQUEST_POLICIES).index
    if words[0] not in ("export", "quantize", "tune"):  # whose --device is torch's
        readers["device"] = find_board
    for name, read in readers.items():
        value = values.get(name)
        if isinstance(value, str) and value != "auto" and not is_placeholder(value) and ".yaml" not in value:
            read(value)


def test_the_benchmarks_that_are_named_exist():
    current = "\n".join(found.text for found in examples(*SHELLS, "inline") if not found.page.startswith("tests/"))
    named = set(re.findall(r"benchmarks[/.](\w+)", current))
    assert named and [name for name in named if not (ROOT / f"benchmarks/{name}.py").is_file()] == []


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in local_links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_pages_and_benchmarks_that_shipped_files_name_exist():
    folders = ("dsa_edge", "devices", "export", "plugins", "power")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    text = "\n".join(path.read_text(errors="replace") for path in files if path.suffix != ".pyc")
    named = set(re.findall(r"docs/[\w-]+\.md|benchmarks/\w+\.\w+", text))
    assert "docs/power.md" in named
    assert [name for name in named if not (ROOT / name).is_file()] == []


def test_command_lines_are_found_wherever_a_shell_would_run_them():
    script = "sudo ~/venv/bin/dsa-edge run b \\\n 'a b' [--json] # why\nA=1 dsa-edge doctor && dsa-edge build b > log\n"
    assert list(command_lines(script + "usermod -aG dsa-edge me")) == [
        ["run", "b", "a b", "--json"],
        ["doctor"],
        ["build", "b"],
    ]
    assert len(COMMANDS) > 20 and all(list(examples(language)) for language in ("yaml", "json", "python"))


@pytest.mark.parametrize("line", ["walk B", "run B", "run B hi --fast", "run B hi --mode dense|fast", "profile show B"])
def test_a_wrong_command_line_would_be_caught(line):
    with pytest.raises(click.UsageError):
        parse(line.split(), whole=True)
