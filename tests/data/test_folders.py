import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from compress.config.data import DataSettings
from compress.core.devices import seeded
from compress.data.images import open_image, size_and_mode
from compress.errors import InputError
from tests.data.test_data import class_folders, data, picture


def files_of(dataset, split):
    return {dataset.splits[split].source.dataset.paths[number] for number in dataset.splits[split].numbers}


@pytest.mark.parametrize(
    "folders",
    [
        {"train": "pets"},
        {"train": "archive/pets/train", "test": "archive/pets/test"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test", None: "seg_pred"},
        {"train": "train", "test": "eval"},
        {"train": "TrainSet", "validation": "eval", "test": "Testing data"},
    ],
    ids=str,
)
def test_the_classes_are_found_at_their_level(folders, caplog):
    for split, folder in folders.items():
        class_folders(f"d/{folder}", count=10 if split == "train" else 2)
    dataset = data(name="folder", path="d", memory_mb=0, workers=0)
    assert dataset.labels == ["cat", "dog"] and ("seg_pred in d: left out" in caplog.text) == (None in folders)
    for split in folders.keys() - {None}:
        assert all(path.startswith(f"d/{folders[split]}/") for path in files_of(dataset, split))


@pytest.mark.parametrize("classes", [["bus", "steam_train", "test_tube"], ["freight train", "train"]])
def test_classes_may_sound_like_splits(classes):
    class_folders(classes=classes)
    assert data(name="folder", path="images").labels == classes


def test_one_class_is_refused_and_classes_that_look_like_parts_are_questioned(caplog):
    class_folders(classes=["cat"])
    with pytest.raises(InputError, match="only the class 'cat'"):
        data(name="folder", path="images")
    for part in ("first", "second"):
        class_folders(f"d/{part}")
    data(name="folder", path="d")
    assert "each holds the folders cat and dog" in caplog.text


def test_the_plan_describes_the_data(cli):
    for split, count in (("train", 5), ("val", 15), ("test", 2)):
        class_folders(f"d/{split}", count=count)
    Path("d/train/cat/photo.heic").touch()
    Path("r.yaml").write_text("data: {name: folder, path: d, size: 28}")
    assert cli("--recipe", "r.yaml", "--dry-run")[1].splitlines()[:4] == [
        "Examples: 10 train, 30 validation, 4 test.",
        "Classes: 2 (cat, dog).",
        "Files passed over: 1 (train/cat/photo.heic).",
        "Too small for a reliable metric: the test split. Add data, or raise data.holdout.",
    ]


def test_no_file_changes_its_split_when_others_come_or_the_folder_moves():
    class_folders(count=100)
    before = data(name="folder", path="images", memory_mb=0, workers=0)
    for index in range(30):
        picture(f"images/cat/0{index}a.png")
    Path("images").rename("moved")
    after = data(name="folder", path="moved", memory_mb=0, workers=0)
    for split in ("train", "validation", "test"):
        assert {path.replace("images", "moved") for path in files_of(before, split)} <= files_of(after, split)
        assert len(before.splits[split]) > 10


def test_a_recipe_stored_without_split_by_keeps_its_shuffle():
    class_folders()
    stored = DataSettings.parse({"name": "folder", "path": "images"}).model_dump(exclude={"split_by", "white"})
    shuffled = torch.randperm(20, generator=seeded("splits", 0))
    assert data(**stored).splits["test"].numbers.tolist() == sorted(shuffled[2:4].tolist())


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [("pgm", np.uint16, 65535), ("tif", np.uint16, 4095), ("tif", np.uint16, 65535), ("tif", np.float32, 255)],
)
def test_a_data_set_has_one_white(suffix, dtype, white):
    Path("d").mkdir()
    for index, level in enumerate([0, 1, 10, 255]):
        Image.fromarray(np.full((2, 2), white * level / 255).astype(dtype)).save(f"d/{index}.{suffix}")
    dataset = data(name="folder", path="d")
    assert dataset.splits["train"].source.inputs[:, 0, 0, 0].tolist() == [0, 1, 10, 255]
    assert dataset.settings.white == white
    assert data(name="folder", path="d", white=5 * white).splits["train"].source.inputs.max() == 51


def linear_profile(grey):
    """sRGB's, with its name, but a gamma of 1."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    start = profile.index(b"para")
    profile = profile[: start + 8] + struct.pack(">HHI", 0, 0, 1 << 16) + profile[start + 16 :]
    return profile.replace(b"RGB ", b"GRAY", 1).replace(b"rTRC", b"kTRC") if grey else profile


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA", "I;16"])
def test_colour_profiles_are_applied_in_every_mode(mode):
    image = Image.new("L", (2, 2), 55).convert(mode) if mode != "I;16" else Image.new(mode, (2, 2), 55 * 257)
    image.save("a.png", icc_profile=linear_profile(grey=mode[0] in "LI"))
    assert np.abs(np.asarray(open_image(Path("a.png")), int) - 128).max() <= 1


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_header_and_the_pixels_follow_the_orientation(orientation, suffix):
    exif, path = Image.Exif(), Path(f"a.{suffix}")
    exif[0x0112] = orientation
    Image.fromarray(np.arange(0, 180, 10, np.uint8).reshape(2, 3, 3)).save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    assert size_and_mode(path)[0] == expected.size == ((3, 2) if orientation < 5 else (2, 3))
    assert np.array_equal(open_image(path), expected)


@pytest.mark.parametrize("tag", [0x011A, 0x0100, 0x0128])
def test_an_exif_tag_of_an_unexpected_type(tag):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", tag, 2, 4, b"abc\0")
    Image.new("RGB", (3, 2)).save("a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert open_image(Path("a.jpg")).size == (2, 3)
