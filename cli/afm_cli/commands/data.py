"""The commands `afm index`, `afm tasks`, `afm runs` and `afm trajectories`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from afm_cli.commands.options import (
    AnswerKey,
    AsJson,
    ContextKey,
    Encoding,
    Home,
    Include,
    Preset,
    Project,
    QuestionKey,
    Sheets,
    SourceKey,
    TagKeys,
    read_options,
)
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import print_stderr, show, show_json, show_table

if TYPE_CHECKING:
    from afm_cli.host.platform import Platform

app = typer.Typer()


@app.command()
def index(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="CORPUS",
            help="The documents to index: a folder of PDF, Word, HTML, Markdown and text files, a file with a row for "
            "each document, or a file in the SQuAD layout.",
        ),
    ],
    corpus: Annotated[
        str, typer.Option(help="The name to give the corpus. It replaces any corpus that had this name.")
    ] = "default",
    stemmer: Annotated[
        str,
        typer.Option(help="The language whose word endings searches ignore. With `none`, words must match exactly."),
    ] = "english",
    dense: Annotated[
        bool,
        typer.Option(
            "--dense", help="Also embed the documents with the E5 model, so that searches combine keywords and meaning."
        ),
    ] = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Build the search index of a local corpus."""
    from afm.client.bulk_upload import index_documents
    from afm.core.records import validated
    from afm.documents.corpus import read_documents
    from afm.ports.search import IndexCorpusRequest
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
    file: Annotated[Path, typer.Argument(help="The task file to read.")],
    preset: Preset = None,
    question_key: QuestionKey = None,
    answer_key: AnswerKey = None,
    context_key: ContextKey = None,
    source_key: SourceKey = None,
    solution_key: Annotated[
        str | None,
        typer.Option(help="The key or column that holds a worked solution, which is printed in the task's metadata."),
    ] = None,
    tag_keys: TagKeys = None,
    sheets: Sheets = None,
    encoding: Encoding = None,
    include: Include = None,
    home: Home = None,
) -> None:
    """Print the tasks of a task file as the platform reads them, one JSON line each."""
    from afm.readers.tasks import read_tasks, task_row

    reading = read_options(
        preset,
        question_key,
        answer_key,
        encoding,
        include,
        tag_keys,
        sheets,
        context_key=context_key,
        source_key=source_key,
        solution_key=solution_key,
    )
    for task in read_tasks(file, reading).tasks:
        show_json(task_row(task))


@app.command()
def runs(
    file: Annotated[Path, typer.Argument(help="The file of recorded agent runs to read.")],
    layout: Annotated[
        Literal["messages", "smolagents", "alpaca"] | None,
        typer.Option(
            help="The format of the file's rows: messages, smolagents or alpaca. Default: it is detected for each row."
        ),
    ] = None,
    encoding: Encoding = None,
    home: Home = None,
) -> None:
    """Print a file's teacher runs as the platform reads them, one JSON line each. Bad rows are named on stderr."""
    from afm.core.errors import InvalidInput
    from afm.readers.runs import BadRow, read_runs

    good = bad = 0
    for run in read_runs(file, layout, encoding):
        if isinstance(run, BadRow):
            bad += 1
            print_stderr(f"{run.place}: {run.problem}")
        else:
            good += 1
            show_json(run.model_dump(exclude_defaults=True))
    if not good:
        raise InvalidInput(f"{file} has no teacher run that can be read")
    if bad:
        print_stderr(f"Runs read: {good:,}. Rows left out: {bad:,}.")


@app.command()
def trajectories(
    run: Annotated[
        str,
        typer.Option(
            help="List only the trajectories of the run or evaluation with this name, or of one attempt, given as "
            "NAME/NUMBER. Default: those of all."
        ),
    ] = "",
    stage: Annotated[
        str,
        typer.Option(
            help="List only the trajectories of this stage: distill, rl, evaluate, promote, serve or eval. Default: "
            "those of all."
        ),
    ] = "",
    model: Annotated[
        str,
        typer.Option(
            help="List only the trajectories of this version, given as NAME:VERSION or NAME@ALIAS. Default: those of "
            "all."
        ),
    ] = "",
    mode: Annotated[
        str | None,
        typer.Option(
            help="List only the trajectories in this mode: instant, reasoning or agentic. Default: those in all."
        ),
    ] = None,
    verdict: Annotated[
        str | None,
        typer.Option(
            help="List only the trajectories with this verdict: correct, wrong or unscored. Default: any verdict."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most trajectories to print, oldest first.")] = 20,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """List stored trajectories. With --json, print each in full on one line."""
    from afm.client.paging import pages_of
    from afm.core.records import validated
    from afm.ports.runs import split_address
    from afm.ports.store import MAX_BATCH, ListTrajectoriesRequest, ListVersionsRequest

    rows: list[tuple[object, ...]] = []

    async def read(platform: "Platform") -> None:
        filters: dict[str, object] = {"project": project, "run": run, "stage": stage, "mode": mode, "verdict": verdict}
        if run.partition("/")[2].isdigit() and not await _names_a_run(platform, run):
            filters["run"], filters["attempt"] = split_address(run)
        if model:
            filters["model"] = (await platform.resolve(model)).checkpoint
        versions = () if as_json else await platform.services.store.list_versions(ListVersionsRequest(project=project))
        names = {version.checkpoint: version.reference for version in versions}
        request, left = validated(ListTrajectoriesRequest, {**filters, "page_size": min(limit, MAX_BATCH)}), limit
        async for page in pages_of(platform.services.store.list_trajectories, request):
            for found in page.trajectories[:left]:
                if as_json:
                    show_json(found)
                else:
                    outcome = found.answer[:40] or f"({found.stop_reason})"
                    author = names.get(found.model) or found.model[:12] or "-"
                    rows.append(
                        (found.run, found.stage, author, found.mode or "-", found.verdict, found.question[:80], outcome)
                    )
            if (left := left - len(page.trajectories)) <= 0:
                return

    on_platform(home, project, read)
    if not as_json:
        show_table(["run", "stage", "model", "mode", "verdict", "question", "answer"], rows)


async def _names_a_run(platform: "Platform", name: str) -> bool:
    """A program of your own may store trajectories under a name that looks like an attempt's address."""
    from afm.core.records import validated
    from afm.ports.store import ListTrajectoriesRequest

    request = validated(ListTrajectoriesRequest, {"project": platform.artifacts.project, "run": name, "page_size": 1})
    return bool((await platform.services.store.list_trajectories(request)).trajectories)
