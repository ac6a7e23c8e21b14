import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compress
from compress.errors import InputError
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.pipeline.scaffold import suggest_recipe
from compress.pipeline.stored import evaluate_stored
from compress.training import checkpoint
from tests.generation import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_onnx.py"
_WITHOUT_TORCH = "import runpy, sys; sys.modules['torch'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0])"


def run_example(*arguments):
    command = [sys.executable, "-c", _WITHOUT_TORCH, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def recipe_for(model, data, **keys):
    return suggest_recipe(str(data), None, None, f"transformers/{model}", None, None, [], keeps_head=True) | keys


@pytest.mark.long
def test_a_decoder_is_fitted_into_a_byte_budget_and_runs_where_users_run_it(tmp_path):
    import onnxruntime_genai as genai

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
    model, out = tiny.save(tiny.decoder(**sizes), tmp_path / "model"), tmp_path / "run"
    report = compress.optimize(model, tiny.write_text(tmp_path / "text.txt"), max_bytes=125_000, out=out)
    assert 105_000 < report["compressed"]["bytes"] <= 125_000
    assert {layer["bits"] for layer in report["layers"]} == {4, 8}
    assert report["metric"] == "perplexity" and 0 < report["compressed"]["kl"] < 0.02
    assert report["latency"]["prompt"]["tokens"] == 48
    assert "the usage code gives the original's answer" in [check["name"] for check in report["checks"]]
    page = (out / "report.html").read_text()
    assert "decoding (tokens a second)" in page and report["continuations"][0]["prompt"] in page
    assert evaluate_stored(out / "model.onnx", None, [], "test", False)["perplexity"] == pytest.approx(
        report["compressed"]["metric"], rel=1e-4
    )

    prompt = torch.tensor([[1, 4, 9, 10, 2, 1, 5]])
    wanted = tiny.greedy_from_file(out / "deploy/onnx/model.onnx", prompt, torch.ones_like(prompt), 5)[0].tolist()
    loaded = genai.Model(str(out / "deploy"))
    generator = genai.Generator(loaded, genai.GeneratorParams(loaded))
    generator.append_tokens(prompt.numpy())
    for _ in wanted:
        generator.generate_next_token()
    assert generator.get_sequence(0)[7:].tolist() == wanted
    assert run_example(out / "deploy/onnx/model.onnx", "w3 w4").split()[:5] == [tiny.WORDS[each] for each in wanted]


def test_chats_go_through_the_template(tmp_path):
    model, draw = tiny.save(tiny.decoder(num_hidden_layers=1), tmp_path / "model"), random.Random(0)
    chats = [[{"role": role, "content": tiny.sentence(draw, 3)} for role in ("user", "assistant")] for _ in range(12)]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    example = Experiment(load_recipe(recipe_for(model, path)).recipe).example["input_ids"][0].tolist()
    assert [example[:2], example[5:8], example[-1]] == [[1, 4], [2, 1, 5], 2]
    path.write_text(path.read_text() + '\n{"messages": [{"from": "human", "value": "w1"}]}')
    with pytest.raises(InputError, match=r"row 13.*must list messages"):
        Experiment(load_recipe(recipe_for(model, path)).recipe)


@pytest.mark.long
def test_whisper_is_optimized_from_a_folder_of_recordings(tmp_path):
    model, out = tiny.save(tiny.whisper(), tmp_path / "model"), tmp_path / "run"
    for number in range(12):
        tiny.write_clip(tmp_path / "clips" / f"{number}.wav", 0.4 + number / 25, seed=number)
    report = compress.optimize(model, tmp_path / "clips", max_bytes=100_000, out=out)
    files = sorted((out / "deploy/onnx").iterdir())
    assert [each.name for each in files] == ["decoder_model_merged.onnx", "encoder_model.onnx"]
    assert sum(each.stat().st_size for each in files) == report["compressed"]["bytes"] <= 100_000
    assert report["answer"] == "transcript" and report["drop"]["kind"] == "estimated"
    assert "the usage code gives the original's answer" in [check["name"] for check in report["checks"]]
    assert "seconds of audio a second" in (out / "report.html").read_text()
    assert "clips" not in "".join(each.read_text() for each in (out / "deploy").glob("*.*"))

    task = Experiment(load_recipe(out / "recipe.yaml").recipe).task
    from compress.exporting.cached_files import open_file

    rows = task.comparison(file := open_file(files[0]), "test").run(file)
    clip = tmp_path / "clips" / task.data.splits["test"].name_of(int(rows["position"][0]))
    assert run_example(files[0], clip).splitlines()[0].strip() == rows.columns["text"][0]


@pytest.mark.long
def test_t5_is_judged_against_the_targets_of_its_table(tmp_path):
    model, draw = tiny.save(tiny.t5(), tmp_path / "model"), random.Random(0)
    rows = [f"{tiny.sentence(draw, draw.randint(3, 8))},{tiny.sentence(draw, 4)}" for _ in range(12)]
    (path := tmp_path / "pairs.csv").write_text("\n".join(["text,target", *rows]))
    schedule = {"policies": [{"distill": {"teacher": "baseline"}}, {"quantize": {"calibration_samples": 4}}]}
    report = compress.run(recipe_for(model, path, train={"epochs": 1}, schedule=schedule), out=tmp_path / "run")
    assert report["metric"] == "wer" and report["drop"]["kind"] == "measured"
    assert report["quantization"]["integer_operators"]
    assert "the usage code gives the original's answer" in [check["name"] for check in report["checks"]]


def test_an_output_layer_that_is_published_untied_stays_so_in_a_checkpoint(tmp_path):
    """transformers ties T5's output layer to its embedding, whatever the config says. Flan-T5's two differ."""
    published = tiny.t5()
    published.lm_head.weight = torch.nn.Parameter(torch.randn_like(published.lm_head.weight))
    (texts := tmp_path / "texts.txt").write_text("\n".join(tiny.sentence(random.Random(n), 5) for n in range(12)))
    recipe = recipe_for(tiny.save(published, tmp_path / "model"), texts, train={"epochs": 0})
    experiment = Experiment(load_recipe(recipe).recipe)
    checkpoint.write(
        path := tmp_path / "model.ckpt", experiment.header() | checkpoint.snapshot_of(experiment.initial.model)
    )
    for model in (experiment.initial.model, compress.load(path)):
        assert torch.equal(model.lm_head.weight, published.lm_head.weight)
        assert torch.equal(model.shared.weight, published.shared.weight)
