"""A data set's card. It holds counts and settings, and no text of a user, page or model."""

from afm.core.habits import Habits
from afm.recipe.distill import FiltersSpec
from afm.text.control_codes import printable
from afm_trainers.distill.funnel import Funnel

_CARD = """\
# {name}

{funnel.rows:,} rows from {funnel.kept:,} runs, in the {habits.dialect} dialect: {modes}.

- Written by: {sources}. No person has read or labelled these rows.
- Checked by: the {verifiers} verifier, against the answers in the tasks or the imported rows{trusted}.
- {funnel.self_corrected:,} runs corrected themselves, and stand here more than once.
- Tools: {tools}.
- {funnel.with_stock_sentences:,} runs have a stock sentence where the dialect demands a step that nobody took.
- The terms of the tasks, the pages and the teachers' models apply to it.

`trajectories.parquet` has one row for each lesson. Its `segments` each have an `author`: train on `model` alone.
{conversations}`afm_habits.json` says how the student is prompted.

## Funnel

| Stage | Entered | Dropped | Why |
|---|---|---|---|
{stages}

## Filters

```json
{filters}
```
"""
_CONVERSATIONS = """\
`conversations.parquet` has each row's `messages` and `tools`, in the same order, and the segments of its earlier turns.
In the native dialect a row has only messages: train on the assistant's, after the first `given_messages`.
"""


def dataset_card(
    name: str,
    funnel: Funnel,
    habits: Habits,
    filters: FiltersSpec,
    verifiers: list[str],
    sources: list[str],
    trusted: bool,
    has_conversations: bool,
) -> str:
    card = _CARD.format(
        name=name,
        funnel=funnel,
        habits=habits,
        verifiers=" or ".join(f"`{verifier}`" for verifier in verifiers),
        conversations=_CONVERSATIONS * has_conversations,
        trusted=", but for imported runs that were taken on trust" * trusted,
        sources=", ".join(sources),
        modes=", ".join(f"{count:,} {mode}" for mode, count in funnel.modes.items()),
        tools=", ".join(habits.tools.offered) or "none",
        stages="\n".join(f"| {' | '.join(row)} |" for row in funnel.table()),
        filters=filters.model_dump_json(by_alias=True, exclude_none=True, indent=2),
    )
    return printable(card)
