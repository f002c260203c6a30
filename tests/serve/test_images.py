"""Images through the daemon, with OpenAI's client."""

import json
import socket

import numpy as np
import pytest
from PIL import Image

import dsa_edge
from dsa_edge.runtime.images import reader
from dsa_edge.serve import intake
from tests.support.seeing import data_url, deep_png, picture, saved
from tests.support.serving import CHAT, hello, serving

PHOTO = saved(picture(144, 96))
TEN_BITS = deep_png(np.asarray(picture(144, 96), np.uint16) << 2)


def part(data=PHOTO, **options):
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data), **options}}


def showing(*parts, text="Hi"):
    return [*parts, {"type": "text", "text": text}]


@pytest.fixture(scope="module")
def served(seeing, tmp_path_factory):
    (rules := tmp_path_factory.mktemp("policy") / "r.yaml").write_text(
        "rules:\n- {name: glance, when: {patterns: quick}, image_rate: 0.5}"
    )
    with serving(seeing, mode="dense", policy=str(rules)) as running:
        yield running


def test_chat_and_responses_give_pythons_answer_and_a_second_question_encodes_nothing(served, seeing):
    content = showing(part(), part(other := saved(picture(50, 50, 1), "JPEG"), detail="low"))
    with dsa_edge.load(seeing.path, backend="onnxruntime", mode="dense") as model:
        wanted = model.generate([{"role": "user", "content": content}], max_tokens=12)
    first = served.chat(content)
    assert (first.choices[0].message.content, first.usage.prompt_tokens) == (wanted, wanted.usage.prompt_tokens)
    assert [first.dsa_edge[key] for key in ("image_tokens", "encoded_frames", "image_rate")] == [128, 8, 1]

    turns = [{"role": "user", "content": content}, first.choices[0].message, {"role": "user", "content": "Why?"}]
    second = served.chat(messages=turns)
    assert second.dsa_edge["encoded_frames"] == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens

    images = [
        {"type": "input_image", "image_url": data_url(d), "detail": how} for d, how in [(PHOTO, "auto"), (other, "low")]
    ]
    asked = [{"role": "user", "content": [*images, {"type": "input_text", "text": "Hi"}]}]
    assert (
        served.openai.responses.create(model="m", input=asked, temperature=0, max_output_tokens=12).output_text
        == wanted
    )


def scores(served, content, **body):
    """What both routes make of one message's parts, which must be the same."""
    chat = served.post(content, max_tokens=2, logprobs=True, **body).json()
    parts = [
        {"type": "input_text", "text": given["text"]} if "text" in given else given | {"type": "input_image"}
        for given in content
    ]
    asked = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 2, "temperature": 0, "top_logprobs": 1}
    response = served.http.post("/v1/responses", json=asked | body).json()
    logprobs = [token["logprob"] for token in chat["choices"][0]["logprobs"]["content"]]
    assert [token["logprob"] for token in response["output"][0]["content"][0]["logprobs"]] == logprobs
    return chat["dsa_edge"]["image_tokens"], logprobs


def test_each_way_to_send_a_picture_gives_the_same_answer(served):
    wanted = scores(served, showing(part()))
    for kind in ("BMP", "TIFF"):
        assert scores(served, showing(part(saved(picture(144, 96), kind)))) == wanted
    few_colours = picture(144, 96).quantize()
    assert scores(served, showing(part(saved(few_colours, "GIF")))) == scores(served, showing(part(saved(few_colours))))
    assert scores(served, showing(part(TEN_BITS)), image_bits=10) == wanted
    assert scores(served, showing(part(TEN_BITS)), image_bits=12) != wanted
    as_string = {"type": "image_url", "image_url": data_url(PHOTO)}
    assert scores(served, showing(as_string)) == wanted
    assert scores(served, showing(as_string | {"detail": "low"})) == scores(served, showing(part(detail="low")))


def test_ten_frames_and_a_ninth_picture_are_taken(served):
    frames = [part(saved(picture(32, 18, seed), "JPEG"), detail="low") for seed in range(10)]
    as_frigate_sends = served.chat([*frames, "Hi"])
    assert as_frigate_sends.dsa_edge["image_tokens"] == 160
    assert as_frigate_sends.choices[0].message == served.chat(showing(*frames)).choices[0].message
    turns = [{"role": "user", "content": showing(frame)} for frame in frames[:9]]
    assert served.chat(messages=turns).dsa_edge["image_tokens"] == 144


def test_an_image_in_a_tools_result_is_seen_on_both_routes(served):
    call = {"name": "camera", "arguments": "{}"}
    turns = [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": showing(part())},
    ]
    chat = served.chat(messages=turns)
    output = [{"type": "input_image", "image_url": data_url(PHOTO)}, {"type": "input_text", "text": "Hi"}]
    items = [
        turns[0],
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    response = served.openai.responses.create(model="m", input=items, temperature=0, max_output_tokens=12)
    assert chat.dsa_edge["image_tokens"] == response.dsa_edge["image_tokens"] == 112
    assert response.output_text == chat.choices[0].message.content
    refused = served.post(messages=[{"role": "system", "content": showing(part())}, turns[0]])
    assert "not in a message from the user or a tool" in refused.json()["error"]["message"]


def test_a_low_rate_does_not_let_frames_fill_the_memory(served, monkeypatch):
    monkeypatch.setattr(reader, "MAX_FRAME_PIXELS", 49 * 48 * 48)
    assert served.post(showing(*[part()] * 7), image_rate=0.1).status_code == 200
    assert served.post(showing(*[part()] * 8), image_rate=0.1).json()["error"]["code"] == "too_many_images"


def test_the_server_chooses_the_detail_unless_the_client_does(seeing):
    with serving(seeing, image_detail="low") as served:
        details = [{}, {"detail": "auto"}, {"detail": "high"}]
        assert [scores(served, showing(part(**detail)))[0] for detail in details] == [16, 16, 112]


def test_a_rule_sets_the_rate_unless_the_request_does(served):
    def tokens(text, **body):
        return served.post(showing(part(), text=text), **body).json()["dsa_edge"]["image_tokens"]

    assert [tokens("Hi"), tokens("quick"), tokens("quick", image_rate=1), tokens("Hi", image_rate=0.3)] == [
        112,
        48,
        112,
        32,
    ]


def test_a_large_body_is_taken_for_its_images_alone(served):
    padded = saved(Image.new("RGB", (2000, 1900)), compress_level=0)
    assert 14 << 20 < len(data_url(padded)) < 16 << 20 and served.post(showing(part(padded))).status_code == 200
    assert served.post(showing(part(padded), part(padded))).status_code == 413
    refused = served.post(showing(part(), text="x" * (1 << 20)))
    assert refused.status_code == 413 and "1 MiB" in refused.json()["error"]["message"]


def test_fifty_megapixels_are_taken(served):
    huge = saved(Image.new("1", (8192, 6144), 1))
    assert served.post(showing(part(huge))).json()["dsa_edge"]["image_tokens"] == 160


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([part(PHOTO[:-200])], "Image 1 is cut short"),
        ([part(), part(b"text")], "Image 2 is not a JPEG, PNG, WebP, GIF, BMP or TIFF"),
        ([part(saved(Image.new("1", (9000, 6000))))], "the limit is 50 megapixels"),
        ([part(detail="low")] * 513, "513 images, and the limit is 512"),
        ([part(saved(Image.new("1", (8192, 6144))), detail="low")] * 11, "528 megapixels together"),
        ([part(saved(picture(9, 9), "WEBP", save_all=True, append_images=[picture(9, 9, 1)]))], "several frames"),
        ([part(TEN_BITS)], "fits in 10 bits"),
        ([part()] * 8, "With its images the prompt has at least"),
        ([part("data:image/png;base64,A")], "not valid base64"),
        ([part(detail="sharp")], "messages[0].content[0].image_url.detail"),
        ([{"type": "image", "image": "a.png"}], "messages[0].content[0]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_cause(served, parts, message):
    refused = served.post(showing(*parts))
    assert refused.status_code == 400 and message in refused.json()["error"]["message"]
    assert served.post(showing(part())).status_code == 200


def test_it_fetches_no_address_and_opens_no_path(served, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PHOTO)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", str(path), path.as_uri()):
            item = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
            for refused in (served.post(showing(part(url))), served.http.post("/v1/responses", json={"input": [item]})):
                assert refused.status_code == 400 and "as a data: URL" in refused.json()["error"]["message"]
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_image_that_is_too_slow_to_decode_ends_only_its_own_request(served, monkeypatch):
    monkeypatch.setattr(intake, "SECONDS_PER_MEGAPIXEL", -0.039)  # which leaves this one 0.05 s
    refused = served.post(showing(part(saved(Image.new("1", (8000, 6250))))))
    assert refused.json()["error"]["code"] in ("time_limit", "no_worker")
    assert served.post(showing(part())).status_code == 200


def test_a_text_model_names_the_image_as_the_cause(bundle):
    with serving(bundle) as served:
        assert "reads text only" in served.post(showing(part())).json()["error"]["message"]
        large = served.http.post(CHAT, json=hello(showing(part(bytes(1 << 20)))))
        assert large.status_code == 413 and "reads no images" in json.dumps(large.json())
