"""A sentence-transformers model is judged, and its file is used, exactly as its own library defines it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

import compress
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from tests.texts import WORDS, save_bert

TEXTS = ["good film", "the plot is very very bad", "a Good plot", "bad", "the film is a film is a film is a bad film"]
RECIPE = {
    "model": {"name": "transformers/encoder", "weights": "pretrained"},
    "data": {"name": "table", "path": "texts.txt"},
    "train": {"epochs": 0},
}


def save_encoder(pooling, after=(), kind="BertModel", prompt=None, **limits):
    """Write the files that sentence-transformers writes, in the form that most models on the hub have."""
    save_bert("encoder", kind)
    Path("texts.txt").write_text("\n".join(TEXTS * 2))
    modules = [("Transformer", "", None), ("Pooling", "1_Pooling", {"word_embedding_dimension": 16} | pooling)]
    for number, (name, config) in enumerate(after, 2):
        modules.append((name, f"{number}_{name}", config))
    for name, path, config in modules[1:]:
        Path("encoder", path).mkdir()
        if config:
            Path("encoder", path, "config.json").write_text(json.dumps(config))
        if name == "Dense":
            layer = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
            torch.save(layer.state_dict(prefix="linear."), Path("encoder", path, "pytorch_model.bin"))
    listing = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{name}"}
        for number, (name, path, _) in enumerate(modules)
    ]
    prompts = {"prompts": {"query": prompt, "document": "a "}, "default_prompt_name": "query"} if prompt else {}
    for name, content in (
        ("modules", listing),
        ("sentence_bert_config", limits),
        ("config_sentence_transformers", prompts),
    ):
        Path("encoder", f"{name}.json").write_text(json.dumps(content))
    return SentenceTransformer("encoder", device="cpu")


def dense(inputs, outputs, activation, bias=True):
    return "Dense", {"in_features": inputs, "out_features": outputs, "bias": bias, "activation_function": activation}


def embeddings_of(experiment):
    """Return the embeddings that a run is judged by, for a padded batch, with their texts."""
    task = experiment.task
    examples = next(task.examples("train", (torch.arange(task.size_of("train")),)))
    reading = task.answer.read(experiment.initial.model.eval()(**examples.inputs), examples.inputs)
    return reading.values.detach().numpy(), [
        task.data.splits["train"].name_of(row) for row in range(len(reading.values))
    ]


def run_usage_lines(answer, states):
    names = {"np": np, "math": __import__("math"), "output": states.detach().numpy()}
    exec("\n".join(answer.usage_lines({})), names)
    return names["embedding"]


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False},
        {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True},
        {"pooling_mode": "mean_sqrt_len_tokens"},
        {"pooling_mode": ["weightedmean", "cls"], "include_prompt": False},
    ],
)
def test_every_pooling_mode_with_a_prompt(pooling):
    library = save_encoder(pooling, prompt="the very ", max_seq_length=9)
    experiment = Experiment(load_recipe(RECIPE).recipe)
    found, texts = embeddings_of(experiment)
    assert experiment.task.answer.kind == "embedding" and experiment.recipe.data.max_length == 9
    assert np.abs(found - library.encode(texts)).max() < 1e-5
    states = experiment.initial.model(**library.tokenizer(["the very good film"], return_tensors="pt"))[0]
    assert np.abs(run_usage_lines(experiment.task.answer, states) - library.encode("good film")).max() < 1e-5


def test_a_prompt_is_chosen_by_its_name():
    library = save_encoder({"pooling_mode": "mean"}, prompt="the very ", max_seq_length=24)
    found, texts = embeddings_of(Experiment(load_recipe(RECIPE, [("data.prompt", "document")]).recipe))
    assert np.abs(found - library.encode(texts, prompt_name="document")).max() < 1e-5


@pytest.mark.long
def test_a_run_keeps_dense_and_normalize_after_the_model_is_gone(cli, no_page, monkeypatch):
    after = [
        dense(16, 12, "torch.nn.modules.activation.GELU"),
        dense(12, 6, "torch.nn.Tanh", False),
        ("Normalize", None),
    ]
    # Many encoders' configs still name the head that they were pretrained with.
    library = save_encoder({"pooling_mode": "lasttoken"}, after, "BertForMaskedLM", "the ", max_seq_length=9)
    report, wanted = compress.run(RECIPE, out="run"), library.encode("A text.")
    shutil.rmtree("encoder")
    assert report["answer"] == "embedding" and report["compressed"]["neighbours"] == 10
    for model in ("run", "run/model.onnx"):
        status, printed, errors = cli("evaluate", model)
        assert status == 0 and "agreement" in printed, errors
    monkeypatch.chdir("run")
    exec(report["usage"]["code"], names := {})
    assert np.abs(names["embedding"] - wanted).max() < 1e-4 and np.linalg.norm(wanted) == pytest.approx(1)


def test_a_module_that_cannot_be_reproduced_is_refused():
    save_encoder({"pooling_mode": "mean"}, max_seq_length=9)
    listing = Path("encoder/modules.json")
    listing.write_text(listing.read_text().replace("models.Pooling", "models.WeightedLayerPooling"))
    with pytest.raises(compress.InputError, match="WeightedLayerPooling"):
        Experiment(load_recipe(RECIPE).recipe)


def test_pairs_with_scores_are_split_and_judged_as_pairs():
    from scipy.stats import spearmanr

    library, draw = save_encoder({"pooling_mode": "mean"}, max_seq_length=24), np.random.default_rng(0)
    rows = [(*(" ".join(draw.choice(WORDS, 6)) for _ in "ab"), round(draw.random(), 3)) for _ in range(60)]
    Path("pairs.csv").write_text("sentence1,sentence2,score\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    data = {"name": "table", "path": "pairs.csv", "target": "score", "holdout": 0.3}
    experiment = Experiment(load_recipe(RECIPE | {"data": data}).recipe)
    chosen = [rows[group] for group in experiment.task.data.splits["test"].groups.unique()]
    first, second, scores = zip(*chosen, strict=True)
    cosines = library.similarity_pairwise(library.encode(list(first)), library.encode(list(second)))
    assert len(chosen) == 18
    found = experiment.evaluate(experiment.initial.model, "test")["spearman"]
    assert found == pytest.approx(100 * spearmanr(cosines, scores).statistic, abs=1e-3)
