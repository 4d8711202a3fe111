"""Commands for corpora, task files, recorded runs and trajectories."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from afm_cli.commands.options import AnswerKey, AsJson, Encoding, Home, Preset, Project, QuestionKey, reading_of
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import complain, show, show_json, show_table

if TYPE_CHECKING:
    from afm_cli.host.platform import Platform

app = typer.Typer()


@app.command()
def index(
    source: Annotated[Path, typer.Argument(metavar="CORPUS", help="JSONL, SQuAD layout, or a folder of documents.")],
    corpus: Annotated[str, typer.Option(help="The name to search it by. It replaces what had that name.")] = "default",
    stemmer: Annotated[str, typer.Option(help="The language whose word endings are ignored, or none.")] = "english",
    dense: Annotated[bool, typer.Option("--dense", help="Also embed it with E5, for hybrid retrieval.")] = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Build the search index of a local corpus."""
    from afm.client.bulk_upload import index_documents
    from afm.core.records import validated
    from afm.ports.search import IndexCorpusRequest
    from afm.readers.corpus import read_documents
    from afm_cli.output.progress import terminal_progress

    async def build(platform: "Platform") -> int:
        with terminal_progress() as progress:
            progress.start("index")
            indexed = await index_documents(
                platform.services.search, header, read_documents(source), lambda done: progress.update(done, None)
            )
        return indexed.documents

    header = validated(IndexCorpusRequest, {"project": project, "corpus": corpus, "stemmer": stemmer, "dense": dense})
    show(f"Indexed {on_platform(home, project, build):,} documents as the corpus {corpus!r}.")


@app.command()
def tasks(
    file: Path,
    preset: Preset = None,
    question_key: QuestionKey = None,
    answer_key: AnswerKey = None,
    encoding: Encoding = None,
    home: Home = None,
) -> None:
    """Print a file's tasks as they are read, one JSON line each."""
    from afm.readers.tasks import read_tasks

    for task in read_tasks(file, reading_of(preset, question_key, answer_key, encoding)).tasks:
        show_json(task.model_dump(exclude_defaults=True))


@app.command()
def runs(
    file: Path,
    layout: Annotated[
        Literal["messages", "smolagents", "alpaca"] | None, typer.Option(help="Default: what each row looks like.")
    ] = None,
    encoding: Encoding = None,
    home: Home = None,
) -> None:
    """Print a file's recorded runs as they are read, one JSON line each. Bad rows go to stderr."""
    from afm.core.errors import InvalidInput
    from afm.readers.runs import BadRow, read_runs

    good = bad = 0
    for run in read_runs(file, layout, encoding):
        if isinstance(run, BadRow):
            bad += 1
            complain(f"{run.place}: {run.problem}")
        else:
            good += 1
            show_json(run.model_dump(exclude_defaults=True))
    if not good:
        raise InvalidInput(f"{file} has no run that can be read")
    if bad:
        complain(f"Runs read: {good:,}. Rows left out: {bad:,}.")


@app.command()
def trajectories(
    run: Annotated[str, typer.Option(help="A recipe's name.")] = "",
    stage: Annotated[str, typer.Option(help="distill, rl, evaluate, promote or serve.")] = "",
    model: Annotated[str, typer.Option(help="NAME:VERSION or NAME@ALIAS.")] = "",
    mode: Annotated[str | None, typer.Option(help="instant, reasoning or agentic.")] = None,
    verdict: Annotated[str | None, typer.Option(help="correct, wrong or unscored.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to print, oldest first.")] = 20,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """List stored trajectories. With --json, print each whole, on one line."""
    from afm.core.records import validated
    from afm.ports.store import MAX_BATCH, ListTrajectoriesRequest, ResolveModelRequest

    rows: list[tuple[object, ...]] = []

    async def read(platform: "Platform") -> None:
        filters = {"project": project, "run": run, "stage": stage, "mode": mode, "verdict": verdict}
        store, left = platform.services.store, limit
        if model:
            wanted = validated(ResolveModelRequest, {"project": project, "reference": model})
            filters["model"] = (await store.resolve_model(wanted)).checkpoint
        while left and filters.get("page_token") != "":
            page = await store.list_trajectories(
                validated(ListTrajectoriesRequest, {**filters, "page_size": min(left, MAX_BATCH)})
            )
            filters["page_token"], left = page.next_page_token, left - len(page.trajectories)
            for found in page.trajectories:
                if as_json:
                    show_json(found)
                else:
                    outcome = found.answer[:40] or f"({found.stop_reason})"
                    rows.append(
                        (found.run, found.stage, found.mode or "-", found.verdict, found.question[:80], outcome)
                    )

    on_platform(home, project, read)
    if not as_json:
        show_table(["run", "stage", "mode", "verdict", "question", "answer"], rows)
