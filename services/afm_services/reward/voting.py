"""Majority voting among candidate answers."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence


async def majority(
    candidates: Sequence[str], wordings: Sequence[str | None], are_equal: Callable[[str, str], Awaitable[bool]] | None
) -> int:
    """The commonest spelling in the largest group. A wording of None is no vote, and a tie goes to the earliest."""
    alike: dict[str, list[int]] = {}
    for index, wording in enumerate(wordings):
        if wording is not None:
            alike.setdefault(wording, []).append(index)
    groups: list[list[int]] = []
    for members in alike.values():
        for group in groups if are_equal else ():
            if are_equal and await are_equal(candidates[members[0]], candidates[group[0]]):
                group += members
                break
        else:
            groups.append(members)
    spellings = Counter(candidates)
    largest = max(groups, key=len, default=[0])
    return max(largest, key=lambda index: spellings[candidates[index]])
