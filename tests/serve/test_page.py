import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.serving import serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture
def page():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()


def test_the_page_asks_for_its_key_answers_and_plots(page, bundle, board):
    fetched, errors = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", errors.append)
    with serving(bundle, api_key="sesame", name="<b>tiny</b>", context=200) as served:
        page.goto(served.url)
        page.get_by_label("API key").fill("sesame")
        expect(page.locator("#state")).to_contain_text("<b>tiny</b> · onnxruntime on CPU · 45 °C · ready")
        page.get_by_label("Mode").select_option("dense")
        page.get_by_label("Prompt").fill("Hello")
        with served.stepping("next_token") as (steps, _):
            page.get_by_label("Prompt").press("Enter")
            steps.release(5)
            for key, shown in (("watts", "11.2"), ("gpu_mhz", "1301"), ("activation_rate", "1.00")):
                expect(page.locator(f"[data-key={key}] output")).to_have_text(shown)
            assert all(path.get_attribute("d").startswith("M") for path in page.locator("figure path").all())
        expect(page.locator("#summary")).to_contain_text("activation rate 1.000")
        same = served.post(headers={"Authorization": "Bearer sesame"}, mode="dense", max_tokens=512).json()
        assert page.locator("#answer").text_content() == same["choices"][0]["message"]["content"]

        with served.stepping("next_token"):
            page.get_by_role("button", name="Send").click()
            page.get_by_role("button", name="Stop").click()
            expect(page.locator("#summary")).to_have_text("Stopped.")
        page.get_by_label("Prompt").fill("x" * 300)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#summary")).to_contain_text("The context holds 200 tokens")
    expect(page.locator("#state")).to_have_text("The server does not answer.")
    assert not errors and all(url.startswith(served.url) for url in fetched)
