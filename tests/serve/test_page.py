import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.jetson import eventually
from tests.support.scripted import rewritten, scripted_daemon, template
from tests.support.seeing import picture
from tests.support.serving import hello, serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
ENDLESS = {"257": -100}  # as a logit_bias, it bans the token that ends an answer
# The page polls ten times as often, so that no test waits long for it.
HURRY = "{ const real = setTimeout; window.setTimeout = (work, ms) => real(work, ms / 10); }"


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.add_init_script(HURRY)
        page.on("pageerror", errors.append)
        yield page
    assert not errors


def send(page, prompt="Hello", most=None):
    page.get_by_label("Prompt").fill(prompt)
    if most:
        page.get_by_label("Max tokens").fill(str(most))
    page.get_by_role("button", name="Send").click()
    return page.locator("#summary")


def never_stop(page):
    page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | {"logit_bias": ENDLESS}))


def polls(page, count):
    for _ in range(count):
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/status"))


def test_the_page_asks_for_its_key_answers_and_plots(page, bundle, board):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    with serving(bundle, api_key="sesame", name="<b>tiny</b>", context=200) as served:
        page.goto(served.url)
        page.get_by_label("API key").fill("sesame\u201d")
        expect(page.locator("#key-hint")).to_contain_text("refuses this key. It holds \u201d (U+201D)")
        expect(send(page)).to_contain_text("refuses this key")
        page.get_by_label("API key").fill(" sesame ")
        expect(page.locator("#state")).to_contain_text("<b>tiny</b> · onnxruntime on CPU · 45 °C · ready")
        expect(page.locator("#summary, #key-hint")).to_have_text(["", ""])
        page.get_by_label("Mode").select_option("dense")
        with served.stepping("next_token") as (steps, _):
            page.get_by_label("Prompt").press("Enter")
            steps.release(5)
            for key, shown in (("watts", "11.2"), ("gpu_mhz", "1301"), ("activation_rate", "1.00")):
                expect(page.locator(f"[data-key={key}] output")).to_have_text(shown)
            assert all(path.get_attribute("d").startswith("M") for path in page.locator("figure .line").all())
        expect(page.locator("#summary")).to_contain_text("activation rate 1.000")
        same = served.post(headers={"Authorization": "Bearer sesame"}, mode="dense", max_tokens=512).json()
        assert page.locator(".answer").text_content() == same["choices"][0]["message"]["content"]

        page.get_by_role("button", name="New conversation").click()
        with served.stepping("next_token"):
            send(page)
            page.get_by_role("button", name="Stop").click()
            expect(page.locator("#summary")).to_have_text("Stopped.")
        expect(send(page, "x" * 300)).to_contain_text("The context holds 200 tokens")
    expect(page.locator("#state")).to_have_text("The server does not answer.")
    assert all(url.startswith(served.url) for url in fetched)


def test_an_answer_says_that_it_waits_reads_and_was_cut_short(page, served):
    page.goto(served.url)
    never_stop(page)
    with served.stepping("prefill") as (steps, calls):
        other = served.send(hello("Other", max_tokens=1))
        eventually(lambda: calls)
        summary = send(page, most=5)
        expect(summary).to_have_text("Waiting, with 1 in the queue…")
        expect(page.locator("#queue td:first-child")).to_have_text(["prefill", "waiting"])
        steps.release()
        expect(summary).to_have_text("Reading the prompt…")
    other.close()
    expect(summary).to_contain_text("Cut short at Max tokens · 5 tokens")
    page.get_by_role("button", name="New conversation").click()
    expect(send(page, "x" * 610, most=512)).to_contain_text("Cut short since the context is full")


def test_the_page_holds_a_conversation_and_a_refused_question_is_not_lost(page, bundle):
    with scripted_daemon(rewritten(bundle, template()), context=200) as served:
        page.goto(served.url)
        served.backend.wants = "<think><i>Hm</i></think><b>Rome</b>"
        expect(send(page, "<u>Italy?")).to_contain_text("35 tokens")
        expect(send(page, "x" * 300)).to_contain_text("The context holds 200 tokens")
        expect(page.get_by_label("Prompt")).to_have_value("x" * 300)
        served.backend.wants = "Paris"
        expect(send(page, "France?")).to_contain_text("5 tokens")
        expect(page.locator("#conversation p")).to_have_text(
            ["<u>Italy?", "<i>Hm</i>", "<b>Rome</b>", "France?", "", "Paris"]
        )
        assert (
            "Italy?<|e|><|s|>assistant\n<think><i>Hm</i></think><b>Rome</b><|e|><|s|>user\nFrance?"
            in served.backend.prompt
        )
        page.get_by_role("button", name="New conversation").click()
        expect(send(page, "Again")).to_contain_text("5 tokens")
        assert served.backend.prompt == "<|s|>user\nAgain<|e|><|s|>assistant\n"


@pytest.mark.parametrize("whose", ["the page's", "another client's"])
def test_plots_tell_no_sensor_from_idle_and_mark_an_answer_between_two_polls(page, served, whose):
    idle = served.http.get("/status").json()
    page.route("**/status", lambda route: route.fulfill(json=idle))
    if whose == "the page's":
        page.route("**/metrics", lambda route: route.abort())
    page.goto(served.url)
    expect(page.locator("figure small")).to_have_text(["No sensor", "No sensor", "Idle", "Idle"])
    polls(page, 2)
    send(page, most=3) if whose == "the page's" else served.post(max_tokens=3)
    for key in ("activation_rate", "tokens_per_s"):
        expect(page.locator(f"[data-key={key}] .dots")).to_have_attribute("d", re.compile("^M"))


def test_an_outage_is_told_in_our_words_and_forgotten_afterwards(page, served):
    page.goto(served.url)
    page.route("**/*", lambda route: route.abort())
    expect(send(page)).to_have_text("The server does not answer.")
    page.unroute("**/*")
    expect(page.locator("#summary")).to_have_text("")
    page.route("**/completions", lambda r: r.fulfill(body='data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'))
    expect(send(page)).to_have_text("Cut short, since the server was away. Send it again.")
    expect(page.locator(".answer")).to_have_text("Half")


@pytest.mark.parametrize("size", [(375, 667), (320, 568), (740, 360)])
def test_on_a_phone_the_answer_s_end_stays_in_view_and_stop_stays_put(page, served, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.goto(served.url)
    never_stop(page)
    stop = page.get_by_role("button", name="Stop")
    expect(stop).to_be_in_viewport(ratio=1)
    with served.stepping("decode"):
        summary, place = send(page, most=400), stop.bounding_box()
        expect(page.locator("#state")).to_contain_text("working")
        assert stop.bounding_box() == place
    expect(summary).to_contain_text("400 tokens")
    assert stop.bounding_box() == place
    for part in (stop, page.locator("#conversation"), summary):
        expect(part).to_be_in_viewport(ratio=1)
    assert page.locator("#conversation").evaluate(
        "(e) => e.scrollTop > 0 && e.scrollHeight - e.scrollTop - e.clientHeight < 8"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == size[0]


def luminance(colour):
    shares = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares]
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


def test_the_placeholder_is_legible_and_a_screen_reader_is_left_in_peace(page, served):
    page.goto(served.url)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = page.get_by_label("Prompt").evaluate(
            "(e) => [getComputedStyle(e, '::placeholder').color, getComputedStyle(e).backgroundColor]"
        )
        dark, light = sorted(map(luminance, colours))
        assert (light + 0.05) / (dark + 0.05) >= 4.5
    expect(page.locator("#announcement")).to_have_text("The server is ready.")
    page.evaluate("""() => {
        window.writes = 0;
        for (const region of document.querySelectorAll("[role=status], output:not([aria-live=off])")) {
            new MutationObserver(() => window.writes++).observe(region, { childList: true, characterData: true });
        }
    }""")
    with served.stepping("prefill"):
        other = served.send(hello("Another"))
        expect(page.locator("#state")).to_contain_text("working")
        polls(page, 3)
    other.close()
    assert page.evaluate("window.writes") == 0


def test_an_image_goes_with_its_question_and_stays_in_the_conversation(page, seeing, tmp_path):
    picture(144, 96).save(path := tmp_path / "<b>.png")
    with serving(seeing) as served:
        page.goto(served.url)
        expect(page.get_by_label("Images")).to_be_visible()
        page.get_by_label("Images").set_input_files(path)
        for text in ("What?", "Why?"):
            with page.expect_request("**/completions") as sent:
                send(page, text, 3)
            expect(page.get_by_role("button", name="Send")).to_be_enabled()
        first, _, second = sent.value.post_data_json["messages"]
        assert [part["type"] for part in first["content"]] == ["image_url", "text"] and second["content"] == "Why?"
        expect(page.get_by_alt_text("<b>.png")).to_have_js_property("naturalWidth", 144)
