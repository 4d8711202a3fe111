"""A recipe's table of modes: what is sampled for it, and how the commands and the pages show it."""

import json
from itertools import groupby

import pytest
from playwright.async_api import expect

from afm.core.errors import InvalidInput
from afm.runtime.settings import Settings
from afm_cli.host.platform import open_platform
from afm_cli.output.progress import TerminalProgress
from afm_services.gateway.server import serve_gateway
from afm_services.model.engine.scheduler import BatchScheduler
from tests.support.chat_models import write_chat_checkpoint
from tests.support.command import afm_here, overrides
from tests.support.console import MARKUP, cells_of, console_page, expect_to_fit_a_phone, follow

TASKS = 8


@pytest.fixture
def run(tmp_path):
    """The model thinks and has no tool, so it has two modes. Its answers are random."""
    rows = [
        {"id": f"t{n}", "question": f"{n:03} " * 60, "answer": "?", "tags": [MARKUP if n % 2 else "__proto__"]}
        for n in range(4 * TASKS)
    ]
    (tmp_path / "tasks.json").write_text(json.dumps(rows))
    spec = {
        "tasks": {"file": "tasks.json", "validationShare": 0.4, "testShare": 0.4},
        "agent": {"dialect": "native", "instructions": "", "tools": {"offered": []}, "limits": {"outputTokens": 4}},
        "model": {"pretrained": str(write_chat_checkpoint(tmp_path / "model"))},
        "evaluate": {"forcedModes": True, "split": "validation", "maxTasks": TASKS, "concurrency": 1},
    }
    recipe = {"apiVersion": "afm.dev/v1alpha1", "kind": "AgentPipeline", "metadata": {"name": "modes"}, "spec": spec}
    (tmp_path / "modes.yaml").write_text(json.dumps(recipe))
    return lambda *settings: afm_here("eval", tmp_path / "modes.yaml", *overrides(*settings), "--home", tmp_path)


def test_a_tasks_modes_share_its_prompt_resume_and_leave_the_test_tasks_alone(run, tmp_path, monkeypatch):
    add, update, prompts, engines = BatchScheduler.add, TerminalProgress.update, [], set()

    def noting(self, generations):
        engines.add(self)
        prompts.extend(tuple(one.tokens) for one in generations if len(one.tokens) > 240)
        add(self, generations)

    def failing_half_way(self, done, total, note=""):
        if done == 3 * TASKS // 2 + 1 and len(engines) == 1:
            raise InvalidInput("Interrupted")
        update(self, done, total, note)

    monkeypatch.setattr(BatchScheduler, "add", noting)
    monkeypatch.setattr(TerminalProgress, "update", failing_half_way)
    with pytest.raises(InvalidInput, match="Interrupted"):
        run()
    printed = run()
    assert [len(list(same)) for _, same in groupby(prompt[:100] for prompt in prompts)] == [3] * 4 + [4] + [3] * 3
    assert sum(engine.computed_tokens for engine in engines) < 0.5 * sum(map(len, prompts))
    assert "Adaptive base against each mode, paired on 8 tasks" in printed

    report = json.loads(afm_here("report", "modes", "--json", "--home", tmp_path))
    assert (list(report["modes"]["base"]["forced"]), report["evaluations"]["base"]["tasks"]) == (
        ["instant", "reasoning"],
        TASKS,
    )
    task_set = tmp_path / "artifacts/default" / report["stages"]["tasks"]["artifacts"]["tasks"]
    validation = {json.loads(line)["id"] for line in (task_set / "validation.jsonl").read_text().splitlines()}
    episodes = list(map(json.loads, afm_here("trajectories", "--json", "--limit", 99, "--home", tmp_path).splitlines()))
    assert (len(episodes), {one["task_id"] for one in episodes} <= validation) == (3 * TASKS, True)

    run("evaluate={maxTasks: 2}")
    compared = afm_here("compare", "modes/2", "modes/3", "--home", tmp_path)
    assert "modes/3: It was evaluated on test tasks, and modes/2 was not." in compared


@pytest.fixture
def html(run, tmp_path):
    run()
    afm_here("report", "modes", "--html", tmp_path / "page.html", "--home", tmp_path)
    return (tmp_path / "page.html").read_text()


async def test_the_page_and_the_console_plot_the_modes_and_keep_a_slices_name_as_text(html, tmp_path):
    settings, captions = Settings(home=tmp_path), ["All tasks", MARKUP, "__proto__"]
    async with (
        open_platform(settings, "default") as platform,
        serve_gateway(platform.address, 0, settings) as url,
        console_page(url) as page,
    ):
        await expect(page.locator("tr", has_text="modes")).to_contain_text("on validation tasks")
        await follow(page, "modes")
        await expect(page.locator(".costs figcaption")).to_have_text(captions)
        await expect(page.locator(".costs").first.locator(".shape")).to_have_count(4)
        await expect(cells_of(page, "Forced reasoning").first).to_contain_text("0.0% (0.0-")
        await expect_to_fit_a_phone(page)
        await follow(page, "Forced")
        await expect(page.locator(".list .badge", has_text="forced")).to_have_count(2 * TASKS)

        report = await page.context.browser.new_page()
        await report.set_content(html)
        await expect(report.locator(".costs figcaption")).to_have_text(captions)
        await expect(report.locator(".costs").first).to_contain_text("none right")
        await expect(report.locator("img, script")).to_have_count(0)
        await expect_to_fit_a_phone(report)
