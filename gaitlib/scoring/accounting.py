"""What became of each person in the data: trained, tested, or neither and why."""

import textwrap
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd
from natsort import natsorted
from pydantic import BaseModel

from gaitlib.config import protocols
from gaitlib.config.keys import Key, person
from gaitlib.config.protocols import Split, as_ranges, subjects_of
from gaitlib.config.settings import Settings
from gaitlib.scoring.trials import CELL, CONDITIONS, Trials, in_headlines

NAMES_WIDTH = 400  # characters of a list in a note; run.json has every name


class Account(BaseModel):
    """Each person is in exactly one of `trained`, `tested` and the lists of `neither`."""

    trained: list[str]
    tested: list[str]  # those whose probes count in a headline
    neither: dict[str, list[str]]  # by reason
    no_gallery: list[str]  # of the tested: in some headline, every probe of theirs is a miss
    partial_gallery: list[str]  # of the other tested: missing from some galleries that they meet
    test_sequences: int  # in a gallery, or probes
    unused_sequences: int  # of test subjects, and neither of those
    views: list[int | str]  # of the default protocol's cells
    absent_conditions: list[str]  # the protocol's probe conditions that have no score
    unmatched_probes: int = 0  # which a protocol leaves out, for want of their subject's gallery

    def remarks(self) -> list[str]:
        """Whatever a reader of the scores would not expect."""
        groups = {
            "No gallery, so their probes are misses": self.no_gallery,
            "Missing from some galleries, where their probes are misses": self.partial_gallery,
        } | {f"Neither trained nor tested ({why})": names for why, names in self.neither.items()}
        lines = [f"{label}: {listing(names)}" for label, names in groups.items() if names]
        if self.absent_conditions:
            lines.append(f"No probes of {', '.join(self.absent_conditions).upper()}")
        if self.unmatched_probes:
            lines.append(
                f"{self.unmatched_probes} probes are left out where the gallery has no match for"
                " them"
            )
        if self.unused_sequences:
            lines.append(f"{self.unused_sequences} test sequences are neither gallery nor probe")
        return lines

    def summary(self) -> str:
        """A few lines for the terminal."""
        sides = [f"Training side: {listing(self.trained)}", f"Tested: {listing(self.tested)}"]
        return "\n".join(f"{line}." for line in [*sides, *self.remarks()])


def listing(names: list[str]) -> str:
    """Such as "3 subjects (001-002, 007)"."""
    shown = textwrap.shorten(as_ranges(names), NAMES_WIDTH, placeholder=" ...")
    return f"{len(names)} subject{'s' if names[1:] else ''} ({shown})" if names else "nobody"


def account(
    usable: Collection[Key],
    split: Split,
    settings: Settings,
    found: Iterable[str] = (),
    lost: Collection[Key] = (),
    seen: Iterable[str] = (),
) -> Account:
    """`found` are the subjects of `sequences.csv`, and `lost` the test sequences without flow.

    `seen` are the subjects that an inherited model was trained on.
    """
    dataset, lost = settings.entry(), set(lost)
    test = protocols.labelled(split.test, dataset)
    missing = [key for key in test if key in lost]
    sequences = pd.DataFrame([key for key in test if key not in lost])
    in_use = protocols.protocols_for(dataset, pd.DataFrame(test) if missing else sequences).values()
    plans = [Trials(protocol, sequences, missing) for protocol in in_use]
    enrolled, used = np.zeros((2, len(sequences)), bool)
    for each in (each for plan in plans for each in plan.galleries):
        enrolled[each.gallery] = used[each.gallery] = used[each.probes] = True
    trials = pd.concat(in_headlines(plan.table).assign(protocol=n) for n, plan in enumerate(plans))
    unmatched, trials = trials[~trials["scored"]], trials[trials["scored"]]
    ever_enrolled = trials.groupby(["subject", "protocol", *CONDITIONS])["enrolled"].any()
    no_gallery = set(ever_enrolled[~ever_enrolled].index.get_level_values("subject"))
    views = [set(plans[0].table[side].unique().tolist()) for side in CELL[2:]]

    everyone = subjects_of(protocols.labelled(usable, dataset))
    trained, tested = subjects_of(split.train), natsorted(trials["subject"].unique())
    held_back = protocols.sides(everyone, settings)[1] if settings.validation_subjects else []
    reasons = {  # the first that fits
        "videos are missing": subjects_of(missing),
        "only in the gallery": set(sequences["subject"][enrolled]) - set(unmatched["subject"]),
        "no probe that counts": subjects_of(test),
        "held back during validation": held_back,
        "the source model was trained on them": protocols.select(everyone, list(seen)),
        "on neither side of the split": everyone,
        "no usable sequence": set(found) - {"", dataset.unlabelled},
    }
    placed, neither = set(map(person, trained + tested)), {}
    for reason, names in reasons.items():
        if new := {person(n): n for n in natsorted(names) if person(n) not in placed}:
            neither[reason] = list(new.values())
            placed |= new.keys()
    wanted = {name: None for protocol in in_use for name, takes in protocol.probes.items() if takes}
    probed = set(trials["probe_condition"].unique())
    return Account(
        trained=trained,
        tested=tested,
        neither=neither,
        no_gallery=natsorted(no_gallery),
        partial_gallery=natsorted(set(trials["subject"][~trials["enrolled"]]) - no_gallery),
        test_sequences=int(used.sum()),
        unused_sequences=int((~used).sum()),
        views=natsorted(views[0] | views[1]),
        absent_conditions=[name for name in wanted if name not in probed],
        unmatched_probes=unmatched["probe"].nunique(),
    )
