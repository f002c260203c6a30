import json
import math

import numpy as np
import pytest

import dsa_edge
from dsa_edge.watch import judging
from dsa_edge.watch.judging import DaemonAwayError, Question, Reply, ask_model, choice_probabilities, watch
from dsa_edge.watch.sources import Frame
from tests.support.seeing import picture
from tests.support.serving import serving
from tests.support.video import grey, save_video

CPU = "--backend", "onnxruntime"
SCENES = [np.asarray(picture(64, 48, seed)) for seed in range(3)]
STREAM = "rtsp://admin:s3cret@127.0.0.1/live"  # it is refused before it is opened


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return save_video(tmp_path_factory.mktemp("video") / "clip.mp4", [SCENES[index // 10] for index in range(30)])


def lines_of(result):
    assert result.exit_code == 0, result.stderr
    return list(map(json.loads, result.stdout.splitlines()))


def its_level(pixels, *_):
    return Reply(str(pixels.max()), True)


def test_only_a_live_frame_is_skipped_and_a_slow_or_small_change_is_seen():
    spot = grey(12)
    spot[8:16, 8:16] = 40
    scenes = [*map(grey, (0, 3, 6, 9, 12)), spot, spot, grey(40, 32, 32)]
    for arrived, expected in ((0.0, [0, 3, 5, 7]), (None, list(range(8)))):
        frames = [Frame(pixels, index, arrived) for index, pixels in enumerate(scenes)]
        assert [line["time_s"] for line in watch(frames, Question("?"), its_level, 8)] == expected


def test_a_live_watch_outlasts_a_daemons_restart_and_a_file_does_not_lose_frames_to_one(monkeypatch):
    def ask(pixels, *_):
        if pixels.max() == 50:
            raise DaemonAwayError("It is away.")
        return its_level(pixels)

    monkeypatch.setattr(judging, "_RETRY_S", 0)
    live = [Frame(grey(level), 0, 0.0) for level in (0, 50, 50, 100)]
    assert [line["answer"] for line in watch(live, Question("?"), ask, 8)] == ["0", "100"]
    with pytest.raises(DaemonAwayError):
        list(watch([frame._replace(arrived=None) for frame in live], Question("?"), ask, 8))


@pytest.mark.parametrize("space", ["", " "])
def test_a_choice_gets_all_its_spellings_and_nothing_of_a_longer_one(space):
    first = {"No": 0.3, "no": 0.1, "Door": 0.2, "A": 0.25, "None": 0.05}
    spellings = {"Door open": ["Door", " open"], "door open": ["door", " open"], "Ajar": ["A", "jar"], "ajar": ["ajar"]}
    others = {" open": 0.75, "jar": 0.04, "door": 0.004, "ajar": 0.01}

    def ask(options):
        if "guided_choice" not in options:
            return Reply("", False, openings={space + token: math.log(chance) for token, chance in first.items()})
        [text] = options["guided_choice"]
        assert text == space + text.strip()
        head, *rest = spellings[text.strip()]
        tokens = [(space + head, (first | others)[head]), *((token, others[token]) for token in rest)]
        return Reply(text, True, [(token, math.log(chance)) for token, chance in tokens])

    expected = {"no": 0.4, "none": 0.05, "door": 0.05, "door open": 0.153, "ajar": 0.02}
    found = choice_probabilities(ask, list(expected))
    assert found == pytest.approx({choice: mass / sum(expected.values()) for choice, mass in expected.items()})


def test_a_forced_choice_has_the_models_own_logprobs_and_no_stop_token(seeing):
    with dsa_edge.load(seeing.path, backend="onnxruntime", mode="dense") as model:
        ask = ask_model(model, {})
        openings = ask(SCENES[0], "Open?", {"max_tokens": 1, "top_logprobs": 20}).openings
        letter = next(token for token in list(openings)[1:] if len(token) == 1 and token.isprintable())
        reply = ask(SCENES[0], "Open?", {"guided_choice": [letter + "k"], "top_logprobs": 0})
        assert model.usage.encoded_frames == 0
    assert [text for text, _ in reply.tokens] == [letter, "k"]
    assert reply.tokens[0][1] == pytest.approx(openings[letter])


def test_a_bundle_and_a_daemon_judge_a_file_alike(seeing, clip, command):
    words = clip, "--ask", "Is it lit?", "--choices", "on, no", "--mode", "dense", "--image-detail", "low"
    here = lines_of(command("watch", seeing.path, *words, *CPU))
    with serving(seeing, api_key="key") as served:
        assert "401" in command("watch", *words, "--url", served.url).stderr
        there = lines_of(command("watch", *words, "--url", f"{served.url}/v1", "--api-key", "key"))
    assert [line["time_s"] for line in here] == [line["time_s"] for line in there] == [0, 1, 2]
    assert all(line["answer"] == max(line["probabilities"], key=line["probabilities"].get) for line in here)
    ours, theirs = ([line["probabilities"]["on"] for line in lines] for lines in (here, there))
    assert len(set(ours)) == 3
    assert theirs == pytest.approx(ours, abs=0.03)


def test_an_answer_is_text_or_the_schemas_value(seeing, clip, command):
    words = "watch", seeing.path, clip, "--ask", "How many?", "--fps", 0.1, *CPU
    schema = {"properties": {"n": {"const": 3}}, "required": ["n"], "additionalProperties": False, "type": "object"}
    assert lines_of(command(*words, "--schema", json.dumps(schema))) == [{"time_s": 0, "answer": {"n": 3}}]
    assert "Raise --max-tokens" in command(*words, "--schema", json.dumps(schema), "--max-tokens", 2).stderr
    [line] = lines_of(command(*words, "--max-tokens", 2))
    assert isinstance(line["answer"], str)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{stream} {seeing}", "Give BUNDLE and then SOURCE"),
        ("{stream}", "Give BUNDLE and then SOURCE"),
        ("{seeing} {stream} {stream}", "Give BUNDLE and then SOURCE"),
        ("{text} {stream}", "reads text only"),
        ("{seeing} {stream} --choices yes,yes", "different answers"),
        ("{seeing} {stream} --choices yes,no --schema {{}}", "not both"),
        ("a.mp4 --url {stream}", "a daemon's address"),
    ],
)
def test_a_mistake_is_named_and_the_password_is_not(seeing, bundle, command, words, message):
    given = [word.format(stream=STREAM, seeing=seeing.path, text=bundle.path) for word in words.split()]
    result = command("watch", *given, "--ask", "Who?")
    assert result.exit_code != 0
    assert message in result.stderr
    assert "s3cret" not in result.output
