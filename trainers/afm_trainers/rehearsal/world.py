"""A made-up world in which each mode has work that only it does well.

- fact: an island's emblem. There are few, so they can be remembered. Held-out questions use held-out wordings.
- sum: four or five digits, which a tiny model adds reliably only in written steps.
- lookup: where a courier lives. Held-out couriers appear only in the corpus, so they must be searched for.
- product: a three-digit number times a two-digit one, which needs code.

Every kind is asked with the same openings and closings, so only the core of a question says what it needs.
"""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pydantic import Field

from afm.core.habits import ToolName
from afm.core.records import Spec
from afm.core.tasks import Splits, Task
from afm.ports.search import Document

FACT, SUM, LOOKUP, PRODUCT = "fact", "sum", "lookup", "product"

_SHARES = {FACT: 0.3, SUM: 0.3, LOOKUP: 0.2, PRODUCT: 0.2}
_POOL_SHARES = {"test": 0.2, "validation": 0.1, "train": 0.7}

_OPENINGS = ("", "Please ", "Now ", "Kindly ", "Quick, ", "Hello, ", "Next, ", "Friend, ", "Well, ", "First, ")
_CLOSINGS = (".", " for me.", " today.", ", thanks.", " if you can.")
_CORES = {
    FACT: ("name the emblem of {}", "give the emblem of {}", "say which emblem {} has", "tell what {} has as emblem"),
    SUM: ("add up {}", "give the sum of {}", "work out {}"),
    LOOKUP: ("find where courier {} lives", "name the town of courier {}", "say where courier {} lives"),
    PRODUCT: ("multiply out {}", "give the product of {}", "compute {}"),
}
_ISLAND_PARTS = (("Bel", "Cor", "Dun", "Fal", "Gar", "Hol", "Kel", "Mor"), ("ava", "esk", "ina", "oth", "ury"))
_EMBLEMS = "otter heron lynx badger falcon salmon viper raven bison crane moose gecko walrus ibis marten puffin"
_TOWNS = "Ashby Brill Colne Diss Eype Frome Goole Hythe Iver Jarrow Keld Looe Mere Nairn Oban Perth"

ItemT = TypeVar("ItemT")


class RehearsalWorld:
    class Options(Spec):
        train_tasks: int = Field(default=10_000, ge=10, le=100_000)
        validation_tasks: int = Field(default=500, ge=10, le=1000)
        test_tasks: int = Field(default=2000, ge=10, le=2000)
        """A kind that runs out of distinct questions gives fewer than its share."""

    def __init__(self, options: Options, seed: int) -> None:
        self._sizes = {"train": options.train_tasks, "validation": options.validation_tasks, "test": options.test_tasks}
        self._seed = seed
        rng = random.Random(f"{seed} places")
        self._emblems = {"".join(parts): rng.choice(_EMBLEMS.split()) for parts in itertools.product(*_ISLAND_PARTS)}
        self._towns = {str(courier): rng.choice(_TOWNS.split()) for courier in range(1000, 10_000)}

    def documents(self) -> Iterator[Document]:
        for island, emblem in self._emblems.items():
            yield Document(url=f"isle:{island.lower()}", title="Emblem", text=f"Isle {island} has the {emblem}.")
        for courier, town in self._towns.items():
            yield Document(url=f"post:{courier}", title="Courier", text=f"{courier} lives in {town}.")

    def splits(self) -> Splits:
        rng = random.Random(f"{self._seed} tasks")
        digits = [*itertools.product("12345", repeat=4), *itertools.product("12345", repeat=5)]
        factors = [f"{large}*{small}" for large in range(100, 1000) for small in range(11, 100)]
        # What is dealt among the splits is what is held out: the wording of a fact, and the subject of the rest.
        fact_wordings = _deal(_wordings(FACT), rng)
        subjects = {
            SUM: _deal(["+".join(terms) for terms in digits], rng),
            LOOKUP: _deal(list(self._towns), rng),
            PRODUCT: _deal(factors, rng),
        }
        splits = {}
        for split, size in self._sizes.items():
            pairs = {FACT: list(itertools.product(fact_wordings[split], self._emblems))}
            for kind, pools in subjects.items():
                wordings, count = _wordings(kind), round(size * _SHARES[kind])
                asked = itertools.islice(itertools.cycle(pools[split]), count)
                pairs[kind] = list(dict.fromkeys((rng.choice(wordings), subject) for subject in asked))
            tasks = [
                self._task(f"{split}-{kind}-{number}", kind, wording, subject)
                for kind, pool in pairs.items()
                for number, (wording, subject) in enumerate(
                    rng.sample(pool, min(len(pool), round(size * _SHARES[kind])))
                )
            ]
            splits[split] = rng.sample(tasks, len(tasks))
        return Splits(**splits)

    def _task(self, task_id: str, kind: str, wording: str, subject: str) -> Task:
        solve: dict[str, Callable[[], object]] = {
            FACT: lambda: self._emblems[subject],
            SUM: lambda: sum(map(int, subject.split("+"))),
            LOOKUP: lambda: self._towns[subject],
            PRODUCT: lambda: int(subject[:3]) * int(subject[4:]),
        }
        return Task(
            id=task_id,
            question=wording.format(subject),
            answers=(str(solve[kind]()),),
            tags=(kind,),
            source=subject,
            needs={LOOKUP: (ToolName.SEARCH,), PRODUCT: (ToolName.CODE,)}.get(kind, ()),
        )


def _wordings(kind: str) -> list[str]:
    return ["".join(parts) for parts in itertools.product(_OPENINGS, _CORES[kind], _CLOSINGS)]


def _deal(items: Sequence[ItemT], rng: random.Random) -> dict[str, list[ItemT]]:
    shuffled = iter(rng.sample(items, len(items)))
    return {split: list(itertools.islice(shuffled, round(share * len(items)))) for split, share in _POOL_SHARES.items()}
