"""The layout and the names of deploy/. `make loaders-check` loads such folders with the libraries themselves."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

import compress
from compress.config.hub import loading
from compress.core.ownership import LEDGER
from compress.deploying.card import _as_text
from compress.exporting.runtime import OnnxModel
from compress.pipeline.folder import read_report
from compress.pipeline.recipes import load_recipe
from compress.pipeline.usage_check import check_usage
from compress.reporting import usage
from compress.reporting.tables import report_text
from tests.answers.test_sentence_encoders import RECIPE, TEXTS, dense, save_encoder
from tests.helpers import tiny_recipe
from tests.texts import WORDS, save_tokenizer, write_reviews

pytestmark = pytest.mark.xdist_group("deploy")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A thinned DistilBERT in int8. Its tokenizer gives token_type_ids, which the model ignores."""
    with chdir(folder := tmp_path_factory.mktemp("deploy")):
        sizes = {"dim": 32, "n_layers": 1, "n_heads": 4, "hidden_dim": 64, "max_position_embeddings": 64}
        config = transformers.DistilBertConfig(
            vocab_size=len(WORDS) + 5, id2label={0: "positive", 1: "negative"}, initializer_range=0.3, **sizes
        )
        transformers.DistilBertForSequenceClassification(config).save_pretrained("owner/model")
        save_tokenizer("owner/model")
        write_reviews("private/secret.csv")
        recipe = {
            "model": {"name": "owner/model", "weights": "pretrained"},
            "data": {"name": "table", "path": "private/secret.csv", "target": "label"},
            "train": {"epochs": 0},
            "schedule": {"policies": [{"prune": {"pattern": "filter", "sparsity": 0.25}}, {"quantize": {}}]},
        }
        compress.run(recipe, out="run")
    return folder / "run"


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != LEDGER)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def run_the_card(folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    with chdir(folder):
        exec(code, names := {})
    return names


def test_the_layout_and_the_names(run):
    files, shipped = files_in(run / "deploy"), OnnxModel(run / "deploy/onnx/model.onnx")
    assert files.keys() == {"README.md", "onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {each.name for each in shipped.inputs} == {"input_ids", "attention_mask"}
    assert shipped.output_names == ["logits"]
    assert "token_type_ids" in [each.name for each in OnnxModel(run / "model.onnx").inputs]
    config = json.loads(files["config.json"])
    assert config["transformers.js_config"] == {"dtype": "fp32"} and config["label2id"]["negative"] == 1
    assert transformers.AutoConfig.from_pretrained(run / "deploy").model_type == "distilbert"
    assert transformers.AutoTokenizer.from_pretrained(run / "deploy")("good")["input_ids"] == [2, 5, 3]


def test_it_holds_nothing_of_the_data_and_no_path(run):
    rows = (run.parent / "private/secret.csv").read_text().splitlines()[1:]
    private = ["secret", "private", str(run.parent), *(row.split(",")[0] for row in rows)]
    assert [
        (name, each) for name, text in files_in(run / "deploy").items() for each in private if each.encode() in text
    ] == []


def test_the_card_has_the_verdict_and_code_that_runs_anywhere(run):
    folder = Path(shutil.copytree(run / "deploy", "elsewhere"))
    assert read_report(run)["headline"] in (folder / "README.md").read_text()
    assert run_the_card(folder)["output"].shape == (1, 2)


def test_export_writes_the_same_folder_without_the_data_or_the_original(run, cli):
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("deploy"))
    assert cli("export", "run", "--deploy")[0] == 0
    again, first = files_in(Path("run/deploy")), files_in(run / "deploy")
    assert again == first and b"result depends on the other inputs in its batch" in again["README.md"]
    Path("run/deploy/README.md").write_text("edited")
    assert cli("export", "run", "--deploy")[0] == 0 and Path("run/deploy/README.md").read_text() == "edited"


def test_a_runs_folder_is_no_place_to_deploy_to(run, cli):
    before = files_in(Path(shutil.copytree(run, "run")))
    for source in ("run", run):
        status, _, errors = cli("export", source, "--deploy", "run")
        assert status == 2 and "holds a run" in errors and files_in(Path("run")) == before


def test_another_export_gets_its_own_folder_and_no_verdict(run, cli):
    shutil.copytree(run, "run")
    assert cli("export", "run", "--deploy", "--set", "export.pack=false")[0] == 0
    assert files_in(Path("run/deploy")) == files_in(run / "deploy")
    assert "have not been measured" in Path("run/deploy-2/README.md").read_text()
    assert run_the_card(Path("run/deploy-2"))["output"].shape == (1, 2)


def test_a_users_own_deploy_folder_is_left_alone(run, cli):
    Path("own/deploy").mkdir(parents=True)
    Path("own/deploy/README.md").write_text("mine")
    with pytest.raises(compress.InputError, match="nncompress did not make it"):
        compress.run(tiny_recipe(), out="own")
    assert cli("export", run, "--deploy", "own/deploy")[0] == 2
    assert files_in(Path("own/deploy")) == {"README.md": b"mine"}


def test_the_report_names_the_model_and_times_two_lengths(run):
    report, page = read_report(run), (run / "report.html").read_text()
    assert "<h1>model on secret.csv</h1>" in page
    assert report["latency"]["other_lengths"][-1]["tokens"] == 64 and "latency (ms), 64 tokens" in page
    assert "result depends on the other inputs in its batch" in page
    assert not [words for words in ("Exported epoch", "Kept entries", "top5", ">bytes<") if words in page]
    assert "q_lin" in page and "q_lin" not in report_text(report)


def test_sentence_transformers_reads_the_modules_as_the_originals(no_page):
    after = [dense(16, 8, "torch.nn.modules.activation.Tanh"), ("Normalize", None)]
    original = save_encoder({"pooling_mode": "lasttoken"}, after, prompt="good ", max_seq_length=8)
    compress.run(RECIPE, out="run")
    assert OnnxModel(Path("run/deploy/onnx/model.onnx")).output_names[0] == "last_hidden_state"
    assert np.allclose(run_the_card(Path("run/deploy"))["embedding"], original.encode("A text."), atol=1e-5)
    shutil.copy("encoder/model.safetensors", "run/deploy")  # Its ONNX backend needs Optimum.
    assert np.allclose(SentenceTransformer("run/deploy").encode(TEXTS), original.encode(TEXTS), atol=1e-5)


def test_an_image_classifier_gets_its_processor_and_pixel_values(no_page):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.5, **sizes)
    (model := transformers.ViTForImageClassification(config).eval()).save_pretrained("vit")
    (processor := transformers.LevitImageProcessor(size=32, crop_size=32)).save_pretrained("vit")
    Path("photos").mkdir()
    for number in range(8):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (45, 70, 3), np.uint8)).save(
            f"photos/{number}.png"
        )
    recipe = {"model": {"name": "transformers/vit", "weights": "pretrained"}, "train": {"epochs": 0}}
    report = compress.run(recipe | {"data": {"name": "folder", "path": "photos"}}, out="run")
    assert report["checks"][-1]["name"] == "the usage code gives the original's answer"
    shutil.copy("photos/0.png", "run/deploy/picture.png")
    names, wanted = (
        run_the_card(Path("run/deploy")),
        model(**processor(Image.open("photos/0.png"), return_tensors="pt")),
    )
    assert list(names["inputs"]) == ["pixel_values"] and type(names["processor"]) is type(processor)
    assert np.allclose(names["output"], wanted.logits.detach(), atol=1e-4)


def test_a_tables_card_shows_no_row(no_page):
    Path("rows.csv").write_text("salary,y\n" + "".join(f"{70001 + n},{n / 2}\n" for n in range(60)))
    data = {"name": "table", "path": "rows.csv", "inputs": ["salary"], "target": "y"}
    report = compress.run({"task": "regression", "data": data, "train": {"epochs": 0}}, out="run")
    assert "'salary': 700" in report["usage"]["code"]
    assert run_the_card(Path("run/deploy"))["row"] == {"salary": 0}
    assert report["checks"][-1]["name"] == "the usage code gives the original's answer"


def test_usage_code_that_prepares_wrongly_is_noticed(no_page, monkeypatch):
    monkeypatch.setattr("compress.pipeline.results.check_usage", check_usage)
    right = usage.resized_picture
    monkeypatch.setattr(
        usage, "resized_picture", lambda port, about, *_: right(port, about | {"mean": [0.9]}, None, False)
    )
    report = compress.run(tiny_recipe(), out="run")
    assert "The usage code does not give the original's answer" in str(report["warnings"])
    assert "The usage code does not give" in Path("run/deploy/README.md").read_text()


def test_names_stay_text_in_the_card():
    assert _as_text("<b>a_b</b> [x](y) _z_ |\n# `") == r"\<b\>a_b\</b\> [x\](y) \_z\_ \| # \`"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "transformers/sentence-transformers/all-MiniLM-L6-v2"),
        ("distilbert-base-uncased", "transformers/distilbert-base-uncased"),
        ("timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
    ],
)
def test_a_bare_hub_id_names_a_model(name, meant):
    assert load_recipe({"model": {"name": name}}).recipe.model.name == meant


@pytest.mark.parametrize("name", ["torchvison/resnet18", "models/best.pt", "lenet-5"])
def test_a_typo_or_a_missing_file_is_not_looked_up_on_the_hub(name):
    with pytest.raises(compress.InputError, match="is not a built-in model"):
        load_recipe({"model": {"name": name}})


@pytest.mark.parametrize(("kind", "words"), [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "spelling")])
def test_a_gated_or_unknown_model_gets_a_short_message(kind, words):
    from huggingface_hub import errors

    refusal = OSError.__new__(getattr(errors, kind))
    with pytest.raises(compress.InputError, match=words) as raised, loading("owner/name"):
        raise OSError("transformers' own long explanation") from refusal
    assert len(str(raised.value)) < 160
