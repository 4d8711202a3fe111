"""The console in a real Chromium, on a finished run."""

import asyncio
import csv
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from playwright.async_api import async_playwright, expect

from afm.agent.dialects.blocks import block
from afm.client.bulk_upload import index_documents, put_trajectories
from afm.core.messages import Message, ToolCall
from afm.core.trajectory import Author, Branch, Segment, Source, Trajectory
from afm.ports.metrics import PutMetricsRequest, StepMetrics
from afm.ports.search import Document, IndexCorpusRequest
from afm.ports.store import ListTrajectoriesRequest
from infra import system_programs
from tests.support.chat import chat_entry, chat_server, last_result, using
from tests.support.saved_homes import SAVED, unpack
from tests.support.with_keys import platform_with_keys

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)


async def type_over(page, field, text):
    """As a person does. `fill` would hide whatever the field held, and send no keys."""
    await page.click(field)
    await page.keyboard.press("Control+A")
    await page.keyboard.press("Backspace")
    await page.keyboard.type(text)


@pytest.fixture
async def console(tmp_path, stand_ins):
    """No page may raise an error, break its content policy, or ask another host for anything."""
    may_answer, is_waiting, was_cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def write(asked):
        if not (result := last_result(asked)):
            return using("web_search", query="otters")
        is_waiting.set()
        try:
            await may_answer.wait()
        except asyncio.CancelledError:
            was_cancelled.set()
            raise
        return block("answer", result.splitlines()[-1])

    chromium = system_programs.find("chromium")
    assert chromium, "These tests need Chromium, which `make programs` installs"
    chat = {"m": chat_entry(await stand_ins(chat_server(write)), stream=True)}
    async with platform_with_keys(unpack(SAVED[-1], tmp_path), chat_models=chat) as keyed, async_playwright() as driver:
        page = await (await driver.chromium.launch(executable_path=chromium, args=QUIET)).new_page(
            base_url=str(keyed.http.base_url)
        )
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "console",
            lambda message: (
                message.type == "error" and "status of 40" not in message.text and errors.append(message.text)
            ),
        )

        async def enter(role, project="default"):
            await page.click("#open-access")
            await page.keyboard.type((await keyed.key(role, project)).secret)
            await page.get_by_role("button", name="Save").click()

        await page.goto("/console")
        yield SimpleNamespace(
            page=page,
            own=keyed.own,
            key=keyed.key,
            enter=enter,
            may_answer=may_answer,
            is_waiting=is_waiting,
            was_cancelled=was_cancelled,
        )
        assert errors == []
        assert all(url.removeprefix("blob:").startswith(str(keyed.http.base_url)) for url in asked)


async def test_a_pasted_key_signs_in_and_outlasts_a_reload_and_a_project_is_saved_alone(console):
    page, main = console.page, console.page.locator("main")
    key, project = page.get_by_label("API key"), page.get_by_role("textbox", name="Project")
    await page.get_by_role("button", name="Enter a key").click()
    await expect(key).to_have_value("")
    await project.click()
    await page.keyboard.type("other ")
    await page.keyboard.press("Enter")
    await page.reload()
    await expect(page.locator("#open-access")).to_have_text("Project: other")

    await page.get_by_role("button", name="Enter a key").click()
    secret = (await console.key("trainer", "other")).secret
    await page.keyboard.insert_text(f" {secret}\n")
    await page.get_by_role("button", name="Save").click()
    await expect(main).to_contain_text("No runs yet")
    await page.reload()
    await expect(main).to_contain_text("No runs yet")

    await page.click("#open-access")
    await expect(key).to_have_value(secret)
    await type_over(page, "input[name=project]", "x" * 64)
    await page.keyboard.press("Enter")
    await expect(page.locator("#access input:invalid")).to_have_value("x" * 64)
    await page.get_by_role("button", name="Cancel").click()
    await page.click("#open-access")
    await expect(project).to_have_value("other")
    await page.keyboard.press("Backspace")
    await page.keyboard.press("Enter")
    await expect(main).to_contain_text("This needs an API key")


async def test_stop_ends_the_episode_whatever_the_form_holds(console):
    page = console.page
    await index_documents(console.own.search, IndexCorpusRequest(), [Document(url="doc:1", text="Otters swim.")])
    await console.enter("caller")
    await page.get_by_role("link", name="Playground").click()
    await page.select_option("select[name=model]", "chat/m")
    await type_over(page, "textarea", "Where do otters live?")
    await page.get_by_role("button", name="Ask").click()
    await asyncio.wait_for(console.is_waiting.wait(), 60)
    await type_over(page, "textarea", "")
    await type_over(page, "input[name=temperature]", "9")
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator(".episode .notice")).to_have_text("Stopped.")
    await asyncio.wait_for(console.was_cancelled.wait(), 60)
    await expect(page.get_by_role("button", name="Ask")).to_be_visible()


async def test_a_key_opens_its_own_projects_runs_models_and_funnel(console):
    page, main = console.page, console.page.locator("main")
    await expect(main).to_contain_text("This needs an API key")
    await console.enter("caller")
    await expect(main).to_contain_text("This key may not see that")
    await console.enter("admin", "other")
    await expect(main).to_contain_text("No runs yet")
    await console.enter("trainer")

    await page.get_by_role("link", name="quickstart", exact=True).click()
    await expect(page.locator(".stages [data-state=done]")).to_have_count(7)
    for title in ("Reward", "Mode shares", "Cost of 1,000 right answers"):
        await expect(main).to_contain_text(title)
    step = StepMetrics(stage="rl", step=4, time=datetime.now(UTC), values={"reward": 0.8125})
    await console.own.metrics.put_metrics(PutMetricsRequest(run="quickstart", steps=[step]))
    await expect(page.locator(".chart", has_text="Reward")).to_contain_text("0.81")

    await page.get_by_role("link", name="Models").click()
    await page.get_by_role("link", name="quickstart:2").click()
    await expect(page.locator(".gate h3")).to_contain_text("pass")
    for made_from in ("checkpoint quickstart:1", "dataset", "tasks"):
        await expect(page.locator("section", has_text="Lineage")).to_contain_text(made_from)
    await page.get_by_role("link", name="Filter report").click()
    await expect(page.locator(".metrics .card", has_text="Teacher runs").locator("dd")).to_have_text("40")


async def test_trajectories_are_filtered_compared_and_shown_by_their_trained_tokens(console):
    page = console.page
    await console.enter("trainer")
    await page.get_by_role("link", name="Trajectories").click()
    await page.select_option("select[name=stage]", "evaluate")
    await page.select_option("select[name=model]", label="quickstart:2")
    await expect(page.locator(".list li")).to_have_count(20)
    await expect(page.locator(".episode h3")).to_contain_text("quickstart:2")
    await page.select_option("#beside", index=2)
    await expect(page.locator(".episode")).to_have_count(2)

    await page.click("#Tokens")
    shown = await page.locator(".detail code").last.inner_text()
    (stored,) = (await console.own.store.list_trajectories(ListTrajectoriesRequest(id=shown))).trajectories
    sampled = [token for segment in stored.segments if segment.author is Author.MODEL for token in segment.token_ids]
    first = page.locator(".episode").first
    await expect(first.locator("[data-author=model] .tokens span[title]")).to_have_count(len(sampled))
    await expect(first.locator("[data-author=prompt] .mask")).to_have_text("masked")


async def test_a_conversation_is_shown_as_its_messages_and_its_tokens_as_branches(console):
    messages = (
        Message(role="system", content=MARKUP),
        Message(role="user", content="Is it warm?"),
        Message(
            role="assistant", reasoning="Look.", tool_calls=(ToolCall(name="weather", id="a", arguments_json="{}"),)
        ),
        Message(role="tool", tool_call_id="a", content="3 C"),
        Message(role="assistant", content="No."),
    )
    first, last = (
        (Segment(author=Author.PROMPT, text="Is it warm?"), Segment(author=Author.MODEL, text=text))
        for text in ("Look.", "No.")
    )
    fields = {"id": "talk", "run": "talk", "dialect": "native", "stop_reason": "answered", "given_messages": 2}
    talk = Trajectory(**fields, messages=messages, earlier_branches=(Branch(segments=first),), segments=last)
    await put_trajectories(console.own.store, "default", [talk])
    page = console.page
    await console.enter("trainer")
    await page.goto("/console/#/trajectories?run=talk")
    await expect(page.locator(".episode .author b")).to_have_text(["System", "User", "Assistant", "Tool", "Assistant"])
    await expect(page.locator("[data-message=system] pre")).to_have_text(MARKUP)
    await expect(page.locator("[data-author=model] .call b")).to_have_text("weather")
    await page.click("#Tokens")
    await expect(page.locator(".branch")).to_have_text(["Branch 1 of 2", "Branch 2 of 2"])
    await expect(page.locator("[data-author=model] .tokens")).to_have_text(["Look.", "No."])


async def test_markup_stays_text_on_the_page_and_a_formula_stays_text_in_the_export(console):
    page, formulas = console.page, ["=1+1", "+cmd", "@SUM(A1)", "\t=1", "a;=1"]
    segments = [Segment(author=author, text=f"<plan>{MARKUP}\u202e\x1b</plan>") for author in Author]
    marked = {
        "run": "odd",
        "answer": MARKUP,
        "segments": segments,
        "sources": [Source(url="javascript:1", title=MARKUP)],
    }
    odd = [
        Trajectory(id=str(n), question=text, stop_reason="answered", **marked)
        for n, text in enumerate([MARKUP, *formulas])
    ]
    await put_trajectories(console.own.store, "default", odd)
    await console.enter("trainer")
    await page.goto("/console/#/trajectories?run=odd")
    await expect(page.locator(".question")).to_have_text(MARKUP)
    await expect(page.locator("[data-author=model] [data-role=plan] pre")).to_have_text(f"{MARKUP}\ufffd\ufffd")
    await expect(page.locator("main img, main script, main a[href^=javascript]")).to_have_count(0)

    async with page.expect_download() as download:
        await page.get_by_role("button", name="Export CSV").click()
    with (await (await download.value).path()).open(encoding="utf-8-sig", newline="") as file:
        questions = [row["question"] for row in csv.DictReader(file)]
    assert questions == [MARKUP, "'=1+1", "'+cmd", "'@SUM(A1)", "\t'=1", "a;'=1"]


async def test_the_playground_shows_an_episode_before_it_ends(console):
    page = console.page
    await index_documents(
        console.own.search, IndexCorpusRequest(), [Document(url="doc:1", title="Otters", text=MARKUP)]
    )
    await console.enter("caller")
    await page.get_by_role("link", name="Playground").click()
    await page.select_option("select[name=model]", "chat/m")
    await type_over(page, "textarea", "Where do otters live?")
    await page.keyboard.press("Enter")
    await expect(page.locator(".call")).to_contain_text("web_search")
    await expect(page.locator("[data-author=tool]")).to_contain_text(MARKUP)
    await expect(page.locator("[data-role=answer]")).to_have_count(0)
    console.may_answer.set()
    await expect(page.locator("[data-role=answer] pre")).to_have_text(MARKUP)
    await expect(page.locator("[role=status]")).to_contain_text("1 tool call")
    await expect(page.locator("main img, main script")).to_have_count(0)
