"""The console's view of an episode in an environment or a program, in a real Chromium."""

import json

import pytest
from playwright.async_api import expect

from afm.client.bulk_upload import put_trajectories
from afm.core.messages import SUMMARISE, SUMMARISED, Message, ToolCall
from afm.core.trajectory import Author, Branch, Segment, Trajectory
from afm.sdk import Call, Environment, tool
from afm_services.gateway.server import serve_gateway
from tests.support.command import ROOT
from tests.support.console import MARKUP, console_page, expect_to_fit_a_phone
from tests.support.environments import installed, play, task_in
from tests.support.programs import play_with, task_to

DIFF = f"--- a/page.sql\n+++ b/page.sql\n@@ -1,2 +1,2 @@\n select 1;\n--- a comment\n+{MARKUP}\n"
SCRIPTED_IMAGE = (
    b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"><script>top.document.title=1</script></svg>'
)


class Screen(Environment):
    replaces_observations = True

    async def start(self):
        self.question = "Buy a lamp."
        self.attach("start", (ROOT / "docs/images/console.png").read_bytes(), "image/png")
        return "Page: home"

    @tool
    async def click(self, name: str):
        """Clicks a link."""
        self.attach(name, SCRIPTED_IMAGE, "image/png") if name == MARKUP else self.attach(name, MARKUP)
        return f"Page: {name}"

    async def reply(self, text):
        return "The red one." if text.endswith("?") else None

    async def score(self, answer):
        return 1

    async def close(self):
        self.attach("changes", DIFF, "text/x-diff")


@pytest.fixture
async def page(platform):
    async with serve_gateway(platform.address, 0, platform.settings) as url, console_page(url) as opened:
        yield opened


def summarising():
    call = ToolCall(name=SUMMARISE, id="a", arguments_json='{"summary": "It is red."}')
    messages = (
        Message(role="user", content="Which lamp?"),
        Message(role="assistant", tool_calls=(call,)),
        Message(role="tool", tool_call_id="a", content=SUMMARISED),
        Message(role="assistant", content="The red one."),
    )
    segments = (Segment(author=Author.PROMPT, text="Which lamp?"), Segment(author=Author.MODEL, text="Red."))
    fields = {"id": "summary", "run": "summary", "dialect": "a2fm", "stop_reason": "answered", "given_messages": 1}
    return Trajectory(**fields, messages=messages, segments=segments, earlier_branches=(Branch(segments=segments),))


async def test_steps_are_shown_with_their_attachments_replaced_observations_and_branches(services, page, tmp_path):
    actions = Call("click", name="lamps"), Call("fly"), "Which one?", Call("click", name=MARKUP)
    with installed(tmp_path / "plugins", screen=Screen):
        episode = await play(services, task_in("screen"), *actions)
    stored = episode.model_copy(
        update={"id": "screen", "run": "screen", "stage": "check", "evaluation": "The solution"}
    )
    await put_trajectories(services.store, "default", [stored, summarising()])
    rows = page.locator(".transcript > li")

    await page.goto("/console/#/trajectories?run=screen")
    await expect(page.locator(".episode .facts").first).to_contain_text("Environmentscreen")
    assert await rows.evaluate_all("rows => rows.map(row => row.querySelector('b').textContent)") == [
        *("User", "Environment", "start"),
        *("Assistant", "Tool", "lamps"),
        *("Assistant", "Tool"),
        *("Assistant", "User"),
        *("Assistant", "Tool", MARKUP),
        *("Assistant", "changes"),
    ]
    steps = page.locator("[data-message=assistant] .author .muted")
    await expect(steps).to_have_text(["step 1", "step 2", "step 3", "step 4"])
    replaced = rows.filter(has_text="replaced later").locator("pre:visible")
    await expect(replaced).to_have_text(["Page: home", "Page: lamps"])
    await expect(page.locator(".episode h3")).to_contain_text("The solution")
    await expect(page.locator("[data-message=tool] pre").last).to_have_text(f"Page: {MARKUP}")
    await expect(page.locator("[data-line=removed]")).to_have_text("--- a comment")
    await expect(page.locator("[data-line=added]")).to_have_text(f"+{MARKUP}")

    widths = []
    for image in await page.locator(".attachment img").all():
        await image.scroll_into_view_if_needed()
        widths.append(await image.evaluate("image => image.decode().then(() => image.naturalWidth, () => 0)"))
    assert [width > 0 for width in widths] == [True, False]
    assert await page.title() != "1"
    await expect_to_fit_a_phone(page)

    await page.goto("/console/#/trajectories?run=summary")
    await expect(rows).to_contain_text(["Which lamp?", "It is red.", SUMMARISED, "New branch", "The red one."])


async def test_each_of_a_programs_branches_is_shown_with_its_own_conversation_and_tools(services, page):
    def calling(name, **arguments):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"

    turns = calling("ask_calculator", request=MARKUP), calling("run_python", code="print(2+2)"), "It is 4.", "4"
    episode = await play_with(services, task_to("delegate"), *turns)
    stored = episode.model_copy(update={"id": "two", "run": "two"})
    many = episode.model_copy(update={"id": "six", "run": "six", "earlier_branches": episode.earlier_branches * 5})
    await put_trajectories(services.store, "default", [stored, many])
    branches, roles = page.locator(".conversation"), ["System", "User", "Assistant", "Tool", "Assistant"]

    await page.goto("/console/#/trajectories?run=two")
    sampled = sum(len(segment.logprobs) for segment in episode.earlier_branches[0].segments)
    await expect(branches.first).to_contain_text(f"Branch 1 of 2 2 turns, {sampled} sampled tokens")
    await expect(branches.locator("> summary div")).to_have_text(
        [f"You calculate. → {MARKUP}", "You manage. → What is 2+2?"]
    )
    await expect(branches.locator(".author b")).to_have_text(roles * 2)
    await expect(page.locator(".tools > summary")).to_contain_text(["run_python", "ask_calculator"])
    await expect(branches.first.locator("[data-message=user] pre")).to_have_text(MARKUP)
    await expect_to_fit_a_phone(page)
    await page.click("#Tokens")
    await expect(branches.locator("[data-author=model] .tokens")).to_have_text([*turns[1:3], turns[0], turns[3]])

    await page.goto("/console/#/trajectories?run=six")
    await expect(branches).to_have_count(6)
    await expect(branches.locator(".author b")).to_have_text(roles)
    await branches.first.locator("> summary").click()
    await expect(branches.first.locator("[data-message=assistant] pre").last).to_have_text("It is 4.")
    assert await page.title() != "1"
