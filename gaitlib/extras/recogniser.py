"""A trained combination that stands alone: its trunks, and the preprocessing they learned on."""

import filecmp
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError

from gaitlib import GaitError, files
from gaitlib.config.catalog import FAVOURITE, in_order
from gaitlib.config.keys import KEY, Key
from gaitlib.config.records import TrainedBranch, TrainingJob
from gaitlib.config.settings import SAVED, Settings, validate
from gaitlib.data import direction
from gaitlib.data.signatures import Signature, load_signatures
from gaitlib.extras import clips
from gaitlib.extras.clips import Passage, Source
from gaitlib.extras.held import HeldImages
from gaitlib.extras.run_sequences import RunSequences
from gaitlib.modalities.images import FUNCTION
from gaitlib.networks import backbones, feeding, sets
from gaitlib.runs import lineage, portable, redaction
from gaitlib.runs.run import Run
from gaitlib.scoring import matching

MANIFEST = "model.json"


class Manifest(BaseModel):
    format: int = files.FORMAT
    modalities: list[str]
    functions: list[str] = []  # the stores that the user's own code made
    weights: str  # that training started from
    preprocessing: dict[str, Any]
    flow_source: str
    heading: int  # the way that its training walks went; 0 if that is not known
    own_data: bool = False  # whether its masks got the safe defaults, as a benchmark's do not
    origin: str
    name: str = ""  # its backbone, its combination and a hash of all that it is made of


class Model:
    """Turns a walk into the vector that its run matched. `load_model` gives one."""

    def __init__(
        self, manifest: Manifest, parts: Mapping[str, Path], run: Run | None = None
    ) -> None:
        """`parts` has each of its files by name. A saved model has no `run`."""
        self.name, self.manifest, self._parts = manifest.name, manifest, parts
        self.settings = validate(manifest.preprocessing, f"The model {self.name}")
        self._run = run
        self._sequences = RunSequences(self.settings.entry().aligned_images)
        if run:
            self._sequences = RunSequences.read(run, manifest.own_data)
        self.needs_frames = set(map(self.settings.parts.store_of, manifest.modalities)) != {"gei"}
        own = set(manifest.modalities) & set(self.settings.catalog.modalities)
        for function in sorted({*own, *manifest.functions}):
            if not parts.get(f"{function}.ipynb", Path()).is_file():
                raise GaitError(
                    f"{self.name} lacks {function}.ipynb, the code that makes its images."
                )
        self.functions = {
            name: portable.load(parts[f"{name}.ipynb"], self.settings)
            for name in manifest.functions
        }
        self.trunks = {
            modality: backbones.load_trunk(parts[f"{modality}.keras"], manifest.weights)
            for modality in manifest.modalities
        }

    def __repr__(self) -> str:
        return f"Model {self.name}. {self.manifest.origin}"

    def embed(
        self,
        source: Source,
        *,
        key: tuple | None = None,
        video: str | os.PathLike | None = None,
        own_footage: bool | None = None,
        aligned: bool | None = None,
    ) -> np.ndarray:
        """The fused vector of a folder of masks, a video, a pickle, an array of frames or a GEI.

        Args:
            source: The sequence. Unless it is one of the run's own, it gets the quality checks
                and is mirrored to the direction of the training sequences.
            key: `(subject, condition, take, view[, scene])`, to treat it as that sequence of the
                run. The key decides which frames are sampled.
            video: The video that the masks were cut from, for a model with flow.
            own_footage: Whether masks get the quality checks, in place of the default above.
            aligned: Whether the frames are aligned already. By default, those of the model's own
                height are, and for others the pixels decide.

        Raises:
            GaitError: If `source` is unusable, or an argument is invalid.
        """
        return self.embed_passages(self._read(source, key, video, own_footage, aligned))

    def embed_passages(self, passages: list[Passage]) -> np.ndarray:
        """The mean over the passes of one clip."""
        vectors = [self.fused(self.images_of(passage)) for passage in passages]
        if not np.isfinite(vectors).all():
            raise GaitError(f"The features of {self.name} are not all finite numbers.")
        return np.mean(vectors, axis=0)

    def images_of(self, passage: Passage) -> HeldImages:
        return HeldImages(passage, self.settings, self.functions, self.manifest.flow_source)

    def read_training_signatures(self) -> list[Signature] | None:
        """Return those of the sequences that it was trained on, or None if they are unknown."""
        if self._run:
            is_known = lineage.has_complete_evidence(self._run)
            return lineage.read_training_signatures(self._run) if is_known else None
        path = self._parts.get(lineage.SIGNATURE_FILE)
        return load_signatures(path) if path else None

    def export_onnx(self, path: str | os.PathLike, size: int = 0) -> None:
        """Write one graph, from aligned silhouettes to the vector that `embed` gives.

        `size` is their height, by default the model's `aligned_size`.
        """
        from gaitlib.extras import onnx_graph

        onnx_graph.export(self, Path(path).expanduser(), size or self.settings.aligned_size)

    def onnx_inputs(self, source: Source, **options: Any) -> dict[str, np.ndarray]:
        """What that graph takes for a walk, by name. The options are those of `embed`."""
        from gaitlib.extras import onnx_graph

        first, *others = self._read(source, **options)
        if others:
            raise GaitError(f"{source} holds {len(others) + 1} passes, and the graph takes one.")
        if first.is_gei:
            raise GaitError("The graph takes the frames of a walk, and not a GEI.")
        return onnx_graph.inputs(self, self.images_of(first))

    def save(self, folder: str | os.PathLike) -> Path:
        """Copy it to a folder of its own, which `load_model` opens wherever that is moved to."""
        folder = Path(folder).expanduser()
        record = self.manifest.model_dump()
        is_occupied = folder.is_file() or any(folder.glob("*"))
        if is_occupied and files.read_record(folder / MANIFEST).get("name") != self.name:
            raise GaitError(f"{folder} holds something else. Save the model to a new folder.")
        files.write_json(folder / MANIFEST, record)  # first, so that a cut copy can be mended
        for name, original in self._parts.items():
            copy = folder / name
            if not (copy.exists() and filecmp.cmp(original, copy, shallow=False)):
                with files.replacing(copy) as scratch:
                    shutil.copyfile(original, scratch)
        return folder

    def fused(self, images: HeldImages) -> np.ndarray:
        vectors = []
        for modality, trunk in self.trunks.items():
            feed = sets if len(trunk.input_shape) == 5 else feeding
            _, (vector,) = feed.embed(trunk, images, modality, [images.key], 0)
            vectors.append(matching.weigh(vector, modality, self.settings.fusion_weights))
        return np.concatenate(vectors)

    def _read(
        self,
        source: Source,
        key: tuple | None = None,
        video: str | os.PathLike | None = None,
        own_footage: bool | None = None,
        aligned: bool | None = None,
    ) -> list[Passage]:
        if video and not files.resolve_input_path(video).is_file():
            raise GaitError(f"The video {video} does not exist.")
        clip = clips.Clip(source)
        as_in_run = self.manifest.own_data if own_footage is None else own_footage
        passages = clip.read_passages(as_in_run, self._sequences.keeps_images, is_aligned=aligned)
        keys = [self._sequences.find_key(p, clip.path, n) for n, p in enumerate(passages, start=1)]
        if set(keys) == {clips.NO_KEY}:
            if aligned is None and clip.has_frame_height(self.frame_heights):
                aligned = True
            is_checked = own_footage is not False if key is None else as_in_run
            if is_checked != as_in_run or aligned:
                passages = clip.read_passages(is_checked, keeps_images=True, is_aligned=aligned)
        for index, passage in enumerate(passages):
            passage.key = keys[index]
            if key is not None:  # the passes of a video are numbered in `scene`
                passage.key = self._sequences.match_spelling(_parse_key(key, index))
        passages = clips.usable(passages, source)
        if passages[0].is_gei and self.needs_frames:
            raise GaitError(f"{self.name} needs the frames of a walk, and was given a GEI.")
        for passage in passages:
            passage.video = files.resolve_input_path(video) if video else passage.video
            if passage.own and self._needs_mirroring(passage):
                passage.turn()
        return passages

    def _needs_mirroring(self, passage: Passage) -> bool:
        """A run mirrors a view's sequences to match each other, which one alone cannot tell."""
        if passage.key in self._sequences.mirrored:
            return self._sequences.mirrored[passage.key]
        expected = self.manifest.heading or (direction.LEFT if passage.video else 0)
        return expected * passage.heading() < 0

    @property
    def frame_heights(self) -> set[int]:
        """The heights at which it aligns frames, and at which its networks see them."""
        return {self.settings.aligned_size, *(t.input_shape[-3] for t in self.trunks.values())}


def _parse_key(fields: Any, scene_offset: int) -> Key:
    is_sequence = isinstance(fields, tuple | list) and 1 <= len(fields) <= len(KEY)
    if not is_sequence or not isinstance(Key(*fields).scene, int | np.integer):
        raise GaitError(f"key is (subject, condition, take, view[, scene]), not {fields!r:.80}.")
    key = Key(*fields)
    return key._replace(subject=str(key.subject), scene=key.scene + scene_offset)


def load_model(
    path: str | os.PathLike, combination: str = "", backbone: str = "", seed: int | None = None
) -> Model:
    """From a run's folder, which needs neither its data nor its cache, or from a saved model.

    Of a run it takes the first backbone and seed, and gei+hconl or else the first combination.
    Test scores have no say in that.
    """
    folder = files.resolve_input_path(path)
    if folder.name == MANIFEST:
        folder = folder.parent
    if not (folder / MANIFEST).exists():
        return _of_run(_run_in(folder), combination, backbone, seed)
    try:
        manifest = Manifest(**files.read_manifest(folder / MANIFEST))
    except ValidationError, KeyError, TypeError:
        raise GaitError(f"{folder / MANIFEST} is damaged.") from None
    manifest.name = manifest.name or folder.name
    other_parts = combination and _parts_of(combination) != set(manifest.modalities)
    if other_parts or seed is not None or not manifest.name.startswith(backbone.lower()):
        raise GaitError(f"{folder} holds one model. Only a run offers a choice.")
    names = [f"{modality}.keras" for modality in manifest.modalities]
    names += [f"{function}.ipynb" for function in manifest.functions]
    if (folder / lineage.SIGNATURE_FILE).exists():
        names.append(lineage.SIGNATURE_FILE)
    return Model(manifest, {name: folder / name for name in names})


def _parts_of(combination: str) -> set[str]:
    return set(combination.lower().replace(" ", "").split("+"))


def _run_in(folder: Path) -> Run:
    if (folder / "variants").is_dir():
        raise GaitError(f"{folder} is a sweep. Give one of the runs in its variants/.")
    if not (folder / "stages").is_dir():
        raise GaitError(
            f"{folder} is neither a run's folder, with its stages/ and branches/, nor a saved"
            f" model ({MANIFEST} is missing)."
        )
    if (folder / "stages/evaluate.json").exists():
        values = files.read_manifest(folder / "run.json")["settings"]
    elif (folder / "settings.json").exists():
        values = files.read_json(folder / "settings.json")
    else:
        raise GaitError(f"{folder} is not finished. Run its notebooks up to 04.")
    return Run(validate(values, str(folder)), out=folder)


def _of_run(run: Run, combination: str, backbone: str, seed: int | None) -> Model:
    settings, jobs = run.settings, run.finished_training()
    jobs.sort(
        key=lambda job: (job.backbone != settings.backbones[0], job.seed != settings.seeds[0])
    )
    usual = sorted(settings.combinations, key=lambda name: name != FAVOURITE)
    choices = (
        (job, branches)
        for job in jobs
        if backbone.lower() in ("", job.backbone) and seed in (None, job.seed)
        for name in ([combination] if combination else usual)
        if (branches := _branches_of(job, _parts_of(name)))
    )
    if not (chosen := next(choices, None)):
        has = [f"{j.backbone} {b.name} (seed {j.seed})" for j in jobs for b in j.branches]
        raise GaitError(f"{run.out} has no such model. Its branches are {', '.join(has)}.")
    job, branches = chosen

    parts = {f"{m}.keras": branch.model_path(run.branches, m) for m, branch in branches.items()}
    stores = set(map(settings.parts.store_of, branches))
    kept = [path for model in parts.values() for path in model.parent.glob("*.ipynb")]
    parts |= {path.name: path for path in kept if path.stem in stores}
    functions = {name for name in stores if f"{name}.ipynb" in parts}
    record = files.read_json(run.record_path("modalities"))
    gei_cache, *_ = record["caches"]
    if "gei" in stores and isinstance(gei_cache, dict) and FUNCTION in gei_cache["files"]:
        functions.add("gei")  # so that the loss of its file is an error
    functions |= stores.intersection(record.get("functions", []))
    read = files.read_json(run.record_path("preprocess"))
    if (run.out / lineage.SIGNATURE_FILE).exists():
        parts[lineage.SIGNATURE_FILE] = run.out / lineage.SIGNATURE_FILE
    own_data = read.get("own_data", False)  # format 1 neither screened nor turned walks
    first = next(iter(branches.values()))
    manifest = Manifest(
        modalities=list(branches),
        functions=sorted(functions),
        weights=first.recipe["weights"],
        preprocessing=_select_preprocessing(settings, parts),
        flow_source=read["flow_source"] if "of" in branches else "none",
        heading=lineage.read_direction(run),
        own_data=own_data,
        origin=_origin(run, job, list(branches.values())),
    )
    version = files.digest(manifest.model_dump(), [each.folder for each in branches.values()])
    manifest.name = f"{job.backbone}-{'+'.join(branches)}-{version}"
    return Model(manifest, parts, run)


def _select_preprocessing(settings: Settings, parts: Mapping[str, Path]) -> dict[str, Any]:
    """Return only the settings that a model needs, since the others may hold names or paths."""
    values = settings.model_dump(mode="json", include={*SAVED, "dataset"})
    sources = [portable.read(path) for path in parts.values() if path.suffix == ".ipynb"]
    if not any("settings" in source for source in sources):
        values["extra"] = {}
    if values["catalog"].pop("datasets").keys() & {settings.dataset}:
        values["dataset"] = "folders"
    return values


def _branches_of(job: TrainingJob, wanted: set[str]) -> dict[str, TrainedBranch]:
    """Each modality's branch: those trained separately, or else the one trained jointly."""
    alone = {b.name: b for b in job.branches if b.name in wanted}
    joint = {m: b for b in job.branches if set(b.modalities) == wanted for m in b.modalities}
    found = alone if alone.keys() == wanted else joint
    return {modality: found[modality] for modality in in_order(found)}


def _origin(run: Run, job: TrainingJob, branches: list[TrainedBranch]) -> str:
    settings = run.settings
    steps = [f"{earlier.count} subjects of {earlier.dataset}" for earlier in settings.trained_on]
    if not settings.model:
        steps.append(f"{branches[0].recipe['classes']} subjects of {settings.dataset_label}")
    recipe = redaction.PRIVATE_CHOICE.sub("", settings.recipe)
    origin = f"Recipe {recipe}, seed {job.seed}, trained on {' and then on '.join(steps)}."
    if all("synthetic" in step for step in steps):
        origin += " It has seen no real person."
    if any(branch.is_capped(run.branches) for branch in branches):
        origin += " Its training was capped."
    return origin
