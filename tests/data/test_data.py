import gzip
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from compress.config.data import DataSettings
from compress.core.resizing import fit_image
from compress.data.dataset import Data, crop_and_flip
from compress.data.images import open_image, to_pixels
from compress.data.standard import SAMPLES
from compress.errors import InputError


def data(**keys):
    return Data(DataSettings.parse(keys), torch.device("cpu"))


def everything(dataset, split="train", epoch=None):
    return next(dataset.load(split, [(torch.arange(len(dataset.splits[split])), epoch)], seed=0))


def picture(path, colour=(200, 30, 30), size=(12, 10), mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).convert(mode).save(path)


def class_folders(root="images", classes=("cat", "dog"), count=10):
    for name in classes:
        for index in range(count):
            picture(f"{root}/{name}/{index}.png", (20 * index, 100 * (name == "cat"), 0))


def test_the_sample_has_seeded_disjoint_splits():
    first, again, other = (data(name="fashion-mnist-sample", split_seed=seed).splits for seed in (0, 0, 1))
    assert [len(first[name]) for name in ("train", "validation", "test")] == [7200, 800, 2000]
    assert len({*first["train"].numbers.tolist(), *first["validation"].numbers.tolist()}) == 8000
    assert torch.equal(first["train"].numbers, again["train"].numbers) and not torch.equal(
        first["train"].numbers, other["train"].numbers
    )
    assert sum(path.stat().st_size for path in SAMPLES.rglob("*") if path.is_file()) < 5e6


def test_idx_files_plain_gzipped_damaged_or_missing():
    folder = shutil.copytree(SAMPLES / "fashion-mnist", Path("idx/MNIST/raw"))
    zipped = folder / "t10k-images-idx3-ubyte.gz"
    zipped.with_suffix("").write_bytes(gzip.decompress(zipped.read_bytes()))
    zipped.unlink()
    assert torch.equal(
        everything(data(name="mnist", path="idx"), "test")[0], everything(data(name="fashion-mnist-sample"), "test")[0]
    )
    zipped.with_suffix("").write_bytes(zipped.with_suffix("").read_bytes()[:-9])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte is damaged"):
        data(name="mnist", path="idx")
    with pytest.raises(InputError, match="has no file like"):
        data(name="fashion-mnist", path="elsewhere")


def test_a_failed_download_substitutes_nothing(monkeypatch):
    def offline(*_, **__):
        raise RuntimeError("no network")

    monkeypatch.setattr("torchvision.datasets.MNIST", offline)
    with pytest.raises(InputError, match="can't be downloaded"):
        data(name="mnist")


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_batches(name):
    batch = {
        "data": np.arange(4 * 3072).astype(np.uint8).reshape(4, 3072),
        "labels": [0, 1, 0, 1],
        "fine_labels": [0, 1, 0, 1],
    }
    meta = {"label_names": ["a", "b"], "fine_label_names": ["a", "b"]}
    for file in ["train", "test", "test_batch", *(f"data_batch_{n}" for n in range(1, 6)), "meta", "batches.meta"]:
        Path(file).write_bytes(pickle.dumps(meta if "meta" in file else batch, protocol=2))
    dataset = data(name=name, path=".", mean=0, std=1)
    inputs, targets = everything(dataset, "test")
    assert torch.allclose(
        255 * inputs, torch.from_numpy(batch["data"]).view(4, 3, 32, 32).float()
    ) and targets.tolist() == [0, 1, 0, 1]
    assert dataset.labels == ["a", "b"] and dataset.augments
    for file in ("test", "test_batch"):
        Path(file).write_bytes(pickle.dumps(Path.cwd))
    with pytest.raises(InputError, match="it refers to"):
        data(name=name, path=".")


def test_a_messy_folder_just_works():
    class_folders(classes=("chat noir", "犬"))
    picture("images/犬/PHOTO.JPG", size=(40, 25))
    picture("images/犬/more/grey.bmp", mode="L")
    picture("images/犬/palette.gif", mode="P")
    for stray in ("images/.DS_Store", "images/犬/._0.png", "images/犬/Thumbs.db", "images/notes.txt"):
        Path(stray).write_text("not an image")
    Path("images/.ipynb_checkpoints").mkdir()
    dataset = data(name="folder", path="images")
    assert dataset.labels == ["chat noir", "犬"] and sum(map(len, dataset.splits.values())) == 23
    assert everything(dataset)[0].shape[1:] == (3, 10, 10)


def test_split_folders_and_a_given_class_order():
    for split, count in (("train", 10), ("Val", 2), ("test", 3)):
        class_folders(f"images/{split}", count=count)
    dataset = data(name="folder", path="images", classes=["dog", "cat"])
    assert [len(dataset.splits[name]) for name in ("train", "validation", "test")] == [20, 4, 6]
    assert everything(dataset, "test")[1].tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("images/train/cat/3.png").write_bytes(b"junk"), r"cat/3\.png"),
        (lambda: Path("images/train/bird").mkdir(), "bird has no images"),
        (lambda: picture("images/val/bird/0.png"), "only validation has 'bird'"),
    ],
)
def test_a_bad_folder_names_the_fault(spoil, message):
    class_folders("images/train")
    class_folders("images/val")
    spoil()
    with pytest.raises(InputError, match=message):
        data(name="folder", path="images")


def test_tiny_imagenets_val_is_the_test_split():
    for name in ("n01", "n02"):
        class_folders(f"tiny/train/{name}", classes=["images"])
        Path(f"tiny/train/{name}/{name}_boxes.txt").touch()
    picture("tiny/val/images/val_0.JPEG")
    picture("tiny/val/images/val_1.JPEG")
    Path("tiny/val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9\n")
    dataset = data(name="tiny-imagenet", path="tiny")
    assert everything(dataset, "test")[1].tolist() == [1, 0] and sum(map(len, dataset.splits.values())) == 22


@pytest.mark.parametrize("keys", [{"workers": 0}, {"workers": 2}, {"workers": 0, "cache": True}])
def test_streaming_gives_the_same_batches_as_memory(keys):
    class_folders()
    common = {"name": "folder", "path": "images", "crop": 2, "flip": True}
    held, streamed = everything(data(**common), epoch=1), everything(data(**common, memory_mb=0, **keys), epoch=1)
    assert all(map(torch.equal, held, streamed)) and Path("cache/decoded").exists() == ("cache" in keys)


def test_cropping_and_flipping_move_each_image_by_its_own_draw():
    images = torch.arange(1, 10, dtype=torch.uint8).view(1, 1, 3, 3).repeat(2, 1, 1, 1)
    moved = crop_and_flip(images, torch.tensor([[0, 0.5, 0.9], [0.5, 0.9, 0.1]]), padding=1, flip=True)
    assert moved[:, 0].tolist() == [[[0, 0, 0], [1, 2, 3], [4, 5, 6]], [[0, 3, 2], [0, 6, 5], [0, 9, 8]]]


@pytest.mark.parametrize(
    ("image", "file", "expected"),
    [
        (Image.new("L", (3, 2), 77), "a.png", [77]),
        (Image.new("1", (3, 2), 1), "a.png", [255]),
        (Image.new("RGB", (3, 2), (255, 0, 0)).convert("P"), "a.png", [255, 0, 0]),
        (Image.new("RGBA", (3, 2), (0, 0, 0, 0)), "a.png", [255, 255, 255]),
        (Image.new("LA", (3, 2), (0, 128)), "a.png", [127]),
        (Image.new("CMYK", (3, 2), (255, 0, 0, 0)), "a.tif", [0, 255, 255]),
        (Image.new("I;16", (3, 2), 257 * 100), "a.png", [100]),
    ],
    ids=["grey", "bilevel", "palette", "alpha", "grey alpha", "cmyk", "16-bit"],
)
def test_images_are_read_as_a_viewer_shows_them(image, file, expected):
    image.save(file)
    pixels = to_pixels(open_image(Path(file)))
    assert pixels.shape[1:] == (2, 3) and pixels[:, 0, 0].tolist() == expected


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.array([[0, 100, 200]], np.uint8)).save("a.png", exif=exif)
    assert to_pixels(open_image(Path("a.png"))).tolist() == [[[0], [100], [200]]]


@pytest.mark.parametrize(("mode", "row"), [("center", [200] * 4), ("squash", [90, 200, 200, 90]), ("border", [0] * 4)])
def test_crop_modes(mode, row):
    picture = Image.new("L", (16, 8), 90)
    picture.paste(200, (4, 0, 12, 8))
    assert np.array(fit_image(picture, [4, 4], 1, "nearest", mode))[0].tolist() == row
