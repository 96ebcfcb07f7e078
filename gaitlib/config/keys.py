"""What names a sequence, and when two names mean one person."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import getitem
from typing import NamedTuple

from natsort import natsorted


class Key(NamedTuple):
    """Names one sequence. The defaults stand where a data set has one view or one scene.

    Within one data set, the takes are all numbers or all text, and so are the views: see `typed`.
    """

    subject: str
    condition: str = "nm"
    take: int | str = 1
    view: int | str = 90
    scene: int = 1

    @property
    def compared(self) -> Key:
        """The same for every spelling of this key."""
        subject, condition, take, view = (person(str(field)) for field in self[:4])
        return Key(subject, condition, take, view, self.scene)

    @property
    def label(self) -> str:
        return f"{self.subject} {self.condition}-{self.take} at {self.view}"


KEY = list(Key._fields)
NAMED = ["take", "view"]  # the fields that are numbers in some data sets, and names in others


def view_labels(views: Sequence[int | str]) -> dict[int | str, str]:
    """Numbers are angles, unless they count up by one as cameras do."""
    numbers = {int(view) for view in views if str(view).isdecimal()}
    unit = "" if any(number + 1 in numbers for number in numbers) else "°"
    return {view: f"{view}{unit}" if str(view).isdecimal() else str(view) for view in views}


def typed(values: Iterable[int | str]) -> Sequence[int | str]:
    """A data set's takes, or its views: numbers if all are, and otherwise text as it is spelt.

    So `000` is 0 in CASIA-B, and stays `000` beside `000-far`. One type sorts, and fits an array.
    """
    texts = list(map(str, values))
    return list(map(int, texts)) if all(map(str.isdecimal, texts)) else texts


def typed_keys(keys: Iterable[Key]) -> list[Key]:
    """All the keys of a data set, with their takes and views `typed`."""
    keys = list(keys)
    takes, views = typed(key.take for key in keys), typed(key.view for key in keys)
    return [
        Key(key.subject, key.condition, take, view, key.scene)
        for key, take, view in zip(keys, takes, views, strict=True)
    ]


def in_order(keys: Iterable[Key]) -> list[Key]:
    """In natural order. Ranking each field's few values is quicker than natsort on every key."""
    keys = list(keys)
    ranks = [
        {value: rank for rank, value in enumerate(natsorted(sorted(set(column))))}
        for column in zip(*keys, strict=True)
    ]
    return sorted(keys, key=lambda key: tuple(map(getitem, ranks, key, strict=True)))


def person(name: str) -> str:
    """The form in which subjects' names are compared: equal forms are one person.

    Case, Unicode encoding, stray spaces and a number's leading zeros make no difference.
    """
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", name).casefold())
    return re.sub(r"(?<!\d)0+(?=\d)", "", " ".join(folded.split()))


def one_spelling(names: Iterable[str]) -> dict[str, str]:
    """Each name and the one that stands for it: itself, unless the person has several."""
    people = defaultdict(set)
    for name in names:
        people[person(name)].add(name)
    return {
        name: min(unicodedata.normalize("NFC", each) for each in spelt) if len(spelt) > 1 else name
        for spelt in people.values()
        for name in spelt
    }
