"""Whole runs, on the kinds of model whose damage a cosine or an argmax on the wrong axis would hide."""

import copy
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score, ndcg_score, r2_score
from torch import nn

import compress
from compress.answers.evaluation import Evaluation
from compress.answers.inference import answer_of
from compress.config.answer import parse_answer
from compress.core.answer import Examples
from compress.core.samples import Samples
from compress.exporting.cached_files import open_file
from compress.exporting.runtime import OnnxModel
from compress.pipeline.experiment import Experiment
from compress.pipeline.recipes import load_recipe
from tests.answers.tiny import PROBLEMS, TAGS, trained
from tests.helpers import Net
from tests.texts import WORDS, save_bert, save_tokenizer

pytestmark = pytest.mark.usefixtures("no_page")
NO_LIMIT = {"speedup": 1e-3}
"""The float file meets this, so a search ends once it has checked and judged the baseline."""


def sentences(count, shortest=3, longest=9):
    draw = random.Random(count)
    return [draw.choices(WORDS, k=draw.randint(shortest, longest)) for _ in range(count)]


def pruned_run(data, sparsity, **keys):
    """Return the report of pruning the model in `model/`, and the texts of its test split."""
    recipe = {
        "model": {"name": "transformers/model", "weights": "pretrained"},
        "data": {"name": "table", "holdout": 0.3} | data,
        "train": {"epochs": 0},
        "schedule": {"policies": [{"prune": {"sparsity": sparsity}}]},
    }
    split = Experiment(load_recipe(recipe | keys).recipe).task.data.splits["test"]
    return compress.run(recipe | keys, out="run"), split.numbers.tolist()


def outputs_of_files(*texts, **keys):
    """Yield the baseline's and the compressed file's outputs, for each text by itself."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    for name in ("baseline", "model"):
        file = OnnxModel(Path(f"run/{name}.onnx"))
        batches = (tokenizer(*row, return_tensors="pt", **keys) for row in zip(*texts, strict=True))
        yield [file(**{each.name: batch[each.name] for each in file.inputs})["logits"][0] for batch in batches]


def usage_of(report, monkeypatch, capsys):
    monkeypatch.chdir("run")
    capsys.readouterr()
    exec(report["usage"]["code"], names := {})
    return names, capsys.readouterr().out


def drop_without_labels(original, damaged, inputs, answer=None):
    samples = Samples(original, data=lambda: [inputs], declared=parse_answer(answer))
    return Evaluation(answer_of(samples), lambda: [Examples(inputs)], None, original).drop_of(damaged)


def test_a_language_model_is_judged_by_its_perplexity(monkeypatch, capsys):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.4}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=13, **sizes)).save_pretrained("model")
    save_tokenizer("model")
    Path("text.txt").write_text("\n\n".join(map(" ".join, sentences(100))))
    report, chosen = pruned_run({"path": "text.txt"}, 0.5)
    tokens = transformers.AutoTokenizer.from_pretrained("run")(Path("text.txt").read_text(), add_special_tokens=False)
    windows = [torch.tensor(tokens["input_ids"][16 * number : 16 * number + 16]) for number in chosen]
    perplexities, best = [], []
    for name in ("baseline", "model"):
        file = open_file(Path(f"run/{name}.onnx"))
        logits = [
            file(input_ids=each[None], attention_mask=torch.ones_like(each)[None])["logits"][0] for each in windows
        ]
        loss = nn.functional.cross_entropy(torch.cat([x[:-1] for x in logits]), torch.cat([x[1:] for x in windows]))
        perplexities.append(math.exp(loss))
        best.append(torch.cat(logits).argmax(1))
    assert (report["answer"], report["metric"]) == ("next_token", "perplexity")
    assert [report[side]["metric"] for side in ("baseline", "compressed")] == pytest.approx(perplexities, rel=1e-3)
    assert report["drop"]["points"] == pytest.approx(100 * (perplexities[1] / perplexities[0] - 1), abs=0.01)
    assert report["compressed"]["agreement"] == pytest.approx(
        100 * float((best[0] == best[1]).float().mean()), abs=0.01
    )
    assert "% in perplexity" in report["headline"] and report["drop"]["expected"] > 5
    assert len(usage_of(report, monkeypatch, capsys)[0]["tokens"]) > 3


def test_a_tagger_is_judged_by_whole_entities(monkeypatch, capsys):
    words = [word for word in WORDS if word != "film"] + ["fi", "##lm"]  # one word has two tokens
    model = save_bert("model", "BertForTokenClassification", words, id2label=dict(enumerate(TAGS)))
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained("model"), sentences(120)

    def tags_of(text, logits):
        numbers = tokenizer(text, is_split_into_words=True).word_ids()
        return [TAGS[logits[numbers.index(word)].argmax()] for word in range(len(text))]

    truth = [
        tags_of(text, model(**tokenizer(text, is_split_into_words=True, return_tensors="pt")).logits[0])
        for text in texts
    ]
    truth = [["B-ORG", *tags[1:]] for tags in truth]  # the model has no such tag
    lines = ("".join(map("{}\t{}\n".format, text, tags)) for text, tags in zip(texts, truth, strict=True))
    Path("tags.conll").write_text("\n".join(lines))
    report, chosen = pruned_run({"path": "tags.conll", "target": "ner_tags"}, 0.3)
    texts, truth = [texts[row] for row in chosen], [truth[row] for row in chosen]
    scores = [
        100 * entity_f1(truth, list(map(tags_of, texts, each)))
        for each in outputs_of_files(texts, is_split_into_words=True)
    ]
    assert (report["answer"], report["metric"]) == ("tags", "f1") and scores[0] - scores[1] > 5
    assert [report[side]["metric"] for side in ("baseline", "compressed")] == pytest.approx(scores, abs=1e-3)
    assert {row["name"] for row in report["classes"]} == {"PER", "LOC", "ORG"}
    assert "(ORG)" in report["changed"]["examples"][0]["label"]
    assert [line.split()[1] in TAGS for line in usage_of(report, monkeypatch, capsys)[1].splitlines()] == [True] * 3


@pytest.mark.parametrize("form", ["columns", "names", "none"])
def test_a_multi_label_model_is_judged_by_all_its_decisions(form):
    names = ["red", "green", "blue", "black"]
    keys = {"id2label": dict(enumerate(names)), "problem_type": "multi_label_classification"}
    model, texts = save_bert("model", **keys), list(map(" ".join, sentences(150)))
    logits = model(
        **transformers.AutoTokenizer.from_pretrained("model")(texts, padding=True, return_tensors="pt")
    ).logits
    model.classifier.bias.data -= logits.median(0).values
    model.classifier.weight.data *= 50
    model.classifier.bias.data *= 50
    model.save_pretrained("model")
    truth = (logits > logits.median(0).values).int()
    cells = {
        "columns": (",".join(names), [",".join(map(str, row)) for row in truth.tolist()], "red"),
        "names": ("labels", [";".join(np.array(names)[row == 1]) for row in truth.numpy()], "labels"),
        "none": ("other", ["1"] * 150, None),
    }[form]
    Path("rows.csv").write_text(f"text,{cells[0]}\n" + "".join(map("{},{}\n".format, texts, cells[1])))
    report, chosen = pruned_run({"path": "rows.csv", "inputs": ["text"], "target": cells[2]}, 0.7)
    before, after = (
        f1_score(truth[chosen], torch.stack(each) > 0, average="micro")
        for each in outputs_of_files([texts[row] for row in chosen])
    )
    assert report["answer"] == "labels" and before - after > 0.2
    assert report["drop"]["points"] == pytest.approx(100 * (before - after), rel=0.4 if form == "none" else 1e-3)


def test_a_reranker_is_judged_query_by_query():
    model = save_bert("model", id2label={0: "LABEL_0"})
    queries = [" ".join(text) for text in sentences(30, 6, 6) for _ in range(4)]
    passages, tokenizer = list(map(" ".join, sentences(120))), transformers.AutoTokenizer.from_pretrained("model")
    grades = (
        model(**tokenizer(queries, passages, padding=True, return_tensors="pt")).logits.view(30, 4).argsort().argsort()
    )
    Path("rows.csv").write_text(
        "query,passage,label\n" + "".join(map("{},{},{}\n".format, queries, passages, grades.flatten()))
    )
    report, chosen = pruned_run({"path": "rows.csv", "target": "label"}, 0.6)
    scores = [
        torch.cat(each).view(-1, 4)
        for each in outputs_of_files(*([each[row] for row in chosen] for each in (queries, passages)))
    ]
    wanted = [100 * ndcg_score(grades.flatten()[chosen].view(-1, 4), each, k=10) for each in scores]
    assert (report["answer"], report["metric"], report["examples"]) == ("score", "ndcg", 9)
    assert [report[side]["metric"] for side in ("baseline", "compressed")] == pytest.approx(wanted, abs=1e-3)
    assert report["changed"]["count"] == int((scores[0].argmax(1) != scores[1].argmax(1)).sum()) > 0
    assert "9 test queries" in report["headline"] and report["changed"]["examples"][0]["input"] in queries


def test_a_question_answerers_usage_code_gives_the_span_that_is_judged(monkeypatch, capsys):
    save_bert("model", "BertForQuestionAnswering")
    contexts = list(map(" ".join, sentences(30, 8, 12)))
    questions = [
        {"question": "is a film good", "id": "1", "answers": [{"text": text.split()[0], "answer_start": 0}]}
        for text in contexts
    ]
    paragraphs = [{"context": text, "qas": [each]} for text, each in zip(contexts, questions, strict=True)]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    report, _ = pruned_run({"path": "squad.json", "target": "answers"}, 0.8)
    changed = report["changed"]["examples"][0]
    assert (report["answer"], report["metric"]) == ("span", "f1") and changed["baseline"] != changed["compressed"]
    report["usage"]["code"] = report["usage"]["code"].replace(
        "'A text.', 'Its pair.'", repr(tuple(changed["input"].split("\n")))
    )
    assert usage_of(report, monkeypatch, capsys)[0]["answer"] == changed["compressed"]


@pytest.mark.parametrize("answer", [None, "values"])
def test_each_output_of_a_regression_is_judged_against_its_own_spread(answer):
    scale, offset, x = torch.tensor([20, 0.5]), torch.tensor([300, 3]), torch.randn(256, 2)
    x /= x.std(0, correction=0)
    original = Net(lambda _, x: x * scale + offset, layer=nn.Linear(1, 1))
    damaged = Net(lambda _, x: original(x) + torch.tensor([0, 0.5 * 0.15**0.5]))
    drop = drop_without_labels(original, damaged, x, answer)
    assert drop.metric == pytest.approx(100 * r2_score(original(x)[:, 1], damaged(x)[:, 1]), abs=0.01)
    samples = Samples(original, data=lambda: [x], declared=parse_answer(answer))
    assert drop.metric == pytest.approx(85, abs=0.01) and drop.points > 10 * answer_of(samples).default_bound(None)


def test_a_denoiser_that_is_half_as_bright_is_ruined():
    denoiser, (noisy, clean, *_) = trained("image"), PROBLEMS["image"][0](50)
    true = 10 * (((denoiser(noisy) / 2 - clean) ** 2).mean() / ((denoiser(noisy) - clean) ** 2).mean()).log10()
    drop = drop_without_labels(denoiser, lambda x: denoiser(x) / 2, noisy)
    assert 10 < true <= drop.points < 2 * true


def test_pairs_of_pictures_give_a_file_for_any_size(cli, monkeypatch, capsys):
    for name, pictures in zip(("noisy", "clean"), PROBLEMS["image"][0](30), strict=False):
        Path("pairs", name).mkdir(parents=True)
        for number, picture in enumerate(pictures):
            Image.fromarray(picture[0].clamp(0, 1).mul(255).round().byte().numpy()).save(f"pairs/{name}/{number}.png")
    Path("net.py").write_text("from tests.answers.tiny import trained\ndef net(): return trained('image')")
    status, _, errors = cli("optimize", "net.py:net", "pairs", "--speedup", 1e-3, "-o", "run")
    assert status == 0 and "answer kind: image" in errors, errors
    report = json.loads(Path("run/report.json").read_text())
    assert report["metric"] == "psnr" and 25 < report["baseline"]["metric"] < 35 and report["usual_bound"] == 0.1
    Image.new("L", (37, 21), 90).save("run/picture.png")
    result = np.array(usage_of(report, monkeypatch, capsys)[0]["result"])
    assert result.shape == (21, 37) and abs(int(result[10, 18]) - 90) < 8


def test_a_trained_regression_is_not_standardized():
    model, x = nn.Linear(3, 1), 100 + 30 * torch.randn(200, 3)
    model.weight.data[:], model.bias.data[:] = 0.5, 100
    report = compress.optimize(model, [(x, model(x).detach() + torch.randn(200, 1))], out="run", **NO_LIMIT)
    assert report["answer"] == "values" and report["baseline"]["metric"] == pytest.approx(1, abs=0.3)
    assert torch.allclose(OnnxModel(Path("run/model.onnx"))(x), model(x), rtol=1e-5)
    assert any("original model's answers" in check["name"] for check in report["checks"])


@pytest.mark.parametrize("given", ["table", "left", "right"])
def test_a_decoders_classifier_is_padded_with_its_own_token(given):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=13, pad_token_id=4, initializer_range=0.5, **sizes)
    model = transformers.LlamaForSequenceClassification(config).eval()
    model.save_pretrained("model"), save_tokenizer("model")
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained("model"), list(map(" ".join, sentences(90, 1, 12)))
    labels = [int(model(tokenizer(text, return_tensors="pt").input_ids).logits.argmax()) for text in texts]
    if given == "table":
        Path("rows.csv").write_text("text,label\n" + "".join(map("{},{}\n".format, texts, labels)))
        report = compress.optimize("transformers/model", "rows.csv", out="run", **NO_LIMIT)
    else:
        tokenizer.pad_token, keys = "[MASK]", {"padding": True, "padding_side": given, "return_tensors": "pt"}
        batches = [
            (tokenizer(texts[n : n + 3], return_token_type_ids=False, **keys), torch.tensor(labels[n : n + 3]))
            for n in range(0, 90, 3)
        ]
        report = compress.optimize(model, batches, out="run", **NO_LIMIT)
    assert 20 < sum(labels) < 70 and (report["metric"], report["baseline"]["metric"]) == ("top1", 100)


def test_a_baseline_that_differs_from_the_users_model_stops_the_search():
    class Forgetful(nn.Linear):
        def __deepcopy__(self, memo):
            other = nn.Linear(4, 3)
            other.bias.data += 1
            return other

    with pytest.raises(compress.CheckError, match="does not give the answers of your model"):
        compress.optimize(Forgetful(4, 3), [torch.randn(50, 4)], out="run")


def test_labels_that_do_not_fit_are_left_aside_with_a_warning():
    x, labels, *_ = PROBLEMS["class"][0](400)
    report = compress.optimize(copy.deepcopy(trained("class")), [(x, (labels + 1) % 4)], out="run", **NO_LIMIT)
    assert (report["answer"], report["metric"], report["drop"]["kind"]) == ("class", "agreement", "estimated")
    assert "the labels probably don't fit" in " ".join(report["warnings"])


def test_quantizes_max_drop_goes_by_the_answer():
    """The argmax never changes here, while int8 ruins the second output, which is a small difference of large ones."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].weight.data, model[0].bias.data = torch.tensor([[100.0, 0], [100, 1]]), torch.zeros(2)
    model[1].weight.data, model[1].bias.data = torch.tensor([[0.1, 0], [-1, 1]]), torch.tensor([300.0, 3])
    x = torch.randn(300, 2)
    scores = {
        answer: r2_score(
            x[:, 1] + 3, compress.quantize(copy.deepcopy(model), [x], max_drop=0.2, answer=answer)(x)[:, 1].detach()
        )
        for answer in ("class", "values", None)
    }
    assert scores["class"] < 0.9 and min(scores["values"], scores[None]) > 0.99


def test_a_rare_class_that_falls_and_repeated_rows_get_warnings():
    labels = (torch.arange(6000) % 50 == 0).long()
    is_lost = (labels == 1) & (torch.arange(6000) % 250 == 0)
    x = torch.stack([labels * ~is_lost - 0.5, is_lost * 10.0, torch.arange(6000) % 3000], 1)
    rows = torch.cat([x, labels[:, None]], 1)
    np.savetxt("rows.csv", rows, delimiter=",", header="a,b,c,label", comments="", fmt="%g")
    model = nn.Linear(3, 2, bias=False)
    model.weight.data = torch.tensor([[-1, 0, 0], [1, 0.2, 0]])
    torch.save(model.state_dict(), "start.pt")
    Path("net.py").write_text("import torch\ndef net(): return torch.nn.Linear(3, 2, bias=False)")
    recipe = {"model": {"name": "net.py:net", "weights": "start.pt"}, "train": {"epochs": 0}}
    recipe["data"] = {"name": "table", "path": "rows.csv", "inputs": ["a", "b", "c"], "target": "label", "holdout": 0.4}
    report = compress.run(recipe | {"schedule": {"policies": [{"prune": {"sparsity": 0.67}}]}}, out="run")
    warnings = " ".join(report["warnings"])
    assert report["drop"]["points"] < 0.6 and "Recall falls" in warnings and "for '1' from 100% to" in warnings
    assert "test examples repeat training examples" in warnings and "validation examples repeat" in warnings


def test_a_regression_run_with_whole_numbers_stays_a_regression():
    a = torch.rand(200)
    np.savetxt("rows.csv", torch.stack([a, (4 * a).round()], 1), delimiter=",", header="a,y", comments="")
    data = {"name": "table", "path": "rows.csv", "target": "y", "batch_size": 16}
    trained_run = compress.run({"task": "regression", "data": data, "train": {"epochs": 3}}, out="trained")
    report = compress.optimize("trained", "rows.csv", out="run", **NO_LIMIT)
    assert report["answer"] == "values" and report["baseline"]["rmse"] == pytest.approx(
        trained_run["compressed"]["rmse"]
    )
