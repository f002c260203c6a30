import json
import os
import re
import shutil
from base64 import b64decode

import pytest
from playwright.sync_api import expect, sync_playwright

from dsa_edge.power.dvfs.governor import PowerSettings
from tests.support.jetson import eventually
from tests.support.scripted import rewritten, scripted_daemon, template
from tests.support.seeing import picture, saved
from tests.support.serving import hello, serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
# What a page never needs, and which takes Chromium half of its time. The list of features replaces Playwright's own.
_FEATURES = "SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,PaintHolding"
_FEATURES += ",MediaRouter,DialMediaRouteProvider,OptimizationHints,Translate,HttpsUpgrades"
QUIET += ["--disable-gpu", "--disable-software-rasterizer", "--in-process-gpu", f"--disable-features={_FEATURES}"]
ENDLESS = {"257": -100}  # as a logit_bias, it bans the token that ends an answer
# The page polls five times as often, so that no test waits long for it.
HURRY = "{ const real = setTimeout; window.setTimeout = (work, ms) => real(work, ms / 5); }"
PHOTO = saved(picture(144, 96))
TIFF = saved(picture(50, 50, seed=7), "TIFF")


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
    with browser.new_context(viewport={"width": 1366, "height": 650}) as context:
        page = context.new_page()
        page.add_init_script(HURRY)
        page.on("pageerror", errors.append)
        yield page
    assert not errors


@pytest.fixture(scope="module")
def sighted(seeing):
    with serving(seeing) as running:
        yield running


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, prompt="Hello", most=None):
    page.get_by_label("Prompt").fill(prompt)
    if most:
        page.get_by_label("Max tokens").fill(str(most))
    button(page, "Send").click()
    return page.locator("#summary")


def sent(page, action):
    """The messages of the request that the action makes."""
    with page.expect_request("**/completions") as caught:
        action()
    return caught.value.post_data_json["messages"]


def choose(page, files):
    expect(page.locator("#image-field")).to_be_visible()
    chosen = [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    page.get_by_label("Images").set_input_files(chosen)
    expect(page.locator("#attached li").last).to_contain_text(chosen[-1]["name"])


def never_stop(page):
    page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | {"logit_bias": ENDLESS}))


def polls(page, count):
    for _ in range(count):
        page.wait_for_event("requestfinished", lambda request: request.url.endswith("/status"))


def test_the_page_asks_for_its_key_answers_and_plots(page, bundle, board):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    power = PowerSettings.of("cap:watts=90", None, False)  # which the board never reaches
    with serving(bundle, api_key="sesame", name="<b>tiny</b>", context=200, power=power) as served:
        page.goto(served.url)
        page.get_by_label("API key").fill("sesame\u201d")
        expect(page.locator("#key-hint")).to_contain_text("refuses this key. It holds \u201d (U+201D)")
        expect(send(page)).to_contain_text("refuses this key")
        page.get_by_label("API key").fill(" sesame ")
        expect(page.locator("#state")).to_contain_text("<b>tiny</b> · onnxruntime on CPU · 45 °C · ready")
        expect(page.locator("#summary, #key-hint")).to_have_text(["", ""])
        expect(page.locator("[data-key=watts] small")).to_have_text("Cap 90 W, last minute")
        page.get_by_label("Mode").select_option("dense")
        with served.stepping("decode") as (steps, _):
            page.get_by_label("Prompt").press("Enter")
            steps.release(5)
            for key, shown in (("watts", "11.2"), ("gpu_mhz", "1301"), ("bits_per_weight", "5.55")):
                expect(page.locator(f"[data-key={key}] output")).to_have_text(shown)
            assert all(path.get_attribute("d").startswith("M") for path in page.locator("figure .line").all())
        expect(page.locator("#summary")).to_contain_text("5.55 bits a weight")
        same = served.post(headers={"Authorization": "Bearer sesame"}, mode="dense", max_tokens=512).json()
        assert page.locator(".answer").text_content() == same["choices"][0]["message"]["content"].lstrip()

        button(page, "New conversation").click()
        with served.stepping("decode"):
            send(page)
            button(page, "Stop").click()
            expect(page.locator("#summary")).to_have_text("Stopped.")
        expect(send(page, "x" * 300)).to_contain_text("the context holds 200")
    expect(page.locator("#state")).to_have_text("The server does not answer.")
    assert all(url.startswith(served.url) for url in fetched)


def test_a_request_is_told_its_own_state_and_its_row_is_marked(page, served):
    page.goto(served.url)
    never_stop(page)
    rows, own = page.locator("#queue td:first-child"), page.locator("#queue [aria-current]")
    with served.stepping("decode") as (tokens, _):
        with served.stepping("prefill") as (chunks, calls):
            before = served.send(hello("Before", max_tokens=1))
            eventually(lambda: calls)
            summary = send(page, most=5)
            expect(summary).to_have_text("Waiting behind 1 request…")
            behind = served.send(hello("Behind", max_tokens=1))
            expect(rows).to_have_text(["prefill", "waiting (yours)", "waiting"])
            expect(own).to_be_in_viewport(ratio=1)
            expect(summary).to_have_text("Waiting behind 1 request…")
            chunks.release()
            expect(rows).to_have_text([re.compile(r"prefill .*\(yours\)"), "waiting"])
            expect(summary).to_have_text("Reading the prompt…")
        expect(summary).to_have_text("Writing…")
        urgent = served.send(hello("Urgent", priority=-1, logit_bias=ENDLESS))
        expect(rows).to_have_count(3)
        tokens.release()
        expect(rows).to_have_text(["decode", "preempted (yours)", "waiting"])
        expect(summary).to_have_text("Paused for a more urgent request…")
    expect(summary).to_contain_text("Cut short at Max tokens · 5 tokens")
    for other in (before, behind, urgent):
        other.close()


def test_a_full_conversation_drops_its_oldest_exchanges_and_shows_which(page, served):
    page.goto(served.url)
    never_stop(page)
    expect(send(page, "x" * 610, most=512)).to_contain_text("Cut short, since the conversation is full")
    expect(button(page, "Start a new one")).to_be_visible()
    expect(page.locator("#context")).to_contain_text("640 of 640 tokens")
    expect(send(page, "y" * 700, most=3)).to_contain_text("Shorten it")
    expect(page.locator("#offer")).to_be_hidden()
    expect(send(page, "And then?", most=3)).to_contain_text("2 earlier messages dropped")
    page.reload()
    never_stop(page)
    expect(page.locator("article:has(.dropped:visible) .question")).to_have_text(["x" * 610])
    told = sent(page, lambda: send(page, "Why?", most=3))
    assert [message["content"] for message in told[::2]] == ["And then?", "Why?"]
    expect(page.locator(".question")).to_have_count(3)


def test_the_page_holds_a_conversation_and_a_refused_question_is_not_lost(page, bundle):
    with scripted_daemon(rewritten(bundle, template()), context=200) as served:
        page.goto(served.url)
        served.backend.wants = "<think><i>Hm</i></think><b>Rome</b>"
        expect(send(page, "<u>Italy?")).to_contain_text("35 tokens")
        expect(send(page, "x" * 300)).to_contain_text("the context holds 200")
        expect(page.get_by_label("Prompt")).to_have_value("x" * 300)
        served.backend.wants = "Paris"
        expect(send(page, "France?")).to_contain_text("5 tokens")
        expect(page.locator("article p")).to_have_text(
            ["<u>Italy?", "<i>Hm</i>", "<b>Rome</b>", "France?", "", "Paris"]
        )
        assert (
            "Italy?<|e|><|s|>assistant\n<think><i>Hm</i></think><b>Rome</b><|e|><|s|>user\nFrance?"
            in served.backend.prompt
        )
        button(page, "New conversation").click()
        expect(send(page, "Again")).to_contain_text("5 tokens")
        assert served.backend.prompt == "<|s|>user\nAgain<|e|><|s|>assistant\n"


@pytest.mark.parametrize("whose", ["the page's", "another client's"])
def test_plots_tell_no_sensor_from_idle_and_mark_an_answer_between_two_polls(page, served, whose):
    idle = page.request.get(f"{served.url}/status").json()
    page.route("**/status", lambda route: route.fulfill(json=idle))
    if whose == "the page's":
        page.route("**/metrics", lambda route: route.abort())
    page.goto(served.url)
    expect(page.locator("figure small")).to_have_text(["No sensor", "No sensor", "Idle", "Idle"])
    polls(page, 2)
    send(page, most=3) if whose == "the page's" else served.post(max_tokens=3)
    for key in ("bits_per_weight", "tokens_per_s"):
        expect(page.locator(f"[data-key={key}] .dots")).to_have_attribute("d", re.compile("^M"))


def test_after_an_outage_one_press_sends_the_question_again(page, served):
    page.goto(served.url)
    page.route("**/*", lambda route: route.abort())
    expect(send(page, most=3)).to_have_text("The server does not answer.")
    page.unroute("**/*")
    expect(page.locator("#summary")).to_have_text("The answer was interrupted.")
    page.route("**/completions", lambda r: r.fulfill(body='data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'))
    button(page, "Send again").click()
    expect(page.locator(".answer")).to_have_text("Half")
    expect(page.locator("#summary")).to_have_text("The answer was interrupted.")
    page.unroute("**/completions")
    assert sent(page, button(page, "Send again").click) == [{"role": "user", "content": "Hello"}]
    expect(page.locator("#summary")).to_contain_text("3 tokens")
    whole = served.chat(max_tokens=3).choices[0].message.content
    assert page.locator(".answer").all_text_contents() == [whole.lstrip()]


def test_a_request_that_a_restarted_board_has_forgotten_does_not_hang(page, served):
    idle = page.request.get(f"{served.url}/status").json()
    page.add_init_script("{ const real = performance.now.bind(performance); performance.now = () => 50 * real(); }")
    page.route("**/status", lambda route: route.fulfill(json=idle))
    page.goto(served.url)
    with served.stepping("prefill"):
        expect(send(page)).to_have_text("The answer was interrupted.")
    expect(button(page, "Send again")).to_be_visible()


def test_a_reload_keeps_the_conversation_for_its_tab_alone(page, served):
    page.goto(served.url)
    never_stop(page)
    expect(send(page, "First", most=20)).to_contain_text("20 tokens")
    answer = page.locator(".answer").text_content()
    with served.stepping("decode"):
        expect(send(page, "Second")).to_have_text("Writing…")
        page.get_by_label("Prompt").fill("Third")
        page.reload()
    expect(page.locator(".question")).to_have_text(["First", "Second"])
    expect(page.get_by_label("Prompt")).to_have_value("Third")
    messages = sent(page, button(page, "Send again").click)
    assert [message["content"].lstrip() for message in messages] == ["First", answer, "Second"]
    expect(page.locator("#summary")).to_contain_text("20 tokens")
    with page.context.new_page() as other_tab:
        other_tab.goto(served.url)
        expect(other_tab.locator("#doing")).to_have_text("ready")
        expect(other_tab.locator("article")).to_have_count(0)
    button(page, "New conversation").click()
    page.reload()
    expect(page.locator("#doing")).to_have_text("ready")
    expect(page.locator("article")).to_have_count(0)


@pytest.mark.parametrize("size", [(1366, 650), (320, 568), (740, 360)])
def test_the_answer_s_end_the_queue_and_stop_stay_in_view(page, sighted, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    page.goto(sighted.url)
    text = json.dumps({"choices": [{"delta": {"content": "Line\n" * 40}}]})
    page.route("**/completions", lambda route: route.fulfill(body=f"data: {text}\n\n"), times=1)
    stop, box = button(page, "Stop"), page.locator("#conversation")
    at_end = "(e) => e.scrollTop > 0 && e.scrollHeight - e.scrollTop - e.clientHeight < 8"
    choose(page, {"a.png": PHOTO})
    place = stop.bounding_box()
    expect(send(page, most=30)).to_have_text("The answer was interrupted.")
    eventually(lambda: box.evaluate(at_end))
    with sighted.stepping("prefill"):
        choose(page, {"b.png": PHOTO})
        summary = send(page)
        for part in (stop, box, summary, page.locator("#queue [aria-current]")):
            expect(part).to_be_in_viewport(ratio=1)
        assert stop.bounding_box() == place
    expect(summary).to_contain_text("bits a weight")
    eventually(lambda: box.evaluate(at_end))
    assert box.bounding_box()["height"] > 150
    assert page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == list(size)


def test_a_reader_who_scrolls_back_is_left_there(page, served):
    page.goto(served.url)
    never_stop(page)
    box = page.locator("#conversation")
    with served.stepping("prefill"):
        expect(send(page, "Line\n" * 60, most=60)).to_have_text("Reading the prompt…")
        box.press("Home")
        eventually(lambda: box.evaluate("(e) => e.scrollTop") == 0)
    expect(page.locator("#summary")).to_contain_text("60 tokens")
    assert box.evaluate("(e) => e.scrollTop") == 0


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


def test_pictures_gather_as_thumbnails_that_can_be_removed_and_go_with_their_question(page, sighted):
    page.goto(sighted.url)
    thumbnails = page.locator("#attached li")
    choose(page, {"<b>.png": PHOTO, "unwanted.png": PHOTO})
    choose(page, {"scan.tiff": TIFF})
    expect(thumbnails).to_contain_text(["<b>.png", "unwanted.png", "scan.tiff"])
    expect(page.get_by_alt_text("<b>.png")).to_have_js_property("naturalWidth", 144)
    button(page, "Remove unwanted.png").press("Enter")
    expect(button(page, "Remove scan.tiff")).to_be_focused()
    page.get_by_label("Detail").select_option("low")
    with sighted.stepping("encode"):
        expect(send(page, "What?", 3)).to_have_text("Looking at the images…")
    expect(page.locator("#summary")).to_contain_text("3 tokens")
    expect(thumbnails).to_have_count(0)
    first, _, second = sent(page, lambda: send(page, "Why?"))
    images = [part["image_url"] for part in first["content"][:-1]]
    assert [(b64decode(image["url"].partition(",")[2]), image["detail"]) for image in images] == [
        (PHOTO, "low"),
        (TIFF, "low"),
    ]
    assert second["content"] == "Why?"
    page.evaluate("""() => {
        const files = new DataTransfer();
        files.items.add(new File(["pixels"], "left over.png"));
        dispatchEvent(new DragEvent("drop", { dataTransfer: files }));
        dispatchEvent(new ClipboardEvent("paste", { clipboardData: files }));
    }""")
    expect(thumbnails).to_contain_text(["left over.png"] * 2)
    button(page, "New conversation").click()
    assert sent(page, lambda: send(page, "Anew")) == [{"role": "user", "content": "Anew"}]


def test_a_file_that_is_no_picture_is_refused_once_by_its_name(page, sighted):
    page.goto(sighted.url)
    choose(page, {"a.png": PHOTO})
    expect(send(page, most=3)).to_contain_text("3 tokens")
    choose(page, {"b.png": PHOTO, "$& notes.png": b"text"})
    expect(send(page, "What?")).to_contain_text("$& notes.png is not a JPEG")
    expect(page.locator("#attached li")).to_contain_text(["b.png"])
    expect(page.get_by_label("Prompt")).to_have_value("What?")
    expect(send(page, "A plain question")).to_contain_text("3 tokens")
    page.get_by_label("Images").set_input_files({"name": "empty.png", "mimeType": "image/png", "buffer": b""})
    expect(page.locator("#summary")).to_contain_text("empty.png is empty")


def test_a_reload_keeps_pictures_that_session_storage_has_no_room_for(page, sighted):
    page.goto(sighted.url)
    page.evaluate("sessionStorage.setItem('other', 'x'.repeat((5 << 20) - 9999))")
    choose(page, {"a.png": PHOTO})
    expect(send(page, most=3)).to_contain_text("3 tokens")
    page.reload()
    expect(page.locator("#conversation").get_by_alt_text("a.png")).to_have_js_property("naturalWidth", 144)
    assert page.evaluate("Object.keys(sessionStorage)") == ["other"]


def test_the_keyboard_alone_sends_and_stops(page, served):
    page.goto(served.url)
    with served.stepping("prefill"):
        page.get_by_label("Prompt").fill("Hello")
        button(page, "Send").press("Enter")
        expect(page.get_by_label("Prompt")).to_be_focused()
        page.keyboard.press("Escape")
        expect(page.locator("#summary")).to_have_text("Stopped.")
    expect(page.get_by_label("Prompt")).to_have_value("Hello")
