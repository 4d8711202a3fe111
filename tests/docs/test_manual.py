"""The manual's examples. The two walk-throughs are run, and the other pages are checked against the code."""

import asyncio
import json
import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import anyio.from_thread
import pytest
import typer
from markdown_it import MarkdownIt
from ruamel.yaml import YAML

from afm.core.habits import Limits
from afm.recipe import loading
from afm.runtime.settings import Settings
from afm_cli.host import serving
from afm_cli.main import app
from afm_operator.kinds import KINDS
from tests.support.command import ROOT, TINY_RUN, afm_here, report_of
from tests.support.models import HABITS, write_checkpoint
from tests.support.stand_ins import StandIn
from tests.support.team import teacher

PAGES = {page: MarkdownIt().parse(page.read_text()) for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]}


def examples(*languages, pages=PAGES):
    """Each fenced block, with the name of the file that the sentence before it gives it."""
    for page in pages:
        for at, token in enumerate(PAGES[page]):
            if token.type == "fence" and (not languages or token.info in languages):
                named = re.search(r"Save this as `(.+)`:$", PAGES[page][at - 2].content)
                yield token.info, token.content, named and Path(named[1])


def commands_in(script):
    return [(words, line) for line in script.replace("\\\n", " ").splitlines() if (words := shlex.split(line, True))]


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = (PAGES[page][at + 1].content for at, token in enumerate(PAGES[page]) if token.type == "heading_open")
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken, reached = [], set()
    for page, tokens in PAGES.items():
        targets = (part.attrs.get("href") or part.attrs.get("src") for token in tokens for part in token.children or ())
        for target in filter(lambda target: target and "://" not in target, targets):
            file, _, anchor = target.partition("#")
            file = (page.parent / file).resolve() if file else page
            reached |= {file} if page.name == "README.md" else set()
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {target}")
    assert broken == []
    assert set(PAGES) - reached == {ROOT / "README.md"}


def test_every_variable_is_a_setting():
    named = {
        name for page in PAGES for name in re.findall(r"\bAFM_([A-Z0-9]+(?:_[A-Z0-9]+)*)(?:\b|__)", page.read_text())
    }
    assert {name.lower() for name in named} == set(Settings.model_fields)


def test_every_command_parses():
    parsed = 0
    for words, line in (command for _, script, _ in examples("sh") for command in commands_in(script)):
        if starts := [at for at, word in enumerate(words) if re.fullmatch(r"(\.venv/bin/)?afm", word)]:
            if words[0] in ("helm", "kubectl") and words[starts[0] - 1] != "--":
                continue
            command, rest = typer.main.get_command(app), words[starts[0] + 1 :]
            rest = rest[: next((at for at, word in enumerate(rest) if word in ("&", ">", "|")), None)]
            while rest and rest[0] in getattr(command, "commands", ()):
                command = command.commands[rest.pop(0)]
            assert command.name, line
            command.make_context(line, rest)
            parsed += 1
    assert parsed > 40


def test_no_command_is_run_in_a_pod_that_has_no_key_to_the_store():
    scripts = "".join(script for _, script, _ in examples("sh"))
    pods = set(re.findall(r"kubectl exec \w+/afm-(\w+) -- afm ", scripts))
    assert "store" in pods
    assert not pods & {"gateway", "sandbox"}


def test_every_resource_is_valid():
    specs = {kind.name: kind.spec for kind in KINDS}
    documents = [document for _, text, _ in examples("yaml") for document in YAML(typ="safe").load_all(text)]
    resources = [document for document in documents if "spec" in document]
    recipe = YAML(typ="safe").load(ROOT / "recipes/quickstart.yaml")["spec"]
    for resource in resources:
        spec = {name: recipe if value == "..." else value for name, value in resource["spec"].items()}
        loading.strictly(specs[resource.get("kind", "AgentPipeline")], spec)
    assert len(resources) > 5


def test_every_field_of_a_resource_is_named():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in PAGES)))
    schemas = [kind.spec.model_json_schema() for kind in KINDS]
    parts = [part for schema in schemas for part in (schema, *schema.get("$defs", {}).values())]
    assert {field for part in parts for field in part.get("properties", ())} - words == set()


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a page in an empty folder, with these changes to its recipe. Gives what each command printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    printed, load_recipe = {}, loading.load_recipe

    def follow_page(name, changes, teacher_url=""):
        monkeypatch.setattr(loading, "load_recipe", lambda path, given: load_recipe(path, [*given, *changes]))
        blocks = examples(pages=[ROOT / "docs/start" / name])
        for _, text, file in blocks:
            if file:
                file.parent.mkdir(exist_ok=True)
                file.write_text(text)
                continue
            for (program, *words), line in commands_in(text.replace("https://HOST", teacher_url)):
                if program == "export":
                    monkeypatch.setenv(*words[0].split("=", 1))
                elif words == ["up"]:
                    printed["client"] = serve_to(next(blocks)[1])
                elif program != "pip":
                    # A model that has learned nothing gives no answer.
                    stated = re.search(r"# exits with (\d)", line)
                    code = int(stated[1]) if stated else int(words[0] == "ask")
                    printed[" ".join(words)] = afm_here(*words, code=code)
        return printed

    return follow_page


def serve_to(program):
    """Runs the program while `afm up` does, on free ports."""

    async def run_program(ready_line):
        address = re.search(r"gRPC on (\S+),", ready_line)[1]
        await asyncio.to_thread(exec, program.replace("127.0.0.1:50051", address), {})

    with mock.patch.object(serving, "_until_stopped", run_program):
        return afm_here("up", "--grpc-port", "0", "--http-port", "0")


def test_getting_started_ends_with_a_served_model(follow, tmp_path):
    printed = follow(
        "getting-started.md", [*TINY_RUN[3::2], "sft.epochs=1", "rl.steps=1", "agent.limits.outputTokens=8"]
    )
    assert "Would run: tasks, distill, base, sft, rl, evaluate, promote." in printed["run --dry-run"]
    assert report_of(tmp_path / ".afm")["promotion"]["decision"] == "pass"
    assert "Model: quickstart:2" in printed["ask Kindly compute 738*46."]
    assert printed["client"].endswith(" quickstart:2\n")


@pytest.fixture
def portal():
    """A loop in another thread, since a command needs the main one."""
    with anyio.from_thread.start_blocking_portal() as started:
        yield started


def test_a_model_is_taught_with_ones_own_documents_and_tool(follow, portal, tmp_path):
    def lead(brief):
        if brief.results:
            return f"That settles it.\nANSWER: {brief.results[-1].split()[-1]}"
        return "I must look.\n" + (
            f"TOOL: {brief.question.split()[2]}" if "stock" in brief.question else "SEARCH: deliveries"
        )

    teaching = teacher(
        thinker=lead, tool=lambda brief: f'{{"name": "stock", "arguments": {{"item": "{brief.request}"}}}}'
    )
    server = portal.call(StandIn(teaching, "127.0.0.1").start)
    checkpoint = write_checkpoint(tmp_path / "base", habits=HABITS.model_copy(update={"limits": Limits()}))
    changes = [f"model.pretrained={checkpoint}", "sft.epochs=1", "agent.limits.outputTokens=8"]
    follow("your-own-data.md", changes, server.url)
    portal.call(server.stop)
    taught = afm_here("trajectories", "--stage", "distill", "--json")
    answers = {(one["answer"], one["tool_calls"][0]["name"]) for one in map(json.loads, taught.splitlines())}
    assert answers
    assert answers <= {("700", "stock"), ("85", "stock"), ("12", "stock"), ("Tuesday", "web_search")}
    assert report_of(tmp_path / ".afm", "warehouse")["promotion"]["decision"] == "inconclusive"
