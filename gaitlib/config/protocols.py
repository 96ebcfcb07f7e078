"""Who trains and who is tested, and under which protocols."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd
from natsort import natsorted

from gaitlib import GaitError
from gaitlib.config import pairings
from gaitlib.config.datasets import Dataset, Protocol, Takes
from gaitlib.config.keys import Key, in_order, person
from gaitlib.config.settings import Settings

# 1-20, p1-p20 or p1-20, and 1-19/2 for every second. What stands around the number is the same at
# both ends.
RANGE = re.compile(
    r"(?P<before>.*?)(?P<first>\d+)(?P<after>\D*?) ?[-\u2013] ?(?P=before)?(?P<last>\d+)(?P=after)"
    r"(?:/(?P<step>[1-9]\d*))?"
)
LONG_RUN = 10  # of every second number, before it is written as a range


class Split(NamedTuple):
    train: list[Key]
    test: list[Key]


def subjects_of(keys: Iterable[Key]) -> list[str]:
    return natsorted({key.subject for key in keys})


def select(subjects: list[str], wanted: list[str], as_spelt: bool = False) -> list[str]:
    """The subjects named, or numbered within a range such as 001-074 or P01-P20."""
    chosen = set().union(*_meant_by(wanted, subjects, as_spelt))
    return [subject for subject in subjects if person(subject) in chosen]


def _meant_by(names: list[str], subjects: list[str], as_spelt: bool = False) -> list[set[str]]:
    """For each name, the people whom it means."""
    people = set(map(person, subjects))
    series: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)  # by the text around a number
    for each in people:
        for number in re.finditer(r"\d+", each):
            series[each[: number.start()], each[number.end() :]][int(number[0])] = each
    kinds = [around for around in series if not re.search(r"\d", "".join(around))]

    def meant(name: str) -> set[str]:
        if name in people:
            return {name}
        if not (span := RANGE.fullmatch(f"{name}-{name}" if name.isdecimal() else name)):
            return set()
        around = span["before"], span["after"]
        # Bare numbers also stand for P01 and P02, if all numbered names are of that one kind.
        stands_in = not (as_spelt or any(around)) and len(kinds) == 1
        numbered = series.get(kinds[0] if stands_in else around, {})
        numbers = range(int(span["first"]), int(span["last"]) + 1, int(span["step"] or 1))
        candidates = numbered if numbers[len(numbered) :] else numbers  # whichever are fewer
        return {numbered[n] for n in candidates if n in numbered and n in numbers}

    return [meant(person(name)) for name in names]


def as_ranges(subjects: list[str]) -> str:
    """001, 002, 003, 007 becomes "001-003, 007", and a long run of every second "002-098/2"."""
    forms = [re.fullmatch(r"(\d+)([a-z]*)", subject) for subject in subjects]

    def end_of_run(at: int, step: int) -> int:
        while at + 1 < len(forms) and (this := forms[at]) and (following := forms[at + 1]):
            if (int(following[1]), following[2]) != (int(this[1]) + step, this[2]):
                break
            at += 1
        return at

    parts, start = [], 0
    while start < len(subjects):
        end, step = end_of_run(start, 1), ""
        if (far := end_of_run(start, 2)) - start >= LONG_RUN:
            end, step = far, "/2"
        parts.append(f"{subjects[start]}-{subjects[end]}{step}" if end > start else subjects[start])
        start = end + 1
    return ", ".join(parts)


def split(
    keys: Iterable[Key], settings: Settings, trains: bool = True, seen: Sequence[str] = ()
) -> Split:
    """The one place where a split and its protocols are checked.

    With `validation_subjects`, that many training subjects replace the test subjects.
    Unless it `trains`, the data need hold no training subject, and by default all are tested.
    Those whom an inherited model has `seen` in training are never tested.
    Probes without labels go with the test subjects.
    """
    keys, dataset = in_order(keys), settings.entry()
    _check_partition(settings, dataset, trains)
    subjects = subjects_of(labelled(keys, dataset))
    # Validation subjects come from the training side, which a scored model then needs too.
    train, test = sides(subjects, settings, trains or bool(settings.validation_subjects))
    if held_out := settings.validation_subjects:
        fold = max(settings.validation_fold, 1)
        end = len(train) - held_out * (fold - 1)
        if end < held_out:
            raise GaitError(
                f"validation_fold={fold} with validation_subjects={held_out} requires at least"
                f" {fold * held_out} training subjects, got {len(train)}. Set train_subjects."
            )
        train, test = train[: end - held_out] + train[end:], train[end - held_out : end]
    test = _unseen(test, seen, settings)
    for side, chosen in ({"training": train, "test": test} if trains else {"test": test}).items():
        if len(chosen) < 2:
            raise GaitError(
                f"The split has {'only one' if chosen else 'no'} {side}"
                f" subject{'' if chosen else 's'}, and needs two or more. The data holds subjects"
                f" {as_ranges(subjects):.200}. Set train_subjects and test_subjects"
                + (", or stop at --until modalities." if trains else ".")
            )
    embedded = {*test} if held_out else {*test, dataset.unlabelled}
    train_keys, test_keys = (
        [key for key in keys if key.subject in side] for side in (set(train), embedded)
    )
    sequences = pd.DataFrame(labelled(test_keys, dataset))
    if settings.gallery:
        _check_takes(settings, pd.DataFrame(keys), sequences)
    for protocol in protocols_for(dataset, sequences).values():
        pairings.check(protocol, sequences)
    return Split(train_keys, test_keys)


def labelled(keys: Iterable[Key], dataset: Dataset) -> list[Key]:
    """Those that show a known person."""
    return [key for key in keys if key.subject != dataset.unlabelled]


def _without(subjects: list[str], others: list[str]) -> list[str]:
    taken = set(others)
    return [subject for subject in subjects if subject not in taken]


def _unseen(test: list[str], seen: Sequence[str], settings: Settings) -> list[str]:
    known = select(test, list(seen))
    if known and (select(known, settings.test_subjects) or len(test) - len(known) < 2):
        raise GaitError(
            f"The model was trained on {as_ranges(known):.200}, so they cannot be tested. Name"
            " other people in test_subjects."
        )
    return _without(test, known)


def sides(
    subjects: list[str], settings: Settings, trains: bool = True
) -> tuple[list[str], list[str]]:
    """The training and the test subjects, before any are held out for validation."""
    dataset = settings.entry()
    lists = dataset.train_subjects, dataset.test_subjects
    # A published split that spells some names out means its numbers too: 00001 is not 00001train.
    spelt = any(letter.isalpha() for names in lists for name in names for letter in name)
    as_spelt = spelt and not (settings.train_subjects or settings.test_subjects)
    train, test = (select(subjects, names, as_spelt) for names in lists)
    only_tested = not trains and test == subjects
    named = settings.test_subjects + ([] if only_tested else settings.train_subjects)
    for name, people in zip(named, _meant_by(named, subjects), strict=True):
        if not people:
            raise GaitError(
                f"The split names {name}, but the data holds subjects {as_ranges(subjects):.200}."
                + ("" if trains else " If all of them are test subjects, set test_subjects.")
            )
    if overlap := natsorted(set(train) & set(test)):
        raise GaitError(f"The training and test subjects overlap: {as_ranges(overlap):.200}.")
    if not dataset.train_subjects:
        if dataset.test_subjects:  # a partition file leaves out whomever it does not list
            train = _without(subjects, test) if named or not settings.partition else []
        elif not settings.data:
            train = subjects[: settings.walkers.train_subjects]
        elif trains:
            train = subjects[: len(subjects) // 2]
    return train, test if dataset.test_subjects else _without(subjects, train)


def _check_partition(settings: Settings, dataset: Dataset, trains: bool) -> None:
    """Where the published split is a file, none that we make up may pass for it."""
    if settings.dataset_label != settings.dataset:
        return
    file = f"OpenGait's {dataset.partition_file or 'partition file'}"
    # Features alone are of test subjects, but a run is given the whole data set.
    needs_split = dataset.partition_file and (trains or settings.model)
    if needs_split and not (dataset.train_subjects or dataset.test_subjects):
        raise GaitError(
            f"The split of {settings.dataset} follows no rule. Give {file} with --set"
            " partition=FILE, or set train_subjects and test_subjects."
        )
    unlisted = any(each.needs_list and not each.listed for each in dataset.protocols.values())
    if unlisted and not settings.validation_subjects:
        raise GaitError(
            f"The probes of {settings.dataset} are the PROBE_SET of {file}"
            + (f", which {settings.partition} lacks." if settings.partition else ".")
            + " Give it with --set partition=FILE."
        )


def _check_takes(settings: Settings, everyone: pd.DataFrame, tested: pd.DataFrame) -> None:
    """A slip in the user's own gallery or probes would drop sequences without a trace."""
    for side, wanted in (("gallery", settings.gallery), ("probes", settings.probes)):
        for name, takes in wanted.items():
            held, probed = (
                table["take"][pairings.among(table["condition"], [name])]
                for table in (everyone, tested)
            )
            if held.empty:
                known = sorted(set(everyone["condition"]))
                nearest = difflib.get_close_matches(name.lower(), known, 1, 0)[0]
                raise GaitError(
                    f"{side}.{name}: the data has no such condition, only {', '.join(known)}."
                    f" Did you mean {nearest}?"
                )
            if absent := [take for take in takes if not pairings.among(held, [take]).any()]:
                has = str(natsorted(set(held.tolist())))
                raise GaitError(
                    f"{side}.{name}: nobody has take {absent[0]}. The data has {has:.300}."
                )
            if takes and not pairings.among(probed, takes).any():
                raise GaitError(f"{side}.{name}: no test subject has any of the takes {takes}.")


def protocols_for(dataset: Dataset, sequences: pd.DataFrame) -> dict[str, Protocol]:
    """The data set's own, or else: the first half of the normal takes against everything else."""
    if dataset.protocols:
        return dataset.protocols
    takes: Takes = {
        str(condition): natsorted(set(group.tolist()))
        for condition, group in sequences.groupby("condition")["take"]
    }
    names = dataset.roles.get("nm", ["nm"])
    normal = [condition for condition in takes if condition in names or len(takes) == 1]
    if not normal:
        raise GaitError(
            f"The gallery is empty: none of {', '.join(takes)} is called {' or '.join(names)}. Set"
            " gallery and probes."
        )
    name = normal[0]
    half = max(len(takes[name]) // 2, 1)
    probes = {name: takes[name][half:]} | {other: takes[other] for other in takes if other != name}
    return {"first-half": Protocol(gallery={name: takes[name][:half]}, probes={**probes})}
