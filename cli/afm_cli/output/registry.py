"""Prints the registry's records: alias moves and lineage."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from afm_cli.output.terminal import show, show_json, show_table

if TYPE_CHECKING:
    from afm.ports.store import AliasMove, Artifact


def show_move(move: "AliasMove", as_json: bool) -> None:
    if as_json:
        show_json(move)
    else:
        show(f"{move.model}@{move.alias} is now {move.model}:{move.to_version} ({move.kind}).")


def show_lineage(lineage: Iterable["Artifact"]) -> None:
    made = [
        (
            artifact.id[:12],
            artifact.manifest.kind,
            " ".join(parent[:12] for parent in artifact.manifest.parents),
            " ".join(f"{name}={value}" for name, value in sorted(artifact.manifest.labels.items())),
        )
        for artifact in lineage
    ]
    show_table(["artifact", "kind", "made from", "labels"], made)
