"""Recognize a clip as one of the sequences that a run listed in its `sequences.csv`."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from gaitlib import files
from gaitlib.config.keys import KEY, Key
from gaitlib.extras.clips import NO_KEY, Passage
from gaitlib.runs.run import Run


@dataclass
class RunSequences:
    """The usable sequences of a run.

    Attributes:
        keeps_images: Whether the run takes directories of aligned frames as they are.
        root: The directory in which the listed paths start.
        by_checksum: Each key, by the checksum of its frames.
        by_path: Each key, by its path. It serves runs of version 0.1, which have no checksums.
        mirrored: Whether the run mirrored each sequence. It is empty for a benchmark.
    """

    keeps_images: bool
    root: Path = Path()
    by_checksum: dict[str, Key] = field(default_factory=dict)
    by_path: dict[str, Key] = field(default_factory=dict)
    mirrored: dict[Key, bool] = field(default_factory=dict)

    @classmethod
    def read(cls, run: Run, is_custom_data: bool) -> Self:
        table = files.read_csv(run.out / "sequences.csv").query("status == 'ok'")
        # The empty fields of skipped rows made floats of the integers.
        keys = [Key(*row) for row in table[KEY].convert_dtypes().to_numpy(object).tolist()]
        sequences = cls(run.settings.entry().aligned_images, run.data.resolve())
        if "checksum" in table:
            sequences.by_checksum = dict(zip(table["checksum"], keys, strict=True))
        else:
            sequences.by_path = dict(zip(table["path"], keys, strict=True))
        if is_custom_data:
            sequences.mirrored = dict(zip(keys, table["turned"], strict=True))
        return sequences

    def find_key(self, passage: Passage, path: Path | None, pass_number: int) -> Key:
        """Return the key of the run's sequence that `passage` is, or `NO_KEY`.

        A key is never inferred from the names in a path outside the run's data.
        """
        if passage.problem or passage.is_gei:
            return NO_KEY
        if self.by_checksum:
            return self.by_checksum.get(passage.compute_checksum(), NO_KEY)
        if not path or not path.resolve().is_relative_to(self.root):
            return NO_KEY
        name = path.resolve().relative_to(self.root).as_posix()
        return self.by_path.get(f"{name} pass {pass_number}") or self.by_path.get(name, NO_KEY)

    def match_spelling(self, key: Key) -> Key:
        """Return `key` as the run spells it. Letter case and leading zeros may differ."""
        return key if key in self._keys else self._spellings.get(key.compared, key)

    @cached_property
    def _keys(self) -> set[Key]:
        return {*self.by_checksum.values(), *self.by_path.values()}

    @cached_property
    def _spellings(self) -> dict[Key, Key]:
        return {key.compared: key for key in self._keys}
