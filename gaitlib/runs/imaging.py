"""The bookkeeping of notebook 02: which modalities a run needs, and where they are kept."""

import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from gaitlib import GaitError, files
from gaitlib.config.catalog import MODALITIES
from gaitlib.config.keys import Key, view_labels
from gaitlib.data import footage
from gaitlib.modalities import building
from gaitlib.modalities.images import FUNCTION, Modalities
from gaitlib.modalities.walks import walks_in
from gaitlib.runs import method, portable, transfer
from gaitlib.runs.run import Run

SHOWN = 128  # pixels


class Imaging:
    def __init__(self, run: Run) -> None:
        self.flow_source = run.require("preprocess")["flow_source"]
        run.begin("modalities")
        self.run, self.settings, self.silhouettes = run, run.settings, run.cache / "silhouettes"
        self._stored_settings = run.settings.changed()  # a copy, since tables can be edited
        self.walks = walks_in(
            self.silhouettes, self.settings.aligned_size, self.settings.clean_masks
        )
        self.films = footage.load(self.silhouettes, run.videos or run.data)
        self.needs_flow = self.flow_source != "none" and "of" in self.settings.modalities
        self.example = self.walks[self._example()]
        self._made: dict[str, Path] = {}

    def build(self, name: str, function: Callable) -> None:
        """Store `function(walk)` for every walk. One that no combination has is left out."""
        settings = self.settings
        if name != "gei" and name not in settings.modalities:
            print(f"No combination has {name}, so it is not made.")
            return
        if name != "gei" and name in MODALITIES:
            raise GaitError(f"{name} is one of gaitlib's own. Give yours another name.")
        source = portable.source_of(function)
        self._stored_settings.check_unchanged(settings)
        method.of_functions(function, settings=self._stored_settings)  # the function's, too
        stock = building.STOCK_FUNCTIONS.get(settings.parts.modalities[name].store)
        if stock and portable.alike(source, portable.source_of(stock)):
            source = ""
        if unsafe := portable.settings_read(source) - {"extra", "aligned_size", "clean_masks"}:
            raise GaitError(
                f"The function of {name} reads settings.{min(unsafe)}, which its images are not"
                " kept under. It may read aligned_size, clean_masks, and your [extra]."
            )
        if source:
            try:
                portable.compiled(source, settings, name)
            except GaitError as error:
                print(f"{error} The run goes on, but its model will not open for new clips.")
        transfer.check_function(settings, name, source)

        def fill(folder: Path) -> None:
            building.build(folder, self.silhouettes, settings, name, function)
            if source:
                portable.save(folder / FUNCTION, source)

        self._made[name] = self.run.cached(name, fill, building.build, function)

    def build_flow(self) -> None:
        if self.needs_flow:
            given = self.silhouettes, self.films, self.settings.frames, self.settings.aligned_size
            self._made["of"] = self.run.cached(
                "flow", lambda to: building.build_flow(to, *given), building.build_flow
            )

    def outlined(self, frame: np.void, body: np.ndarray) -> np.ndarray:
        """A mask of the example walk, drawn over its video frame or over black."""
        picture = np.zeros((frame["frame_height"], frame["frame_width"]), np.uint8)
        if film := self.films.get(self.example.key):
            (filmed,) = film.frames({int(frame["number"])}).values()
            picture = cv2.resize(filmed, picture.shape[::-1])
        corner = (int(frame["left"]), int(frame["top"]))
        outline = cv2.findContours(body, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE, offset=corner)[0]
        return cv2.drawContours(
            cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB), outline, -1, (255, 200, 0)
        )

    def examples(self) -> dict[str, list[np.ndarray]]:
        """Four images of the example walk in each modality that was made."""
        images, key = Modalities(self.run.cache, self.settings), self.example.key
        names = dict.fromkeys([*(name for name in MODALITIES if name != "of"), *self._made])
        return {
            name: [images.example(name, key, SHOWN, at) for at in (0, 0.25, 0.5, 0.75)]
            for name in names
            if key in images.keys(name)
        }

    def geis_of_one_person(self) -> tuple[dict[str, list[np.ndarray]], list[str]]:
        """A row for each of a few conditions, and the views that head the columns."""
        images, rows = Modalities(self.run.cache, self.settings), {}
        own = [key for key in self.walks if key.subject == self.example.key.subject]
        views = list(dict.fromkeys(key.view for key in own))[:11]
        blank = np.zeros((SHOWN, SHOWN), np.uint8)
        for condition in list(dict.fromkeys(key.condition for key in own))[:4]:
            first = {key.view: key for key in reversed(own) if key.condition == condition}
            rows[condition] = [
                images.example("gei", first[view], SHOWN) if view in first else blank
                for view in views
            ]
        return rows, list(view_labels(views).values())

    def finish(self) -> None:
        if missing := {"gei", *self.settings.modalities} - {*MODALITIES[1:], *self._made}:
            raise GaitError(
                f'Notebook 02 does not make {min(missing)}. Add imaging.build("{min(missing)}",'
                " FUNCTION) to it, and run from the folder that holds your notebooks/."
            )
        out, (rows, views) = self.run.out, self.geis_of_one_person()
        geis = [*(row[len(views) // 2] for row in rows.values()), *next(iter(rows.values()))[:-1:3]]
        np.savez_compressed(
            out / "examples.npz", allow_pickle=False, geis=geis[:4], **self.examples()
        )  # type: ignore[arg-type]
        shutil.copyfile(self._made["gei"] / "cycles.csv", out / "cycles.csv")
        keys = [folder / files.CACHE_KEY for folder in self._made.values()]
        made = [out / "cycles.csv", out / "examples.npz", *keys]
        caches = [files.read_json(key) for key in keys]
        functions = [name for name, folder in self._made.items() if (folder / FUNCTION).exists()]
        self.run.finish("modalities", made, caches=caches, functions=functions)

    def _example(self) -> Key:
        """A long normal walk, as near to a side view as the data has."""
        coverage = Counter(key.subject for key in self.walks)
        normal = self.settings.entry().roles.get("nm", [])

        def unfitness(key: Key) -> tuple:
            angle = abs(key.view - 90) if isinstance(key.view, int) else 0
            length = len(self.walks[key].frames)
            return -coverage[key.subject], angle, key.condition not in normal, -length

        return min(self.films or self.walks, key=unfitness)
