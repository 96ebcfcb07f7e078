"""Find sequences that are the same recording, and subjects who are therefore the same person.

This is the only leakage check. A run uses it to skip copies, transfer to leave out the subjects
that a model was trained on, and `gaitlib identify` for both.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from natsort import natsort_key
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gaitlib.data.signatures import Signature

CANDIDATE_COUNT = 4  # nearest templates whose motion is compared
BLOCK_PAIRS = 2**24  # template distances held at once
MAX_DISTANCE = 0.2  # between the templates of a recording and of a part of it
MIN_OVERLAP = 10  # frames; fewer correlate by chance
MIN_SHARED_FRAMES = 5  # identical ones; single hashes agree by chance
DISTANCE_PENALTY = 10  # a pair's score is its motion correlation minus this times its distance
# docs/data.md gives the scores of copies and of different recordings on real data.
COPY_SCORE = 0.78
LIKELY_SCORE = 0.45
# A part of a recording has the same motion, but another template.
TRIMMED_COPY_CORRELATION = 0.995
TRIMMED_CORRELATION = 0.95
TRIMMED_DISTANCE = 0.085
COPY_DISTANCE = 0.004  # where a sequence has no motion to compare
LIKELY_DISTANCE = 0.025
MIN_LIKELY_FRACTION = 0.2  # of a subject's sequences


class Match(NamedTuple):
    """Two sequences, by their indices.

    Attributes:
        is_copy: Whether they are closer than two recordings of one person can be. Otherwise they
            are only closer than recordings of two people.
    """

    query: int
    reference: int
    is_copy: bool


def find_matches(
    queries: Sequence[Signature], references: Sequence[Signature] | None = None
) -> list[Match]:
    """Return the matches of `queries` among `references`, or else among each other."""
    others = queries if references is None else references
    if not queries or not others:
        return []
    matches = _match_frames(queries, references)
    for query, reference, distance in _find_candidates(queries, references):
        correlation = correlate_motion(queries[query].motion, others[reference].motion)
        is_copy = distance < COPY_DISTANCE
        is_likely = distance < LIKELY_DISTANCE
        if not np.isnan(correlation):
            score = correlation - DISTANCE_PENALTY * distance
            is_copy = score > COPY_SCORE or correlation > TRIMMED_COPY_CORRELATION
            is_likely |= score > LIKELY_SCORE
            is_likely |= correlation > TRIMMED_CORRELATION and distance < TRIMMED_DISTANCE
        if is_copy or is_likely:
            matches.append(Match(query, reference, is_copy))
    return matches


def _match_frames(
    queries: Sequence[Signature], references: Sequence[Signature] | None
) -> list[Match]:
    """Return the pairs that have frames in common, at any frame rate and in any order."""
    query_frames = _list_frames(queries)
    other_frames = query_frames if references is None else _list_frames(references)
    # Each frame meets only its first owner, so the join stays linear however often it recurs.
    pairs = query_frames.merge(other_frames.drop_duplicates("hash"), on="hash")
    counts = pairs.groupby(["index_x", "index_y"]).size()
    return [
        Match(query, reference, is_copy=True)
        for query, reference in counts.index[counts >= MIN_SHARED_FRAMES]
        if references is not None or query != reference
    ]


def _list_frames(signatures: Sequence[Signature]) -> pd.DataFrame:
    """Return a row for each distinct `hash` of each sequence, with that sequence's `index`."""
    hashes = [np.unique(signature.hashes) for signature in signatures]
    indices = np.repeat(np.arange(len(hashes), dtype=np.int32), list(map(len, hashes)))
    return pd.DataFrame({"hash": np.concatenate(hashes), "index": indices})


def _find_candidates(
    queries: Sequence[Signature], references: Sequence[Signature] | None
) -> Iterator[tuple[int, int, float]]:
    """Yield the index of a query, that of a near reference, and their templates' distance."""
    others = queries if references is None else references
    query_templates = _stack_templates(queries)
    other_templates = _stack_templates(others)
    count = min(CANDIDATE_COUNT, len(others))
    block_size = max(BLOCK_PAIRS // len(others), 1)
    for start in range(0, len(queries), block_size):
        cosines = query_templates[start : start + block_size] @ other_templates.T
        if references is None:
            np.fill_diagonal(cosines[:, start:], -1)
        nearest = np.argpartition(cosines, -count, axis=1)[:, -count:]
        distances = np.sqrt(np.maximum(2 - 2 * np.take_along_axis(cosines, nearest, 1), 0))
        for row, column in np.argwhere(distances < MAX_DISTANCE).tolist():
            yield start + row, int(nearest[row, column]), float(distances[row, column])


def _stack_templates(signatures: Sequence[Signature]) -> np.ndarray:
    templates = np.array([signature.template for signature in signatures], np.float32)
    return templates / np.maximum(np.linalg.norm(templates, axis=1, keepdims=True), 1e-9)


def correlate_motion(first: np.ndarray, second: np.ndarray) -> float:
    """Return the highest correlation of two `Signature.motion` arrays over all time offsets.

    An offset counts if it overlaps 70% of the shorter array. The result is NaN if either array
    is constant or has fewer than `MIN_OVERLAP` rows.
    """
    shorter_length = min(len(first), len(second))
    if shorter_length < MIN_OVERLAP or not first.any() or not second.any():
        return np.nan
    first = first.astype(np.float32)
    second = second.astype(np.float32)
    offsets = np.add.outer(np.arange(len(first)), np.arange(len(second))[::-1]).ravel()
    products = np.bincount(offsets, (first @ second.T).ravel())
    first_energies = np.convolve(np.square(first).sum(axis=1), np.ones(len(second)))
    second_energies = np.convolve(np.square(second[::-1]).sum(axis=1), np.ones(len(first)))
    correlations = products / np.sqrt(np.maximum(first_energies * second_energies, 1))
    is_counted = np.bincount(offsets) >= max(0.7 * shorter_length, MIN_OVERLAP)
    return float(correlations[is_counted].max())


def find_leaked_subjects(
    subjects: Sequence[str], signatures: Sequence[Signature], training: Sequence[Signature]
) -> list[str]:
    """Return the subjects who appear in a model's `training` sequences.

    Args:
        subjects: The subject of each of `signatures`.
    """
    matches = find_matches(signatures, training)
    copied = {subjects[match.query] for match in matches if match.is_copy}
    match_counts = Counter(subjects[query] for query in {match.query for match in matches})
    return [
        subject
        for subject, sequence_count in Counter(subjects).items()
        if subject in copied or match_counts[subject] >= MIN_LIKELY_FRACTION * sequence_count
    ]


def group_copies(count: int, matches: Iterable[Match]) -> np.ndarray:
    """Return a label for each of `count` sequences. Copies of one recording share a label."""
    pairs = np.array([match[:2] for match in matches if match.is_copy], int).reshape(-1, 2)
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def find_redundant_sequences(subjects: Sequence[str], matches: Sequence[Match]) -> dict[int, int]:
    """Return the index of each sequence to skip, with the index of a sequence that it repeats.

    A subject who is mostly a copy of another is skipped entirely. Of one subject's copies, the
    first is kept. A recording that two otherwise different subjects share is skipped for both,
    since either label may be the wrong one.

    Args:
        subjects: The subject of each sequence.
        matches: The result of `find_matches` for these sequences.
    """
    originals = _find_copied_subjects(subjects, matches)
    redundant = {
        index: originals[subject] for index, subject in enumerate(subjects) if subject in originals
    }
    groups = defaultdict(list)
    for index, label in enumerate(group_copies(len(subjects), matches).tolist()):
        if index not in redundant:
            groups[label].append(index)
    for first, *others in groups.values():
        for index in others:
            redundant[index] = first
            if subjects[index] != subjects[first]:
                redundant[first] = index
    return redundant


def _find_copied_subjects(subjects: Sequence[str], matches: Sequence[Match]) -> dict[str, int]:
    """Return each subject who is a copy, with the index of a sequence of the original."""
    sequence_counts = Counter(subjects)

    def rank_subject(subject: str) -> tuple:
        """The original has more sequences, or else the shorter name, as `P4` for `P4 - Copy`."""
        return -sequence_counts[subject], len(subject), natsort_key(subject)

    repeated: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for match in matches:
        original, copy = sorted(match[:2], key=lambda index: rank_subject(subjects[index]))
        if subjects[copy] != subjects[original]:
            repeated[subjects[copy], subjects[original]][copy] = original
    return {
        copy: min(indices.values())
        for (copy, _), indices in repeated.items()
        if 2 * len(indices) > sequence_counts[copy]
    }
