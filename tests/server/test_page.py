"""The chat page, in headless Chromium."""

import shutil
from itertools import cycle

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.scripted import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> &amp;"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_keeps_text_as_text(scripted, page):
    server = scripted("qwen", f"<think>Hm {MARKUP}</think>So {MARKUP}")
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("model")
    ask(page, MARKUP)
    expect(page.locator(".answer")).to_have_text(f"So {MARKUP}")
    expect(page.locator(".reasoning")).to_have_text(f"Hm {MARKUP}")
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    ask(page, "More")
    wait_for(lambda: len(server.engine.submits) == 2)
    assert f"assistant\nSo {MARKUP}" in server.prompt
    assert all(url.startswith(server.url) for url in fetched)


def test_it_streams_shows_its_speed_and_stops(scripted, page):
    server = scripted()
    server.engine.script = cycle(server.tokenizer.encode("and on ", False))
    page.goto(server.url)
    ask(page, "Go on")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".speed")).to_contain_text("stopped")
    wait_for(lambda: not server.engine.live)


def test_it_asks_for_the_api_key(scripted, page):
    page.goto(scripted(api_key="secret").url)
    ask(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".answer").last).to_have_text("Hello")
