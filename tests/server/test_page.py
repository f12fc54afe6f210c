"""The chat page, in headless Chromium."""

import re
import shutil
from itertools import chain, cycle

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.scripted import CONTEXT, wait_for
from tests.text.reply_families import END

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "<img src=x onerror=alert(1)> <b>bold</b> &amp;"
PHONE = {"width": 360, "height": 640}
CODE = f"def f():\n    return '{'wide ' * 40}<b>'"
MARKDOWN = f"""## Plan

Use **bold**, *slanted* and `a*b*c`, 2 * 3 * 4, snake_case_name and [docs](https://example.com/a_(b)).

1. One
   - inner

2. Two

```python
{CODE}
```

| Name | Count |
|---|--:|
| a \\| b | 2 |

> [run](javascript:alert(1)) ![picture](https://example.com/x.png) {MARKUP}"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def answered(page, turns):
    expect(page.locator("article[aria-busy=false]")).to_have_count(turns)


def say_for_ever(server, start, then):
    """A reply that goes on with `then` until the function that this returns is called."""
    going = [True]
    tail = (token for token in cycle(server.tokenizer.encode(then, False)))
    endless = iter(lambda: next(tail) if going else None, None)
    server.engine.script = chain(server.tokenizer.encode(start, False), endless, [END])
    return going.clear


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
    answered(page, 1)
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.locator(".reasoning")).to_be_hidden()
    ask(page, "More")
    wait_for(lambda: len(server.engine.submits) == 2)
    assert f"assistant\nSo {MARKUP}" in server.prompt
    assert all(url.startswith(server.url) for url in fetched)


def test_markdown_is_drawn_as_it_streams_and_never_becomes_markup(scripted, page):
    page.set_viewport_size(PHONE)
    page.goto(scripted(text=MARKDOWN).url)
    ask(page, "Show me")
    answered(page, 1)
    drawn = {"h3": "Plan", "strong": "bold", "em": "slanted", "p code": "a*b*c", "ol ul li": "inner"}
    for selector, text in drawn.items():
        expect(page.locator(f".answer {selector}")).to_have_text(text)
    expect(page.locator("ol > li")).to_have_count(2)
    expect(page.locator("th, td")).to_have_text(["Name", "Count", "a | b", "2"])
    expect(page.locator("blockquote")).to_have_text(f"[run](javascript:alert(1)) picture {MARKUP}")
    links = page.eval_on_selector_all("main a", "links => links.map(link => link.href)")
    assert links == ["https://example.com/a_(b)", "https://example.com/x.png"]
    expect(page.locator("main img, main b")).to_have_count(0)
    overflows = "node => node.scrollWidth > node.clientWidth"
    assert [page.locator(part).evaluate(overflows) for part in ("pre", "main", "html")] == [
        True,
        False,
        False,
    ]
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    streamed = page.inner_html(".answer").replace("Copied", "Copy")
    page.reload()
    assert page.inner_html(".answer") == streamed


def test_errors_in_a_full_chat_are_plain_and_in_view(scripted, page):
    server = scripted(text="line\n\n" * 40, shutdown_timeout=0)
    page.goto(server.url)
    ask(page, "Fill the window")
    answered(page, 1)
    refusal = server.post("/v1/completions", max_tokens=CONTEXT)  # the server's own, without a million tokens
    page.route("**/completions", lambda route: route.fulfill(status=400, json=refusal.json()), times=1)
    ask(page, "Too long")
    expect(page.get_by_role("alert")).to_contain_text("This chat is too long for the model")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Message")).to_have_value("Too long")
    say_for_ever(server, "", "more\n\n")
    ask(page, "Go on")
    expect(page.locator(".answer").last).to_contain_text("more")
    assert "Too long" not in server.prompt
    server.close()
    expect(page.get_by_role("alert").nth(1)).to_contain_text("server")
    expect(page.get_by_role("alert").nth(1)).to_be_in_viewport(ratio=1)
    button(page, "Try again").click()
    expect(page.get_by_role("alert").nth(1)).to_have_text("The server cannot be reached. Is it running?")
    expect(page.get_by_role("alert").nth(1)).to_be_in_viewport(ratio=1)


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(scripted, page):
    server = scripted("harmony", "<|channel|>final<|message|>Hello")
    page.goto(server.url)
    ask(page, "First")
    answered(page, 1)
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Reasoning effort").select_option("high")
    page.get_by_label("Message").fill("A draft")
    page.reload()
    expect(page.locator(".answer")).to_have_text("Hello")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    button(page, "Send").click()
    answered(page, 2)
    assert re.search("Reasoning: high.*Be brief.*First.*Hello.*A draft", server.prompt)
    assert server.engine.submits[-1].params.temperature == 0
    button(page, "New chat").press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    page.reload()
    expect(page.locator("article")).to_have_count(0)


def test_a_wrong_key_is_named_beside_the_field_on_a_phone(scripted, page):
    page.set_viewport_size(PHONE)
    page.goto(scripted(api_key="secret").url)
    ask(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    for key in "wrong", "“secret”":
        page.get_by_label("API key").fill(key)
        with page.expect_response("**/v1/models"):
            page.keyboard.press("Enter")
        expect(page.locator("#key-form").get_by_role("alert")).to_have_text("That key was not accepted")
    assert min(page.get_by_label(name).bounding_box()["width"] for name in ("API key", "Message")) > 200
    page.get_by_label("API key").fill(" secret ")
    button(page, "Send").click()
    expect(page.locator(".answer").last).to_have_text("Hello")
    expect(page.get_by_label("API key")).to_be_hidden()


def test_a_double_click_is_one_action_and_the_model_gets_what_is_shown(scripted, page):
    server = scripted()
    server.engine.paused = True
    page.goto(server.url)
    page.get_by_label("Message").fill("Unanswered")
    button(page, "Send").dblclick()
    expect(page.get_by_text("Waiting for the model")).to_be_visible()
    wait_for(lambda: server.engine.live)
    page.get_by_label("Message").fill("Go on")
    button(page, "Stop").dblclick()
    expect(page.get_by_text("The model will not see this turn")).to_be_visible()
    expect(page.locator("article")).to_have_count(1)
    wait_for(lambda: not server.engine.live)
    server.engine.paused = False
    say_for_ever(server, "", "and on ")
    page.keyboard.press("Enter")
    expect(page.locator(".speed").last).to_contain_text("tokens/s")
    button(page, "Stop").click()
    expect(page.locator(".speed").last).to_contain_text("stopped")
    server.say("Fine")
    ask(page, "مرحبا")
    answered(page, 3)
    assert "Unanswered" not in server.prompt
    assert f"Go on[assistant]{page.locator('.answer').nth(1).text_content()}[user]مرحبا" in server.prompt
    page.get_by_label("Message").fill("مرحبا")
    for part in page.locator(".user").last, page.get_by_label("Message"):
        expect(part).to_have_css("direction", "rtl")


def test_a_stream_of_600_tokens_a_second_is_followed_and_keeps_a_selection(scripted, page):
    server = scripted()
    server.engine.tokens_per_step = 6  # 600 a second, even at 10 ms a step
    finish = say_for_ever(server, "Keep this", " and **more**")
    page.goto(server.url)
    ask(page, "Go")
    expect(page.locator(".answer")).to_contain_text("Keep this and more")
    page.evaluate(
        "p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 4)",
        page.query_selector(".answer p"),
    )
    page.locator(".answer strong").nth(150).wait_for()
    finish()
    answered(page, 1)
    assert page.evaluate("getSelection().toString()") == "Keep"
    tokens = int(page.inner_text(".speed").split()[0]) - 1  # a character each, but for the last
    assert page.locator(".answer strong").count() == (tokens - len("Keep this")) // len(" and **more**")
    expect(page.locator(".speed")).to_be_in_viewport()
