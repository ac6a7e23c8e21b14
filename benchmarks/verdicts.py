"""How well the drop that is estimated without labels follows the drop that labels show, on real models.

Each model is damaged in steps, from plain int8 to clearly broken. The estimate has to lie between 0.6 times the
labelled drop less 1, and 4 times it plus 2. Plain int8 has to be accepted wherever it loses under 0.3 points.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.pretrained import shared
from compress.answers.evaluation import Evaluation, Predictor
from compress.config.schedule import Schedule
from compress.core.modules import copy_model
from compress.exporting.exporter import deployable, serialize
from compress.exporting.runtime import OnnxModel
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from compress.pipeline.scaffold import suggest_recipe
from compress.reporting.tables import table

CASES = {
    "tags": ("dslim/bert-base-NER", "ner", 600),
    "span": ("distilbert/distilbert-base-cased-distilled-squad", "squad", 200),
    "score": ("cross-encoder/ms-marco-MiniLM-L6-v2", "squad", 1000),
    "embedding": ("sentence-transformers/all-MiniLM-L6-v2", "stsb", 3000),
    "next_token": ("distilbert/distilgpt2", "wikitext", 32),
}
"""Each kind's model, its data, and how many examples judge it."""
DAMAGES: dict[str, dict[str, Any]] = {
    "int8": {"quantize": {"calibration_samples": 64}},
    "20% of weights": {"prune": {"sparsity": 0.2}},
    "10% of filters": {"prune": {"pattern": "filter", "sparsity": 0.1}},
    "45% of weights": {"prune": {"sparsity": 0.45}},
    "70% of weights": {"prune": {"sparsity": 0.7}},
}


def experiment_for(kind: str) -> Experiment:
    """Load the model and the data as `optimize` does."""
    model, data, examples = CASES[kind]
    given = suggest_recipe(str(shared(data)), None, None, f"transformers/{model}", None, None, [], keeps_head=True)
    settings = [("data.holdout", 0.4), ("data.evaluation_limit", examples), ("train.epochs", 0)]
    experiment = Experiment(load_recipe(given, settings).recipe)
    assert experiment.task.answer.kind == kind, f"{model} was taken for {experiment.task.answer.kind}"
    return experiment


def damaged(experiment: Experiment, policy: dict[str, Any]) -> Predictor:
    """A quantized model is judged as its ONNX file, and a masked one in torch, which gives the same."""
    model, recipe = copy_model(experiment.initial.model), experiment.recipe
    scheduler = experiment.scheduler(model, recipe.train, Schedule.parse({"policies": [policy]}))
    scheduler.begin_step()
    scheduler.finish()
    if "quantize" not in policy:
        return model.eval()
    return OnnxModel(serialize(deployable(model, experiment.example), experiment.example, recipe.export, {}))


def rows_for(kind: str, split: str) -> Iterator[list[object]]:
    experiment = experiment_for(kind)
    labelled = experiment.task.comparison(experiment.initial.model.eval(), split)
    unlabelled = Evaluation(labelled.answer, labelled.batches)  # it reads no statistic that comes from a target
    for name, policy in DAMAGES.items():
        before, after = labelled.baseline, labelled.run(damaged(experiment, policy))
        true, estimate = labelled.compare(before, after), unlabelled.compare(before, after)
        adjusted = estimate.adjusted
        is_right = 0.6 * true.points - 1 <= estimate.points <= 4 * true.points + 2
        if name == "int8" and true.points < 0.3:
            is_right = is_right and adjusted <= 1
        baseline = float(labelled.figures(before)[labelled.metric_name])
        row = [kind, name, baseline, true.metric, true.points, estimate.points, adjusted, "yes" if is_right else "NO"]
        print(*row, file=sys.stderr, flush=True)
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(CASES))
    parser.add_argument("--split", default="test", help="the estimates' constants were chosen on validation")
    args = parser.parse_args()
    header = ["answer", "damage", "before", "after", "labelled drop", "estimate", "adjusted", "in range"]
    print(table(header, [row for kind in args.kinds for row in rows_for(kind, args.split)], left=2))
