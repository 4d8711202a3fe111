"""A version's model card, in Markdown. Whatever a user wrote stands in a code span or block, where it is only text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from afm.core.habits import HABITS_FILE, NATIVE, Habits
from afm.ports.store import Kind
from afm.text.control_codes import printable
from afm_trainers.evaluation.report_tables import summary_table
from afm_trainers.export.provenance import Provenance

PROVENANCE_FILE = "afm_provenance.json"

_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+", re.ASCII)
_USE = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained("."), AutoTokenizer.from_pretrained(".")
```

```sh
vllm serve . --max-model-len {context_length}
```"""


def model_card(provenance: Provenance, habits: Habits) -> str:
    sections = [_summary(provenance), _use(habits), _lineage(provenance), _data(provenance)]
    sections += [_evaluations(provenance), _gates(provenance), _releases(provenance)]
    return printable("\n\n".join(part for section in sections for part in section) + "\n")


def _origin(provenance: Provenance) -> str:
    """Of the weights. A teacher is in the lineage too, and gave none."""
    checkpoints = {one.id: one for one in provenance.lineage if one.kind == Kind.CHECKPOINT}
    first = provenance.lineage[0]
    while earlier := [one for one in first.parents if one in checkpoints and one != first.labels.get("teacher")]:
        first = checkpoints[earlier[0]]
    return first.labels.get("origin", "")


def _summary(provenance: Provenance) -> Iterator[str]:
    model = provenance.model
    origin = _origin(provenance)
    base = f"base_model: {json.dumps(origin)}\n" if _HUB_NAME.fullmatch(origin) else ""
    yield f"---\nlibrary_name: transformers\npipeline_tag: text-generation\n{base}---"
    yield f"# {_code(model.reference)}"
    made = f"The stage {_code(model.stage)} of the run {_code(model.run)} made it" if model.run else "No run made it"
    aliases = f"had the alias {_codes(model.aliases)}" if model.aliases else "had no alias"
    yield (
        f"This is version {model.version} of the agent model {_code(model.model)}, from the project "
        f"{_code(provenance.project)}. {made}, and it was registered on {model.created:%F}. When it was exported, it "
        f"{aliases}. `{PROVENANCE_FILE}` has the records behind this card in full. The terms of the model that it "
        "started from, and of its data and any teacher, apply to it."
    )


def _use(habits: Habits) -> Iterator[str]:
    yield "## Use"
    yield "In this folder:"
    yield _USE.format(context_length=habits.limits.context_length)
    sampling = _settings(habits.sampling.model_dump(exclude_none=True))
    yield (
        f"`{HABITS_FILE}` has the settings with which it was evaluated, and other programs do not read that file. It "
        f"gives the sampling parameters {sampling}."
    )
    if tools := _codes(habits.tools.offered):
        yield f"The model's tools are {tools}. It only writes its calls: the program around it must run them."
    if habits.dialect == NATIVE:
        yield "It is spoken to through its chat template, which is in this folder."
        yield from ["Its system prompt is:", _block(habits.instructions)] if habits.instructions else ()
    else:
        yield f"It writes in the `{habits.dialect}` dialect. Give it this text to complete, with no chat template:"
        yield _block(habits.prompt("QUESTION"))


def _lineage(provenance: Provenance) -> Iterator[str]:
    yield "## Lineage"
    rows = [
        (_id(one.id), _code(one.kind), _codes(one.names), " ".join(map(_id, one.parents)), _settings(one.labels))
        for one in provenance.lineage
    ]
    yield _table(["Artifact", "Kind", "Names", "Made from", "Labels"], rows)


def _data(provenance: Provenance) -> Iterator[str]:
    yield "## Data"
    for one in provenance.lineage:
        if one.tasks:
            counts = ", ".join(f"{count:,} in {_code(split)}" for split, count in one.tasks.items())
            yield f"The {'selection of tasks for RL' if one.parents else 'task set'} {_id(one.id)} has {counts}."
        elif one.card:
            yield f"The data set {_id(one.id)} has this card:"
            yield _block(one.card)
        if "erased-rows" in one.labels:
            yield f"Rows have been erased from {_id(one.id)}. The model may have been trained on them before that."
    yield "The store has no record of what the first checkpoint of the lineage was trained on, if on anything."


def _evaluations(provenance: Provenance) -> Iterator[str]:
    yield "## Evaluations"
    for one in reversed(provenance.evaluations):
        file = f", from {_code(one.labels['tasks'])}" if "tasks" in one.labels else ""
        greedy = ", at temperature 0" if one.labels.get("sampling") == "greedy" else ""
        tasks = f"{one.metrics.tasks:,} {'validation' if one.labels.get('split') == 'validation' else 'test'} tasks"
        yield f"On {one.created:%F}, on {tasks} of the set {_id(one.task_set)}{file}{greedy}:"
        table = summary_table({_code(provenance.model.reference): one.metrics}, quote=_code)
        yield _table(table.headers, table.rows)
    if not provenance.evaluations:
        yield "The store has no evaluation of this version."


def _gates(provenance: Provenance) -> Iterator[str]:
    yield "## Gates"
    for gate in reversed(provenance.gates):
        evidence = gate.evidence
        against = f"against {_code(evidence.against)}" if evidence.against else "with nothing to compare it with"
        file = f", on {_code(evidence.task_file)}" if evidence.task_file else ""
        limits = evidence.gate.model_dump(by_alias=True, exclude_none=True, exclude={"alias"})
        yield (
            f"**{evidence.decision.capitalize()}** on {gate.created:%F}, for the alias {_code(evidence.alias)}, "
            f"{against}{file}. The evidence is {_id(gate.id)}, and the limits were {_settings(limits)}."
        )
        yield _block("\n".join(f"{reason}." for reason in evidence.reasons))
    if not provenance.gates:
        yield "No gate has judged this version."


def _releases(provenance: Provenance) -> Iterator[str]:
    yield "## Releases"
    moves = [
        (
            f"{move.created:%F %H:%M}",
            _code(move.alias),
            f"{move.from_version or 'none'} to {move.to_version}",
            move.kind.value,
            _code(move.reason) or _id(move.evidence),
        )
        for move in provenance.moves
    ]
    headers = ["Moved (UTC)", "Alias", "Versions", "By", "Evidence or reason"]
    yield _table(headers, moves) if moves else "This version has never had an alias."
    decisions = [
        (f"{one.time:%F %H:%M}", _code(one.promotion), _code(one.point), one.decision.value, _codes(one.reasons))
        for one in provenance.decisions
    ]
    if decisions:
        yield _table(["Decided (UTC)", "Promotion", "At", "Decision", "Why"], decisions)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Renderers disagree on how a bar is escaped in a cell, so a broken bar stands in for it."""
    lines = (headers, ["---"] * len(headers), *rows)
    return "\n".join("| " + " | ".join(cell.strip().replace("|", "¦") for cell in line) + " |" for line in lines)


def _settings(values: Mapping[str, object]) -> str:
    return _codes(f"{name}={value}" for name, value in values.items())


def _id(artifact: str) -> str:
    return _code(artifact[:12])


def _codes(texts: Iterable[str]) -> str:
    return ", ".join(map(_code, texts))


def _code(text: str) -> str:
    line, ticks = " ".join(text.split()), _more_ticks_than_in(text)
    padding = " " * ("`" in line)
    return line and f"{ticks}{padding}{line}{padding}{ticks}"


def _block(text: str) -> str:
    fence = _more_ticks_than_in(text).ljust(3, "`")
    return f"{fence}text\n{text}\n{fence}"


def _more_ticks_than_in(text: str) -> str:
    return max(re.findall("`+", text), default="") + "`"
