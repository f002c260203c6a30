"""Images in Python and on the command line: files as people save them, gating, and work that is not done again."""

import json
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import dsa_edge
from dsa_edge import DsaEdgeError
from dsa_edge.runtime.images import scaling, selection
from dsa_edge.runtime.images.prompt import Encodings, SettledPrompt, largest_change
from dsa_edge.runtime.options import Options
from dsa_edge.runtime.prompts import Prompts
from tests.support.seeing import TEMPLATE, data_url, deep_png, picture, saved

PHOTO = picture(144, 96)  # six tiles and an overview, of 16 tokens each


@pytest.fixture
def model(seeing):
    with dsa_edge.load(seeing.path, backend="onnxruntime", mode="dense", conversations=2) as model:
        yield model


@pytest.fixture(scope="module")
def shared_model(seeing):
    """For the tests that neither fill its caches nor depend on them."""
    with dsa_edge.load(seeing.path, backend="onnxruntime") as model:
        yield model


def ask(model, images, text="What is it?", **options):
    return model.generate(text, images=images, max_tokens=3, logprobs=1, **options)


def scores(answer):
    return [(step.token, step.logprob) for step in answer.logprobs]


def test_every_form_of_an_image_gives_the_same_answer_and_is_encoded_once(model, tmp_path):
    PHOTO.save(path := tmp_path / "a photo.png")
    answers = [
        ask(model, form) for form in (PHOTO, np.asarray(PHOTO), path, str(path), [saved(PHOTO)], data_url(saved(PHOTO)))
    ]
    part = {"type": "image_url", "image_url": {"url": data_url(saved(PHOTO))}}
    chat = [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}]
    answers.append(ask(model, None, chat))
    assert [scores(answer) for answer in answers] == [scores(answers[0])] * 7
    assert [answer.usage.encoded_frames for answer in answers] == [7, 0, 0, 0, 0, 0, 0]
    assert ask(model, PHOTO, image_detail="low").usage.image_tokens == 16


def test_each_frame_is_encoded_before_the_next_one_is_made(model, shared_model, monkeypatch):
    wanted = scores(ask(shared_model, PHOTO))
    split, encode, encoded, in_time = scaling._split, model.backend.encode, threading.Semaphore(0), []

    def in_step(*arguments):
        for frame in split(*arguments):
            yield frame
            in_time.append(encoded.acquire(timeout=20))

    monkeypatch.setattr(scaling, "_split", in_step)
    monkeypatch.setattr(model.backend, "encode", lambda frame: encoded.release() or encode(frame))
    assert scores(ask(model, PHOTO, mode=shared_model.manifest.default_mode)) == wanted
    assert in_time[:6] == [True] * 6


def test_a_file_whose_scaling_failed_midway_is_scaled_again(model, monkeypatch):
    split = scaling._split

    def failing(*arguments):
        yield next(split(*arguments))
        raise MemoryError("no room for a tile")

    with monkeypatch.context() as patched, pytest.raises(Exception, match="no room for a tile"):
        patched.setattr(scaling, "_split", failing)
        ask(model, [saved(PHOTO)])
    assert ask(model, [saved(PHOTO)]).usage.encoded_frames == 6


def test_an_array_is_split_once_unless_it_has_changed_in_place(model, monkeypatch):
    splits, split = [], scaling._split
    monkeypatch.setattr(scaling, "_split", lambda *arguments: splits.append(1) or split(*arguments))
    frame = np.array(PHOTO)
    first = scores(ask(model, frame))
    assert scores(ask(model, frame)) == scores(ask(model, PHOTO)) == first
    assert len(splits) == 1
    frame[:40, :40] = 255 - frame[:40, :40]
    assert scores(ask(model, frame)) != first
    assert scores(ask(model, frame.reshape(144, 96, 3))) != scores(ask(model, frame))
    assert len(splits) == 3


def test_a_frame_whose_depth_and_order_are_stated_gives_the_same_answer(model):
    wanted, twelve_bits = scores(ask(model, PHOTO)), np.asarray(PHOTO, np.uint16) << 4
    bgrx = np.dstack([twelve_bits[..., ::-1], np.full((96, 144), 77, np.uint16)])
    assert scores(ask(model, bgrx, image_bits=12, image_channels="BGRx")) == wanted
    assert scores(ask(model, deep_png(twelve_bits), image_bits=12)) == wanted
    assert scores(ask(model, deep_png(twelve_bits), image_bits=14)) != wanted


WITH_TOOLS = "{{ tools }}" + TEMPLATE.replace(
    "{{ eos_token }}",
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}",
)


@pytest.mark.parametrize(
    ("template", "shown"),
    [(TEMPLATE, "user\nThe function returned: Seen<fake_token_"), (WITH_TOOLS, "tool\nSeen<fake_token_")],
    ids=["a template without tools", "one with them"],
)
def test_an_image_in_a_tools_result_stays_in_its_place(seeing, model, template, shown):
    template = template.replace("PICTURE", "<image>")
    prompts = Prompts(replace(seeing, text=replace(seeing.text, template=template)))
    messages = [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "camera", "arguments": "{}"}}]},
        {"role": "tool", "content": [{"type": "text", "text": "Seen"}, {"type": "image", "image": PHOTO}]},
    ]
    images = prompts.prepare(messages, Options.of_keywords(image_detail="low")).images
    images.advance(encodings := Encodings(model.backend))
    images.advance(encodings)
    assert shown in prompts.tokenizer.spell(images.settled.tokens) and len(images.settled.embeddings) == 16


def test_two_images_never_share_rows_and_one_image_does(model):
    other = np.array(PHOTO)
    other[-1, -1] ^= 128
    first, again, changed = (
        ask(model, image, text, reuse_cache=True) for image, text in [(PHOTO, "A?"), (PHOTO, "B?"), (other, "B?")]
    )
    assert first.usage.cached_tokens == 0 and again.usage.cached_tokens > again.usage.image_tokens == 112
    assert 5 * 16 < changed.usage.cached_tokens < 6 * 16 + 10 and changed.usage.encoded_frames == 2
    assert scores(changed) == scores(ask(model, other, "B?")) != scores(again)
    assert ask(model, picture(144, 96, seed=5), reuse_cache=True).usage.cached_tokens < 16


def test_a_users_text_cannot_stand_for_an_image(model):
    assert (
        ask(model, PHOTO, "<image><image>?").usage.prompt_tokens
        == ask(model, PHOTO, "<imago><imago>?").usage.prompt_tokens
    )


@pytest.mark.parametrize(
    ("rate", "frames", "tokens"), [(1, 7, 112), (0.6, 4, 64), (0.5, 3, 48), (0.1, 1, 11), (1e-9, 1, 1)]
)
def test_the_rate_drops_tiles_before_they_are_encoded_and_then_tokens(model, rate, frames, tokens):
    usage = ask(model, PHOTO, image_rate=rate).usage
    assert (usage.encoded_frames, usage.image_tokens) == (frames, tokens)


def test_an_image_in_one_piece_keeps_that_share_of_its_tokens(export_seeing):
    with dsa_edge.load(export_seeing("qwen3_vl")[0].path, backend="onnxruntime") as model:
        assert [ask(model, picture(72, 48), image_rate=rate).usage.image_tokens for rate in (1, 0.5)] == [24, 12]


def test_what_stands_out_is_kept():
    random = np.random.default_rng(0)
    embeddings, pixels = 0.01 * random.standard_normal((4, 4, 64)), np.zeros((32, 32, 3), np.uint8)
    embeddings[3, 0], embeddings[0, 3] = random.standard_normal((2, 64))
    pixels[24:, :8], pixels[:8, 24:] = random.integers(256, size=(2, 8, 8, 3))
    view, question = selection.View(pixels, embeddings), random.standard_normal((3, 64))
    assert selection.choose_tiles(view, question, 2, 2, 2) == [1, 2]
    assert {3, 12} <= set(selection.choose_tokens(view, question, 3))


def test_a_dropped_token_is_merged_into_the_kept_one_that_it_is_most_like():
    embeddings = np.array([[[4, 0, 3], [-5, 0, 0]], [[4, 0, -3], [0, 2, 0]]], np.float32)
    view = selection.View(np.zeros((16, 16, 3), np.uint8), embeddings)
    groups = selection.group_tokens(view, [1, 2, 3])
    assert groups == [(1,), (2, 0), (3,)]
    (prompt := SettledPrompt()).add_frame(9, (view, b"pixels"), groups, has_axes=False)
    np.testing.assert_allclose(list(prompt.embeddings.values()), [[-5, 0, 0], [5, 0, 0], [0, 2, 0]])
    assert prompt.rope == [(1, 0, 0), (2, 0, 0), (3, 0, 0)] and prompt.next_rope == 4


def test_rows_that_were_merged_otherwise_are_not_shared(model):
    whole = ask(model, PHOTO, image_detail="low", reuse_cache=True)
    for rate in (0.9, 0.7, 0.5):
        shared, alone = (ask(model, PHOTO, image_detail="low", image_rate=rate, reuse_cache=on) for on in (True, False))
        assert scores(shared) == scores(alone) != scores(whole)


def test_of_equally_novel_tokens_the_question_chooses():
    view = selection.View(np.zeros((16, 16, 3), np.uint8), np.eye(4, 8).reshape(2, 2, 8))
    for wanted in range(4):
        assert selection.choose_tokens(view, np.eye(8)[[wanted, 6, 7]], 1) == [wanted]


def test_within_a_tolerance_unchanged_tiles_are_reused_and_a_slow_change_is_not_missed(model):
    def encoded(frame, **options):
        return ask(model, frame.clip(0, 255).astype(np.uint8), **options).usage.encoded_frames

    frame = np.array(PHOTO).astype(int) // 2
    noisy = frame + np.random.default_rng(0).integers(-1, 2, frame.shape)
    moved = noisy.copy()
    moved[10:18, 10:18] += 100
    assert [encoded(one, image_tolerance=4) for one in (frame, noisy, moved)] == [7, 0, 2]
    assert [encoded(moved + step, image_tolerance=4) for step in (2, 6, 8)] == [0, 7, 0]
    assert encoded(moved + 7) == 7
    assert largest_change(np.full((12, 12, 3), 255, np.uint8), np.zeros((12, 12, 3), np.uint8)) == 255


@pytest.mark.parametrize("tolerance", [0, 4])
def test_a_wide_tolerance_does_not_give_away_another_requests_picture(model, tolerance):
    private = ask(model, PHOTO, image_tolerance=tolerance)
    other = ask(model, picture(144, 96, seed=1), image_tolerance=255)
    assert other.usage.encoded_frames == 7 and scores(other) != scores(private)


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (saved(PHOTO)[:-200], {}, "Image 1 is cut short"),
        ([PHOTO, saved(PHOTO, "JPEG") * 2], {}, "Image 2 has several frames"),
        (np.asarray(PHOTO, np.uint16) << 2, {}, "fits in 10 bits"),
        (PHOTO, {"image_bits": 17}, "image_bits"),
        (PHOTO, {"image_channels": "YUV"}, "image_channels"),
        (saved(Image.new("1", (9000, 6000))), {}, "9,000 x 6,000 pixels, and the limit is 50 megapixels"),
        (np.zeros((3, 20, 20), np.uint8), {}, r"array of uint8 \[3, 20, 20\]"),
        (np.zeros((20, 20, 3)), {}, "array of float64"),
        (np.zeros((0, 5, 3), np.uint8), {}, "no pixels"),
        ("absent.png", {}, "Cannot read absent.png"),
        ("https://example.invalid/a.png", {}, "never fetched"),
        ("data:image/png,abc", {}, "not in base64"),
        (7, {}, "Give a path, bytes"),
        ([PHOTO] * 6, {}, "With its images the prompt has at least .* the context holds 640"),
        (PHOTO, {"image_rate": 0}, "image_rate"),
        (PHOTO, {"raw": True}, "raw prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_cause(shared_model, image, options, message):
    with pytest.raises(DsaEdgeError, match=message):
        shared_model.stream("Hi", images=image, **options)


def test_run_chat_and_tasks_take_images(seeing, model, command, tmp_path):
    (path := tmp_path / "a.png").write_bytes(deep_png(np.asarray(PHOTO, np.uint16) << 2))
    assert "a.png is stored in 16 bits" in command("run", seeing.path, "Hi", "--image", path).stderr
    words = "--mode", "dense", "--max-tokens", 3, "--backend", "onnxruntime", "--image-bits", 10
    wanted = model.generate("Hi", images=[PHOTO, PHOTO], image_rate=0.5, max_tokens=3)
    ran = json.loads(
        command(
            "run", seeing.path, "Hi", "--image", path, "--image", path, "--image-rate", 0.5, "--json", *words
        ).stdout
    )
    assert (ran["text"], ran["image_tokens"], ran["encoded_frames"]) == (wanted, 96, 3)
    chat = command("chat", seeing.path, "--image", path, "--image-rate", 0.5, *words, stdin=f"/image '{path}'\nHi\n")
    assert chat.stdout == wanted + "\n" and f"{wanted.usage.prompt_tokens} tokens in" in chat.stderr
    (tasks := tmp_path / "t.jsonl").write_text(
        json.dumps({"prompt": "", "image": "a.png", "expected": "zzz", "max_tokens": 3})
    )
    words = "--mode", "dense", "--image-detail", "low", "--image-bits", 10, "--json"
    scored = json.loads(command("eval", seeing.path, "--tasks", tasks, *words).stdout)
    assert scored["modes"]["dense"]["misses"][0]["answer"] == ask(model, PHOTO, "", image_detail="low")
    path.unlink()
    assert "t.jsonl, line 1: Cannot read" in command("eval", seeing.path, "--tasks", tasks).stderr


def test_a_text_model_refuses_an_image_and_needs_no_image_library(bundle, command, tmp_path):
    PHOTO.save(path := tmp_path / "a.png")
    assert "reads text only" in command("run", bundle.path, "Hi", "--image", path).stderr
    program = (
        "import sys; sys.modules['PIL'] = None; import dsa_edge, dsa_edge.serve.daemon, dsa_edge.cli.main; "
        "print(len(dsa_edge.load(sys.argv[1]).generate('Hi', max_tokens=2).usage.tokens))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, bundle.path], text=True) == "2\n"
