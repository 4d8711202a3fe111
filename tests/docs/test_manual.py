"""The manual's examples. The two walk-throughs are run, and the other pages are checked against the code."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from itertools import zip_longest
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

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
from afm_services.reward import text_match
from tests.support.chat_models import write_chat_checkpoint
from tests.support.command import ROOT, TINY_SIZES, afm_here, report_of
from tests.support.models import HABITS, write_checkpoint
from tests.support.stand_ins import StandIn
from tests.support.team import teacher

INDEX = ROOT / "docs/README.md"
PAGES = {
    page: MarkdownIt().parse(page.read_text())
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")]
}
SOURCE_PATH = re.compile(
    r"(?<![\w./-])(?:afm|benchmarks|charts|cli|docs|e2e|examples|infra|operators|protos|recipes|services|tests|trainers)"
    r"/(?![A-Z]+\b)[\w./-]*[\w/]"  # A word in capitals is a placeholder.
)


def examples(*languages, pages=PAGES):
    """Each fenced block, with the name of the file that the sentence before it gives it."""
    for page in pages:
        for at, token in enumerate(PAGES[page]):
            if token.type == "fence" and (not languages or token.info in languages):
                named = re.search(r"Save this as `(.+)`:$", PAGES[page][at - 2].content)
                yield token.info, token.content, named and Path(named[1])


def commands_in(script):
    return [(words, line) for line in script.replace("\\\n", " ").splitlines() if (words := shlex.split(line, True))]


def links_of(page):
    """The file and the anchor of each link and image that stays in the repository."""
    targets = (
        part.attrs.get("href") or part.attrs.get("src") for token in PAGES[page] for part in token.children or ()
    )
    for target in filter(lambda target: target and "://" not in target, targets):
        file, _, anchor = unquote(target).partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = (PAGES[page][at + 1].content for at, token in enumerate(PAGES[page]) if token.type == "heading_open")
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_the_index_and_the_index_to_every_page():
    assert (INDEX, "") in links_of(ROOT / "README.md")
    assert set(PAGES) - {file for file, _ in links_of(INDEX)} == {ROOT / "README.md", INDEX}


def test_every_source_path_exists():
    named = {(page.name, path) for page in PAGES for path in SOURCE_PATH.findall(page.read_text())}
    assert ("CONTRIBUTING.md", "afm/runtime/access/roles.py") in named
    # This one is the seccomp profile's place on a node.
    assert {(page, path) for page, path in named if not (ROOT / path).exists()} == {
        ("installing.md", "afm/sandbox.json")
    }


def test_no_page_has_a_path_of_its_authors_machine_or_pasted_shell_output():
    debris = re.compile(r"(?<![\w.$}/-])/(?:tmp|work|home|root|Users)/\w|^(?:real|user|sys)\t|\b[0-9a-f]{64}\b")
    assert debris.search("Report: /tmp/run/report.json")
    assert [(page.name, line) for page in PAGES for line in page.read_text().splitlines() if debris.search(line)] == []


def test_every_make_target_exists():
    targets = set(re.findall(r"[\w-]+(?=[\w -]*:(?!=))", (ROOT / "Makefile").read_text()))
    targets |= {f"bench-{name}" for name in ("NAME", *(module.stem for module in (ROOT / "benchmarks").glob("*.py")))}
    named = {name for page in PAGES for name in re.findall(r"(?:`|^)make ([\w-]+)", page.read_text(), re.MULTILINE)}
    assert "test-quick" in named
    assert named - targets == set()


def test_every_variable_is_a_setting():
    named = {
        name for page in PAGES for name in re.findall(r"\bAFM_([A-Z0-9]+(?:_[A-Z0-9]+)*)(?:\b|__)", page.read_text())
    }
    aliases = {
        alias.lower().removeprefix("afm_")
        for field in Settings.model_fields.values()
        for alias in getattr(field.validation_alias, "choices", ())
        if alias.lower().startswith("afm_")
    }
    named.remove("MODEL")  # The platform sets it, for a team's program.
    assert {name.lower() for name in named} == set(Settings.model_fields) | aliases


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
        loading.validate_strictly(specs[resource.get("kind", "AgentPipeline")], spec)
    assert len(resources) > 5


def test_the_contributing_guides_verifier_and_dialect_work():
    verifier, dialect, *_ = (text for _, text, _ in examples("python", pages=[ROOT / "CONTRIBUTING.md"]))
    defined = dict(vars(text_match))
    exec(verifier + dialect, defined)
    assert defined["contains_answer"]("It was Jane Austen.", ["Jane Austen"]) == 1
    assert defined["contains_answer"]("It was Janet.", ["Jane"]) == 0
    lookup = defined["LookupDialect"]()
    assert "<lookup>" in lookup.instructions(["web_search"])
    assert [call.name for call in lookup.read_turn("<lookup>author of Emma</lookup>").calls] == ["web_search"]


def section(page, heading):
    """The text from a heading to the next one."""
    text = (ROOT / "docs/operating" / page).read_text()
    return re.search(rf"^#+ {heading}\n(.*?)^#", text, re.MULTILINE | re.DOTALL)[1]


def fields_of(schema, part=None, prefix=""):
    """Each field's schema by its path, as in `steps[].weight`. A job's recipe and a model's canary are not entered."""
    part = schema if part is None else part
    if "$ref" in part:
        yield from fields_of(schema, schema["$defs"][part["$ref"].rpartition("/")[2]], prefix)
    if "items" in part:
        yield from fields_of(schema, part["items"], prefix.removesuffix(".") + "[].")
    for choice in part.get("anyOf", ()):
        yield from fields_of(schema, choice, prefix)
    for name, field in part.get("properties", {}).items():
        yield prefix + name, field
        if name not in ("recipe", "canary"):
            yield from fields_of(schema, field, f"{prefix}{name}.")


@pytest.mark.parametrize(
    ("name", "page"), [("TrainingJob", "pipelines.md"), ("AgentModel", "releases.md"), ("Promotion", "releases.md")]
)
def test_a_resources_table_has_its_fields_and_their_defaults(name, page):
    """These tables are written by hand. A pipeline's fields are the recipe's, whose reference is generated."""
    fields = dict(fields_of(next(kind for kind in KINDS if kind.name == name).spec.model_json_schema()))
    own = section(page, f"{name} fields")
    shown = {}
    for paths, defaults in re.findall(r"^\| (`.+?`) \|(.*?)\|", own, re.MULTILINE):
        shown |= zip_longest(re.findall(r"`(.+?)`", paths), defaults.replace("`", "").strip().split(", "))
    assert set(shown) - set(fields) == set()

    defaults = {path: fields[path].get("default") for path in shown}
    simple = {path: json.dumps(value).strip('"') for path, value in defaults.items() if value not in (None, "", [])}
    assert {path: shown[path] for path in simple} == simple

    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", own + section("pipelines.md", "Pods")))))
    assert {path for path in fields if path.rpartition(".")[2] not in quoted} == set()


@pytest.fixture
def follow(tmp_path, monkeypatch, capfd):
    """Follows a page in an empty folder, with changes for each recipe's name. Gives what each command printed.

    Output that the page shows must start with a line that some command has printed, but for its numbers.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    printed, shown, load_recipe = {}, [], loading.load_recipe

    def follow_page(name, changes, teacher_url=""):
        def changed_recipe(path, given):
            return load_recipe(path, [*given, *changes[load_recipe(path).name]])

        monkeypatch.setattr(loading, "load_recipe", changed_recipe)
        blocks = examples(pages=[ROOT / "docs/start" / name])
        for language, text, file in blocks:
            if language == "text":
                if not list(printed)[-1].startswith(("ask", "client")):  # The tiny model's answers are not the page's.
                    shown.append(text.splitlines()[0])
                continue
            if file:
                file.parent.mkdir(exist_ok=True)
                file.write_text(text)
                continue
            for (program, *words), line in commands_in(text.replace("https://HOST", teacher_url)):
                if program == "export":
                    monkeypatch.setenv(*words[0].split("=", 1))
                elif program == "cd":
                    monkeypatch.chdir(*words)
                elif program in ("mkdir", "python"):
                    subprocess.run([program, *words], check=True)
                elif words == ["up"]:
                    printed["client"] = serve_to(next(blocks)[1])
                elif program != "pip":
                    # A model that has learned nothing gives no answer.
                    stated = re.search(r"# exits with (\d)", line)
                    code = int(stated[1]) if stated else int(words[0] == "ask")
                    command = " ".join(words)  # A page may run it again, in another folder.
                    printed[command] = printed.pop(command, "") + afm_here(*words, code=code)
        lines = {
            shape_of(line) for output in (*printed.values(), capfd.readouterr().err) for line in output.splitlines()
        }
        assert [line for line in shown if shape_of(line) not in lines] == []
        return printed

    return follow_page


def shape_of(line):
    return " ".join(re.sub(r"\d+", "0", line).split())


def serve_to(program):
    """Runs the program while `afm up` does, on free ports."""

    async def run_program(ready_line):
        address = re.search(r"gRPC on (\S+),", ready_line)[1]
        await asyncio.to_thread(exec, program.replace("127.0.0.1:50051", address), {})

    with mock.patch.object(serving, "_until_stopped", run_program):
        return afm_here("up", "--grpc-port", "0", "--http-port", "0")


def test_getting_started_ends_with_a_served_model(follow, tmp_path):
    changes = [*TINY_SIZES, "sft.epochs=1", "rl.steps=1", "agent.limits.outputTokens=8"]
    stand_in = write_chat_checkpoint(tmp_path / "model", "qwen2_5")
    first = [f"model.pretrained={stand_in}", "agent.limits.outputTokens=12", "promote={floor: 0}"]
    printed = follow("getting-started.md", {"first-model": first, "quickstart": changes})
    stages = report_of(tmp_path / "first-model/.afm", "first-model")["stages"]
    assert (stages["sft"]["examples"], stages["tasks"]["test"]) == (160, 100)
    assert "Model: first-model:1" in printed["ask Shall we say the 3rd of March 2027?"]

    folder = tmp_path / "quickstart"
    report = report_of(folder / ".afm")
    assert report["promotion"]["candidate"] == "quickstart:2"
    assert "Model: quickstart:2" in printed["ask Kindly compute 738*46."]
    assert printed["client"].endswith(" quickstart:2\n")

    # That gate asked for nothing. With the recipe's own floor, it must refuse a model that has learned nothing.
    floor = YAML(typ="safe").load(folder / "recipe.yaml")["spec"]["promote"]["floor"]
    assert report["evaluations"]["rl"]["accuracy"] < floor
    changes.append(f"promote={{floor: {floor}, minTasks: 10, alias: strict}}")
    afm_here("run", code=3)
    assert report_of(folder / ".afm")["promotion"]["decision"] == "fail"
    assert "production" in printed["models quickstart"]
    assert "strict" not in afm_here("models", "quickstart")


@pytest.fixture
def portal():
    """A loop in another thread, since a command needs the main one."""
    with anyio.from_thread.start_blocking_portal() as started:
        yield started


def test_a_model_is_taught_with_ones_own_documents_and_tool(follow, portal, tmp_path):
    def lead(prompt):
        if prompt.results:
            return f"That settles it.\nANSWER: {prompt.results[-1].split()[-1]}"
        return "I must look.\n" + (
            f"TOOL: {prompt.question.split()[2]}" if "stock" in prompt.question else "SEARCH: deliveries"
        )

    teaching = teacher(
        thinker=lead, tool=lambda prompt: f'{{"name": "stock", "arguments": {{"item": "{prompt.request}"}}}}'
    )
    server = portal.call(StandIn(teaching, "127.0.0.1").start)
    checkpoint = write_checkpoint(tmp_path / "base", habits=HABITS.model_copy(update={"limits": Limits()}))
    changes = [f"model.pretrained={checkpoint}", "sft.epochs=1", "agent.limits.outputTokens=8"]
    follow("your-own-data.md", {"warehouse": changes}, server.url)
    portal.call(server.stop)
    taught = afm_here("trajectories", "--stage", "distill", "--json")
    answers = {(one["answer"], one["tool_calls"][0]["name"]) for one in map(json.loads, taught.splitlines())}
    assert answers
    assert answers <= {("700", "stock"), ("85", "stock"), ("12", "stock"), ("Tuesday", "web_search")}
    assert report_of(tmp_path / ".afm", "warehouse")["promotion"]["decision"] == "inconclusive"


def test_the_route_without_a_key_or_a_download_distils_without_the_student(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for _, text, file in examples(pages=[ROOT / "docs/start/your-own-data.md"]):
        if file:
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
    assert "Would run: tasks, distill, base, sft" in afm_here("run", "offline.yaml", "--dry-run")

    student = ["--set", "model.scratch=null", "--set", "model.pretrained=nobody/nothing"]
    with mock.patch("afm_trainers.pipeline.preflight.check_model", side_effect=AssertionError):
        assert "Would run: tasks, distill." in afm_here("distill", "offline.yaml", "--dry-run", *student)

    caplog.clear()
    assert "has no entry 'teacher'" in afm_here("distill", "--dry-run", "--set", "agent.tools.offered=[web_search]")
    assert caplog.text.count("The gate will be inconclusive") == 1
