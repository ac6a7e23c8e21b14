"""The kind of answer is read from the model, the targets or the outputs, and is never guessed in silence."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

from compress.answers.heads import kind_of_architecture
from compress.answers.inference import settle_answer
from compress.core.answer import AnswerContext, Examples
from compress.errors import InputError
from tests.answers.tiny import PROBLEMS, trained
from tests.helpers import Net


def settled(model, inputs, targets=None, kind=None, **context):
    return settle_answer(kind, AnswerContext(**context), model, Examples(inputs, targets))


@pytest.mark.parametrize(
    ("architecture", "config", "kind"),
    [
        ("BertForSequenceClassification", {"id2label": {0: "a", 1: "b"}}, "class"),
        ("ViTForImageClassification", {"problem_type": "multi_label_classification"}, "labels"),
        ("BertForSequenceClassification", {"id2label": {0: "a"}}, "score"),
        ("BertForSequenceClassification", {"problem_type": "regression"}, "values"),
        ("RobertaForTokenClassification", {}, "tags"),
        ("DistilBertForQuestionAnswering", {}, "span"),
        ("GPT2LMHeadModel", {}, "next_token"),
        ("LlamaForCausalLM", {}, "next_token"),
        ("Dinov2Model", {}, "embedding"),
        ("Swin2SRForImageSuperResolution", {}, "image"),
        ("SegformerForSemanticSegmentation", {}, "mask"),
        ("BertForPreTraining", {}, None),
    ],
)
def test_a_head_tells_the_kind(architecture, config, kind):
    assert kind_of_architecture(architecture, config) == kind


@pytest.mark.parametrize("kind", ["class", "labels", "tags", "next_token", "values", "image", "mask"])
def test_targets_tell_the_kind(kind):
    examples = PROBLEMS[kind][0](20)
    assert settled(PROBLEMS[kind][1](), examples.inputs, examples.targets).kind == kind


def test_whole_numbers_for_a_single_output_are_values():
    assert settled(nn.Linear(4, 1), torch.randn(20, 4), torch.randint(5, (20,))).kind == "values"


@pytest.mark.parametrize(
    ("last", "kind", "readings"),
    [
        (lambda y: y, "unknown", ["class", "labels", "embedding"]),
        (torch.sigmoid, "unknown", ["class", "labels"]),
        (lambda y: y.softmax(1), "class", None),
        (lambda y: y.log_softmax(1), "class", None),
        (F.normalize, "embedding", None),
        (lambda y: {"logits": y}, "class", None),
        (lambda y: (y, 2 * y[:, :2]), "values", None),
    ],
)
def test_bare_outputs_tell_the_kind_or_are_unknown(last, kind, readings):
    answer = settled(Net(lambda model, x: last(model.layer(x)), layer=nn.Linear(8, 4)), torch.randn(20, 8))
    assert answer.kind == kind and [each.kind for each in getattr(answer, "others", ())] == (readings or [])


def test_a_denoiser_is_told_by_its_likeness_to_the_input():
    noisy = PROBLEMS["image"][0](20).inputs
    assert [settled(trained(kind), noisy).kind for kind in ("image", "mask")] == ["image", "unknown"]


def test_probabilities_are_judged_as_the_logits_that_they_come_from():
    logits, x = trained("class"), torch.randn(20, 8)
    model = nn.Sequential(logits, nn.Softmax(1))
    assert torch.allclose(settled(model, x).read(model(x), x).values, logits(x).log_softmax(1), atol=1e-5)
    model = nn.Sequential(logits, nn.Sigmoid())
    assert torch.equal(settled(model, x, kind="labels").read(model(x), x).values > 0, logits(x) > 0)


@pytest.mark.parametrize("family", ["Dinov2", "ViT"])
def test_an_image_encoders_answer_is_its_embedding(family):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes)).eval()
    pixels = torch.randn(3, 3, 16, 16)
    answer, outputs = settled(model, pixels), model(pixels)
    names = {"np": np, "output": outputs[answer.output_name(outputs)].detach().numpy()}
    exec("\n".join(answer.usage_lines({})), names)
    assert torch.allclose(answer.read(outputs, pixels).values, outputs.last_hidden_state[:, 0])
    assert np.allclose(names["embedding"], outputs.last_hidden_state[0, 0].detach())


def test_a_kind_or_an_output_that_does_not_fit_is_refused():
    model, x = nn.Linear(8, 4), torch.randn(5, 8)
    for kind in ("tags", "span", "next_token", "mask", "image", "score"):
        with pytest.raises(InputError, match=f"the answer '{kind}' needs"):
            settled(model, x, kind=kind)
    with pytest.raises(InputError, match="no output 'logits'"):
        settled(model, x, kind="class", output="logits")
