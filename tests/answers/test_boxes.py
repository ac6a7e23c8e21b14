"""Detectors: COCO's mAP, the decoders, the label formats, and a whole run."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.models import detection

import compress
from compress.answers.boxes import Boxes
from compress.answers.evaluation import Evaluation
from compress.answers.stored import stored_answer
from compress.config.data import DataSettings
from compress.core.answer import AnswerContext, Examples
from compress.core.statistics import Statistics
from compress.data.declared import Declared
from compress.data.detection import detection_data
from compress.errors import InputError
from compress.pipeline.experiment import Experiment, Given
from compress.pipeline.recipes import load_recipe
from tests.importing.files import exported

PICTURE = torch.zeros(1, 3, 64, 96)


def scenes(count, seed, noise=4.0):
    """Return true boxes with crowds and padding, and detections that are near them, twice there, or false."""
    generator = torch.Generator().manual_seed(seed)
    corners = 200 * torch.rand(count, 6, 2, generator=generator)
    boxes = torch.cat([corners, corners + 20 + 60 * torch.rand(count, 6, 2, generator=generator)], 2)
    classes = torch.randint(-1, 4, (count, 6, 1), generator=generator)
    truth = torch.cat([boxes, classes, torch.rand(count, 6, 1, generator=generator) < 0.1], 2)
    near = boxes.repeat(1, 3, 1) + noise * torch.randn(count, 18, 4, generator=generator)
    wrong = torch.randint(5, (count, 18, 1), generator=generator)
    labels = classes.repeat(1, 3, 1).where(torch.rand(count, 18, 1, generator=generator) < 0.7, wrong).clamp_min(0)
    return truth, torch.cat([near, torch.rand(count, 18, 1, generator=generator), labels], 2)


def pycocotools_map(truth, found):
    def described(row):
        return [*row[:2], row[2] - row[0], row[3] - row[1]]

    boxes = [(n, row) for n, rows in enumerate(truth.tolist()) for row in rows if row[4] >= 0]
    labels = COCO()
    labels.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(len(truth))],
        "categories": [{"id": n} for n in range(5)],
        "annotations": [
            {"id": n, "image_id": image, "bbox": described(row), "category_id": int(row[4]), "iscrowd": int(row[5])}
            | {"area": 100}
            for n, (image, row) in enumerate(boxes, 1)
        ],
    }
    results = [
        {"image_id": n, "bbox": described(row), "score": row[4], "category_id": int(row[5])}
        for n, rows in enumerate(found.tolist())
        for row in rows
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        labels.createIndex()
        judge = COCOeval(labels, labels.loadRes(results), "bbox")
        for step in (judge.evaluate, judge.accumulate, judge.summarize):
            step()
    return 100 * judge.stats[:2]


def end_to_end():
    return Boxes(AnswerContext(decode="end_to_end"))


@pytest.mark.parametrize("seed", range(3))
def test_the_map_equals_pycocotools_also_for_a_resample(seed):
    (truth, found), answer = scenes(30, seed), end_to_end()
    rows = Statistics(answer.measure(found, Examples(PICTURE.expand(30, -1, -1, -1), truth)))
    assert list(answer.metrics(rows).values()) == pytest.approx(pycocotools_map(truth, found), abs=1e-3)
    counts = torch.arange(30) % 3
    resampled = answer.metrics(Statistics(rows.columns, counts[None].double()))["map"]
    twice = (each.repeat_interleave(counts, 0) for each in (truth, found))
    assert float(resampled) == pytest.approx(pycocotools_map(*twice)[0], abs=0.3)


def test_without_labels_the_originals_detections_are_the_truth():
    _, found = scenes(40, 0)
    shaken = found + torch.cat([2 * torch.randn(40, 18, 4), torch.zeros(40, 18, 2)], 2)
    batches = [Examples(PICTURE.expand(40, -1, -1, -1))]
    evaluation = Evaluation(end_to_end(), lambda: batches, original=lambda _: found)
    same, worse = evaluation.drop_of(lambda _: found.flip(1)), evaluation.drop_of(lambda _: shaken)
    assert (same.points, same.metric, same.divergence) == (0, 100, 0)
    assert 0 < worse.low < worse.points < 100 - worse.metric


def raw_outputs(decode):
    """Return outputs that hold a box of class 1 from (24, 8) to (56, 40) with a score of 0.72, and a weaker twin."""
    if decode == "end_to_end":
        return [torch.tensor([[[0, 0, 0, 0, 0, 0], [24, 8, 56, 40, 0.72, 1]]])]
    if decode == "detr":
        logits = torch.tensor([[[0.18, 0.72, 0.1], [0.001, 0.001, 0.998]]]).log()
        return [logits, torch.tensor([[[40 / 96, 24 / 64, 32 / 96, 32 / 64]] * 2])]
    rows = torch.zeros(1, 96 + 24 + 6, 7)
    rows[0, 104] = torch.tensor([40, 24, 32, 32, 0.9, 0.1, 0.8])
    rows[0, 105] = torch.tensor([41, 24, 32, 32, 0.5, 0.1, 0.8])
    if decode == "yolox":  # Row 104 is the cell (2, 1) at stride 16.
        rows[0, 104:106, :4] = torch.tensor([[0.5, 0.5, np.log(2), np.log(2)], [-0.45, 0.5, np.log(2), np.log(2)]])
    return [torch.cat([rows[..., :4], rows[..., 4:5] * rows[..., 5:]], 2).mT if decode == "yolov8" else rows]


@pytest.mark.parametrize("decode", ["yolov8", "yolov5", "yolox", "end_to_end", "detr", "own.py:decode"])
def test_each_decoder_and_its_usage_code_find_the_box(decode, capsys):
    Path("own.py").write_text(
        "import numpy as np\ndef decode(rows):\n    centres, halves = rows[0, :, :2], rows[0, :, 2:4] / 2\n"
        "    boxes = np.hstack([centres - halves, centres + halves])\n"
        "    return boxes, rows[0, :, 4] * rows[0, :, 6], rows[0, :, 5:].argmax(1)\n"
    )
    answer, outputs = Boxes(AnswerContext(decode=decode)), raw_outputs(decode)
    answer.check(outputs, Examples(PICTURE))
    [found] = answer.decoder.detections(answer.read(outputs, PICTURE).parts, PICTURE)
    assert found.tolist() == [pytest.approx([24, 8, 56, 40, 0.72, 1], abs=1e-3)]

    arrays = [each.numpy() for each in outputs]
    names = {
        "np": np,
        "outputs": arrays,
        "output": arrays[0],
        "inputs": {"x": PICTURE.numpy()},
        "picture_size": (192, 50),
    }
    exec("\n".join(answer.usage_lines({"crop_mode": "letterbox"})), names)
    assert capsys.readouterr().out == "1 0.72 [ 48.  16. 112.  80.]\n"


def test_a_missing_or_wrong_decoder_is_explained():
    with pytest.raises(InputError, match="does not say how its outputs hold boxes"):
        Boxes(AnswerContext()).check(raw_outputs("yolov5"), Examples(PICTURE))
    with pytest.raises(InputError, match=r"yolov8 needs \[batch, 4 \+ classes"):
        Boxes(AnswerContext(decode="yolov8")).check(raw_outputs("yolov5"), Examples(PICTURE))


def labelled_pictures(layout, count=3):
    """Each picture is 200 by 100 pixels, and all but the last have a dog from (50, 25) to (150, 75)."""
    pictures = Path({"split above": "data/train/images", "coco": "data/val2017"}.get(layout, "data/images/train"))
    pictures.mkdir(parents=True)
    for number in range(count):
        Image.effect_noise((200, 100), 60).convert("RGB").save(pictures / f"{number}.png")
    if layout == "coco":
        images = [{"id": n, "file_name": f"{n}.png", "width": 200, "height": 100} for n in range(count)]
        boxes = [{"image_id": n, "bbox": [50, 25, 100, 50], "category_id": 18} for n in range(count - 1)]
        categories = [{"id": 17, "name": "cat"}, {"id": 18, "name": "Dog"}]
        Path("data/annotations").mkdir()
        path = Path("data/annotations/instances_val2017.json")
        path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
        return path
    (labels := Path(str(pictures).replace("images", "labels"))).mkdir(parents=True)
    line = "1 0.25 0.25 0.75 0.25 0.5 0.75" if layout == "polygons" else "\ufeff1 0.5 0.5 0.5 0.5\r\n\r\n"
    for number in range(count - 1):
        (labels / f"{number}.txt").write_text(line)
    place = "../train/images" if layout == "split above" else "images/train"
    Path("data/data.yaml").write_text(f"path: /elsewhere\ntrain: {place}\nval: {place}\nnames: [cat, Dog]\n")
    return Path("data/data.yaml" if layout == "polygons" else "data")


def first_targets(path, model=None, **keys):
    collection = detection_data(DataSettings(name="folder", path=str(path), size=[64, 64], **keys), model or Declared())
    return collection.splits["train"], collection.labels


@pytest.mark.parametrize("layout", ["split below", "split above", "polygons", "coco"])
def test_labels_land_on_the_letterboxed_picture_under_the_models_class_numbers(layout):
    source, labels = first_targets(path := labelled_pictures(layout))
    assert source.targets.tolist() == [[[16, 8, 48, 24, 1, 0]]] * 2 + [[[0, 0, 0, 0, -1, 0]]] and labels == [
        "cat",
        "Dog",
    ]
    assert (source.inputs[:, :, 32:] == 114).all() and (source.inputs[:, :, 31] != 114).any()
    source, _ = first_targets(path, Declared(labels=["N/A", "cat", "bird", "dog"]), crop_mode="squash")
    assert source.targets[0].tolist() == [[16, 16, 48, 48, 3, 0]]
    with pytest.raises(InputError, match="the model has no class 'Dog'"):
        first_targets(path, Declared(labels=["cat", "wolf"]))


def test_labels_in_pixels_are_refused_with_their_line():
    labelled_pictures("split below")
    Path("data/labels/train/1.txt").write_text("1 0.5 0.5 0.5 0.5\n1 100 50 100 50\n")
    with pytest.raises(InputError, match=r"1\.txt, line 2: expected a class number"):
        first_targets("data")


class Grid(nn.Module):
    """A detector with YOLOv8's output, whose boxes lie near the picture's dog."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.SiLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.SiLU())
        self.head = nn.Conv2d(16, 6, 1)

    def forward(self, x):
        rows = self.head(self.body(x)).view(1, 6, -1)
        rows = rows - rows.mean(2, keepdim=True)
        rows = rows / rows.square().mean(2, keepdim=True).sqrt()
        boxes = 3 * rows[:, :4] + torch.tensor([[32.0], [16], [32], [16]])
        return torch.cat([boxes, (rows[:, 4:] - 1).sigmoid()], 1)


def test_a_run_on_an_ultralytics_file_needs_no_settings_and_draws_its_boxes():
    about = {"task": "detect", "stride": "32", "names": "{0: 'cat', 1: 'dog'}", "imgsz": "[64, 64]"}
    exported(Grid(), torch.zeros(1, 3, 64, 64), names=["images"], outputs=["output0"], metadata=about)
    recipe = {"model": {"name": "model.onnx"}, "data": {"name": "folder", "path": str(labelled_pictures("coco", 20))}}
    policies = [{"prune": {"pattern": "filter", "sparsity": 0.5}}, {"thin": {}}, {"quantize": {"method": "ptq"}}]
    report = compress.run(recipe | {"train": {"epochs": 1}, "schedule": {"policies": policies}}, out="run")
    assert (report["answer"], report["metric"], report["classes"][0]["name"]) == ("boxes", "map", "dog")
    assert report["baseline"]["metric"] > 0 and report["quantization"]["integer_operators"]["QLinearSigmoid"] >= 1
    assert (
        report["changed"]["examples"][0]["boxes"]["baseline"] and 'class="boxes"' in Path("run/report.html").read_text()
    )


def test_a_torchvision_detectors_own_code_finishes_the_boxes_of_its_network():
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((32,),), ((0.5,),))
    model = detection.RetinaNet(backbone, 3, 64, 64, anchor_generator=anchors, score_thresh=0.001).eval()
    recipe = {"model": {"name": "own.py:unused"}, "train": {"epochs": 0}}
    recipe["data"] = {"name": "folder", "path": str(labelled_pictures("split below", 12)), "size": 64}
    made = Experiment(load_recipe(recipe).recipe, Given(model))
    answer, network = made.task.answer, made.task.measured_part(made.initial.model)
    assert answer.kind == "boxes" and made.task.data.labels == ["0", "cat", "Dog"]
    outputs, own = network(made.example), model(made.example)
    found = answer.decoder.detections(answer.read(outputs, made.example).parts, made.example)
    torch.testing.assert_close(found[1][0, :4], own[1]["boxes"][0])
    silenced = {name: torch.full_like(each, -20) for name, each in outputs.items()}
    assert not len(answer.decoder.detections(answer.read(silenced, made.example).parts, made.example)[0])


def test_a_stored_detector_keeps_what_its_outputs_showed_about_their_format(capsys):
    """This DETR scores each class with a sigmoid, and gives its boxes first."""
    logits, boxes = torch.tensor([[[-9.0, 2.0]]]), torch.tensor([[[40 / 96, 24 / 64, 32 / 96, 32 / 64]]])
    answer = Boxes(AnswerContext(output="logits", labels=["cat", "dog"], decode="detr"))
    answer.check({"pred_boxes": boxes, "logits": logits}, Examples(PICTURE))
    about = json.loads(json.dumps(answer.metadata())) | {"crop_mode": "letterbox"}

    arrays = [boxes.numpy(), logits.numpy()]
    names = {"np": np, "outputs": arrays, "output": arrays[1], "inputs": {"x": PICTURE.numpy()}}
    exec("\n".join(stored_answer(about, {}).usage_lines(about)), names | {"picture_size": (192, 50)})
    assert capsys.readouterr().out == "1 0.88 [ 48.  16. 112.  80.]\n"
