"""Images through the daemon, with OpenAI's client."""

import json
import socket

import pytest
from PIL import Image

import dsa_edge
from dsa_edge.serve.scheduling import image_decoder
from tests.support.seeing import data_url, picture, saved
from tests.support.serving import CHAT, hello, serving

PHOTO = saved(picture(144, 96))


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
        ([part(), part(b"text")], "Image 2 is not a JPEG, PNG or WebP"),
        ([part(saved(Image.new("1", (9000, 6000))))], "the limit is 50 megapixels"),
        ([part(detail="low")] * 9, "9 images, and the limit is 8"),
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
    monkeypatch.setattr(image_decoder, "SECONDS_PER_MEGAPIXEL", -0.039)  # which leaves this one 0.05 s
    refused = served.post(showing(part(saved(Image.new("1", (8000, 6250))))))
    assert refused.json()["error"]["code"] in ("time_limit", "no_worker")
    assert served.post(showing(part())).status_code == 200


def test_a_text_model_names_the_image_as_the_cause(bundle):
    with serving(bundle) as served:
        assert "reads text only" in served.post(showing(part())).json()["error"]["message"]
        large = served.http.post(CHAT, json=hello(showing(part(bytes(1 << 20)))))
        assert large.status_code == 413 and "reads no images" in json.dumps(large.json())
