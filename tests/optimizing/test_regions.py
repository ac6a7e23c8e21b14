"""Choosing int8 or float for regions of a model."""

from pathlib import Path

import torch
from torch import nn

import compress
from compress.exporting.profiling import layer_times_ms
from compress.optimizing.regions import fastest_mix
from tests.helpers import images, small_cnn


def test_a_slow_layer_goes_to_float_only_if_that_pays_for_its_conversions():
    in_float, in_int8 = [4, 1, 4, 1, 1], [1, 2, 1, 2, 2]
    assert fastest_mix(in_float, in_int8, [0.25] * 5) == ([True, False, True, False, False], 6)
    assert fastest_mix(in_float, in_int8, [1.0] * 5) == ([True, True, True, False, False], 8)
    assert fastest_mix(in_float, in_int8, [9.0] * 5) == ([False] * 5, 11)


def test_a_profile_has_a_time_for_each_layer_of_a_float_and_an_int8_file():
    model, x = small_cnn().eval(), images(4, 16)
    count = sum(isinstance(each, nn.Conv2d | nn.Linear) for each in model.modules())
    files = compress.export(model, x, "float.onnx"), compress.export(compress.quantize(model, [x]), x, "int8.onnx")
    for file in files:
        times = layer_times_ms(file, x, threads=1)
        assert len(times) == count and min(times) > 0


def test_the_layers_that_int8_slows_down_keep_int8_weights_and_compute_in_float(by_size, monkeypatch):
    """On this machine the first layer is quick in float and the others in int8, and so is a file that mixes them."""

    def profile(path, *_):
        return [1, 9, 9] if path.parent.name == "1" else [9, 1, 1]

    def latencies(_, *paths):
        return [{"1": 19, "2": 21}.get(path.parent.name, 3) for path in paths]

    monkeypatch.setattr("compress.optimizing.regions.layer_times_ms", profile)
    monkeypatch.setattr("compress.optimizing.judging.Judge.latencies_ms", latencies)
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 4)]
    report = compress.optimize(
        nn.Sequential(*layers), [torch.randn(99, 3, 8, 8)], speedup=2, answer="class", out="fast"
    )
    assert [each["name"] for each in report["candidates"]] == ["float", "quick int8", "int8, where it is faster"]
    operators = report["quantization"]
    assert operators["integer_operators"]["QLinearConv"] == 1 and not operators["float_layers"]
    assert "weights_only: true" in Path("fast/schedule.yaml").read_text()
