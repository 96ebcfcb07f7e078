import tracemalloc

import cv2
import numpy as np
import pytest
from conftest import film, write_frames

from gaitlib.config import pairings, protocols
from gaitlib.config.datasets import DATASETS
from gaitlib.config.keys import Key
from gaitlib.data import direction, footage, segmentation, store
from gaitlib.data.silhouettes import Body
from gaitlib.extras import clips
from gaitlib.modalities import building
from gaitlib.synthetic import cameras, layouts


def walk(seed=0, view=90, frames=50):
    """A video and its true masks. One seed keeps one wall, whatever the view."""
    shot = film(seed, view, frames)[1]
    return cameras.video(shot, np.random.default_rng(seed)), cameras.true_masks(shot) > 0


def save(root, frames, place="anna/nm-01/090"):
    (root / place).mkdir(parents=True)
    layouts.write_video(root / place / "clip.avi", np.array(frames))
    return str(root / place / "clip.avi")


def wall(frames):
    return np.median(frames, axis=0).astype(np.uint8)


@pytest.mark.parametrize("view", [18, 54, 90, 126, 270])
def test_masks_overlap_the_true_ones(tmp_path, view):
    frames, truth = walk(view + 1, view, 70)
    path = save(tmp_path, frames)
    (found,) = segmentation.passes(path, segmentation.survey(path))
    overlaps = []
    for number, (pixels, top, left) in found.sightings:
        mask, true = np.zeros(truth.shape[1:], bool), truth[number - 1]
        mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        overlaps.append((mask & true).sum() / (mask | true).sum())
        assert not true[:, [0, -1]].any()  # no body that is half out of the frame
    print(f"IoU {np.mean(overlaps):.3f}")
    assert np.mean(overlaps) > 0.9


@pytest.mark.usefixtures("keep_copies")
def test_passes_are_sequences_with_flow_in_one_direction(tmp_path, read):
    there, back = walk()[0], walk(view=270)[0]
    for place in ("anna/nm-01/090", "anna/nm-02/090"):
        save(tmp_path, [*there, *[wall(there)] * 20, *back], place)
    table, index, cache = read(tmp_path, "folders")
    assert list(index) == [
        Key("anna", "nm", take, 90, scene) for take in (1, 2) for scene in (1, 2)
    ]
    for key, video in footage.load(cache, tmp_path).items():
        flows = building.sequence_flow(key, cache, index[key], video, 5)
        assert (
            np.mean([motion[10:-10, 10:-10][body > 0, 0].mean() for _, body, motion in flows]) < -2
        )
    (protocol,) = protocols.protocols_for(DATASETS["folders"], table).values()
    (pairing,) = pairings.pairings(protocol, table)
    assert not set(table["take"][pairing.gallery]) & set(table["take"][pairing.probes])


@pytest.mark.parametrize("heading", [-1, 1])
def test_loose_clips_are_turned_the_models_way(tmp_path, heading):
    frames, masks = walk()
    write_frames(tmp_path / "left", 255 * masks.astype(np.uint8))
    write_frames(tmp_path / "right", 255 * masks[..., ::-1].astype(np.uint8))
    save(tmp_path, frames)
    found = [passage for clip in clips.find(tmp_path) for passage in clips.read(clip, own=True)]
    clips.turn_one_way(found, heading)
    assert [np.sign(each.seen[-1][1].left - each.seen[0][1].left) for each in found] == [
        heading
    ] * 3
    assert len({each.compute_checksum() for each in found[1:]}) == 1


def test_turning_round_in_the_picture_starts_a_pass():
    places = [*range(0, 120, 4), *range(120, 0, -4)]
    sightings = [(n, Body(np.ones((60, 20), np.uint8), 5, left)) for n, left in enumerate(places)]
    assert [len(part) for part in direction.split_walks(sightings)] == [31, 29]


def test_useless_clips_are_skipped_with_their_reason(tmp_path, read):
    frames = walk()[0]
    save(tmp_path, frames)
    save(tmp_path, [wall(frames)] * 30, "empty/nm-01/090")
    save(
        tmp_path,
        [np.roll(frame, 3 * n, axis=1) for n, frame in enumerate(frames)],
        "panning/nm-01/090",
    )
    save(tmp_path, walk(view=0)[0], "head-on/nm-01/000")
    with open(save(tmp_path, frames, "broken/nm-01/090"), "w") as file:
        file.write("not a video")
    assert read(tmp_path, "folders")[0].set_index("subject").reason.to_dict() == {
        "anna": "",
        "broken": segmentation.UNREADABLE,
        "empty": segmentation.NOBODY,
        "head-on": segmentation.NOBODY,
        "panning": segmentation.MOVING,
    }


def test_a_long_clip_takes_no_more_memory(tmp_path):
    small = [cv2.resize(frame, (160, 120)) for frame in walk(frames=47)[0]]
    peaks = []
    for repeats in (2, 16):
        path = save(tmp_path / str(repeats), small * repeats)
        tracemalloc.start()
        assert sum(1 for _ in segmentation.passes(path, segmentation.survey(path))) == repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_real_clips_give_their_passes(tmp_path, read, real_data):
    for take, clip in enumerate(sorted((real_data / "kth-walking").glob("*.avi"))):
        (tmp_path / f"a/nm-{take}/090").mkdir(parents=True)
        (tmp_path / f"a/nm-{take}/090/clip.avi").symlink_to(clip)
    table, index, cache = read(tmp_path, "folders")
    assert table.groupby("take").size().tolist() == [4, 6, 4, 4, 4, 4]
    # The shirt of person05, in the last two clips, is as grey as the background.
    assert table.reason.str.startswith(segmentation.FAINT).tolist() == [False] * 18 + [True] * 8
    assert len(index) == 18
    for frames in index.values():
        assert frames["left"][-1] < frames["left"][0] and all(
            body.any() for body in store.read(cache, frames)
        )
