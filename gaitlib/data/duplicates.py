"""Keep one recording from counting twice, and two people from counting as one."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pandas as pd

from gaitlib import GaitError
from gaitlib.config import pairings
from gaitlib.config.datasets import Dataset
from gaitlib.config.keys import Key, in_order
from gaitlib.data import leakage, signatures, store
from gaitlib.data.scanning import Found

MERGED = "taken to be one person in several directories"


def skip_copies(
    usable: dict[Key, Found], directory: Path, dataset: Dataset, is_custom: bool
) -> dict[Key, Found]:
    """Return `usable` without the copies, each of which gets its reason as its `problem`.

    Args:
        directory: The store that holds the sequences' frames.
        is_custom: Whether to find copies in any form. In a benchmark only identical frames count,
            and only where they could be matched with each other, so that scores stay comparable.
    """
    keys = in_order(usable)
    sequences = [usable[key] for key in keys]
    first_indices: dict[str, int] = {}
    matches = []
    for index, found in enumerate(sequences):
        found.checksum = store.content_digest([found.frames])
        first_index = first_indices.setdefault(found.checksum, index)
        if first_index == index:
            continue
        if is_custom or _could_be_matched(keys[index], keys[first_index], dataset):
            matches.append(leakage.Match(index, first_index, is_copy=True))
        else:
            found.notes.append(f"used as published, though a copy of {keys[first_index].label}")
    if is_custom:
        frames = [found.frames for found in sequences]
        matches += leakage.find_matches(signatures.compute_stored_signatures(directory, frames))
    redundant = leakage.find_redundant_sequences([key.subject for key in keys], matches)
    for index, other_index in redundant.items():
        other = keys[other_index]
        if other.subject == keys[index].subject:
            sequences[index].problem = f"a copy of another recording: {other.label}"
        elif other_index in redundant:
            sequences[index].problem = f"one recording under two subjects: also {other.label}"
        else:
            sequences[index].problem = f"a copy of another subject: {other.subject}"
    if len(redundant) == len(sequences):
        raise GaitError(f"No sequence is usable. {sequences[0].path} is {sequences[0].problem}.")
    return {key: found for key, found in usable.items() if not found.problem}


def _could_be_matched(first: Key, second: Key, dataset: Dataset) -> bool:
    """Return whether the two are of different subjects, or a gallery sequence and its probe."""
    if first.subject != second.subject:
        return True
    for protocol in dataset.protocols.values():
        with suppress(GaitError):  # neither is in the gallery, or neither is a probe
            if any(pairings.pairings(protocol, pd.DataFrame([first, second]))):
                return True
    return False


def check_subject_directories(sequences: list[Found]) -> None:
    """Check the subjects whose name occurs under directories that the pattern does not describe.

    A name without digits is taken to be one person, and gets a note.

    Raises:
        GaitError: If such a name has digits, since numbering may restart in each directory.
    """
    by_subject: dict[str, dict[tuple[str, ...], Found]] = defaultdict(dict)
    for found in sequences:
        assert found.key
        parts = PurePosixPath(found.prefix).parts
        # An archive or a directory that is named after the subject tells no two people apart.
        parents = [part for part in parts if found.key.subject not in re.split(r"[-_. ]", part)]
        by_subject[found.key.subject].setdefault(tuple(parents), found)
    for subject, examples in by_subject.items():
        if len(examples) == 1:
            continue
        first, second, *_ = examples.values()
        if re.search(r"\d", subject):
            raise GaitError(
                f"{first.path} and {second.path} both name subject {subject}, in different"
                " directories. If they show one person, start the pattern with {any}/. If they"
                " show two, add that level to the subject, as in"
                " {group}/{number}/{take} => subject={group}-{number}."
            )
        second.notes.append(MERGED)
