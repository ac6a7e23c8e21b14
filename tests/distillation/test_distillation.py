import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn

import compress
from compress.core.inputs import call
from compress.core.samples import Batch
from compress.distillation.policy import Distillation
from tests.helpers import head, images, same_state, small_cnn, tiny_recipe, train_only, train_with, trainer_for, unit


def constant(*outputs):
    layer = nn.Linear(1, len(outputs))
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(outputs)
    return layer


def distilled_loss(student, teacher, **keys):
    scheduler = compress.Scheduler(
        student, {"policies": [{"distill": keys}]}, epochs=1, steps_per_epoch=1, teacher=teacher
    )
    x = torch.zeros(3, 1)
    return scheduler.loss(torch.tensor(1.0), x, student(x)).item()


def test_the_loss_matches_a_hand_calculation():
    # At T = 2 the teacher's probabilities are 3/4 and 1/4, and the student's are equal.
    kl = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    loss = distilled_loss(constant(0.0, 0.0), constant(2 * math.log(3), 0.0), temperature=2, weight=0.25)
    assert loss == pytest.approx(0.75 * 1 + 0.25 * 4 * kl)
    assert distilled_loss(constant(0.0, 0.0), constant(1.0, 3.0), distance="mse") == pytest.approx(0.5 + 0.5 * 5)


def test_regression_uses_a_distance_and_refuses_a_temperature():
    lesson = trainer_for(tiny_recipe({"distill": {"weight": 1.0}}, task="siren", pretrain={})).scheduler.policies[0]
    lesson.planned, x = {}, torch.rand(6, 2)
    assert lesson.adjust_loss(torch.ones(()), Batch(x), lesson.teachers[0](x) + 0.5).item() == pytest.approx(0.25)
    with pytest.raises(compress.InputError, match="temperature: has no meaning"):
        trainer_for(tiny_recipe({"distill": {"temperature": 3}}, task="siren", pretrain={}))


def test_the_teacher_is_bit_identical_afterwards_and_adapters_stay_out_of_the_student():
    student, teacher, x = small_cnn(), nn.Sequential(unit(3, 12, stride=2), unit(12, 16), head(16)).train(), images()
    before, names = copy.deepcopy(teacher.state_dict()), list(student.state_dict())
    optimizer = torch.optim.SGD(student.parameters(), 0.1, weight_decay=0.1)
    schedule = {"policies": [{"distill": {"features": [{"student": "0"}]}}, {"prune": {"sparsity": 0.5}}]}
    scheduler = compress.Scheduler(
        student, schedule, optimizer, epochs=1, steps_per_epoch=4, example=x, teacher=teacher
    )
    adapter = scheduler._core.policies[0].features.adapters[0]
    initial = adapter.detach().clone()
    train_with(scheduler, student, optimizer, 4, x)
    assert same_state(teacher.state_dict(), before) and all(
        parameter.grad is None for parameter in teacher.parameters()
    )
    assert list(student.state_dict()) == names and not student[0]._forward_hooks and not torch.equal(adapter, initial)


@pytest.mark.parametrize(("data", "calls"), [({}, 3), ({"crop": 2, "flip": True}, 12)])
def test_the_cache_serves_only_inputs_that_repeat_exactly(data, calls, monkeypatch):
    trainer, asked = trainer_for(tiny_recipe({"distill": {}}, data=data, pretrain={})), []
    lesson, ask, targets = trainer.scheduler.policies[0], Distillation._ask_teachers, Distillation._targets

    def checked(self, batch, student):
        answers = targets(self, batch, student)
        assert torch.allclose(answers[0], ask(self, batch.inputs)[0], atol=1e-6)
        return answers

    monkeypatch.setattr(lesson, "_ask_teachers", lambda inputs: asked.append(1) or ask(lesson, inputs))
    monkeypatch.setattr(Distillation, "_targets", checked)
    trainer.fit(lambda: None)
    assert len(asked) == calls


def test_an_ensemble_averages_probabilities_in_each_teachers_own_normalization():
    train_only(tiny_recipe(), Path("a"))
    train_only(tiny_recipe(data={"mean": 0, "std": 1}, seed=1), Path("b"))
    trainer = trainer_for(tiny_recipe({"distill": {"teacher": ["a/best.ckpt", "b/best.ckpt"], "temperature": 1}}))
    x, settings = trainer.task.example(), trainer.task.settings
    expected = (
        compress.load("a")(x).softmax(1) + compress.load("b")(x * settings.std[0] + settings.mean[0]).softmax(1)
    ) / 2
    assert torch.allclose(trainer.scheduler.policies[0].teacher_outputs(x).exp(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("teacher", "keys", "message"),
    [
        ({"data": {"classes": 12}}, {}, "classes differ"),
        ({"data": {"size": 32}}, {}, r"trained on inputs of shape \[1, 32, 32\]"),
        ({}, {"features": [{"student": "conv2", "teacher": "conv3"}]}, "features.0.teacher: there is no layer 'conv3'"),
        ({}, {"features": [{"student": "conv1", "teacher": "conv2", "adapter": False}]}, "features.0.adapter: the stu"),
    ],
)
def test_a_teacher_that_does_not_fit_is_an_error_before_training(teacher, keys, message):
    train_only(tiny_recipe(**teacher, train={"epochs": 1}), Path("teacher"))
    with pytest.raises(compress.InputError, match=message):
        compress.run(tiny_recipe({"distill": {"teacher": "teacher/best.ckpt"} | keys}), out="run")
    assert not Path("run").exists()


def test_a_single_output_is_not_taken_for_logits():
    with pytest.raises(compress.InputError, match="distance: mse"):
        distilled_loss(constant(0.0), constant(1.0))


def imitation_loss(student, teacher, inputs):
    schedule = {"policies": [{"distill": {"weight": 1, "temperature": 1}}]}
    scheduler = compress.Scheduler(student, schedule, epochs=1, steps_per_epoch=2, teacher=teacher)
    return scheduler.loss(torch.zeros(()), inputs, call(student, inputs))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.fc = nn.Embedding(9, 6), nn.Linear(6, 4)

    def forward(self, ids, mask):
        return {"logits": self.fc(self.embed(ids)).index_fill(2, torch.tensor(0), -torch.inf)}


def test_tokens_are_distilled_over_their_classes_without_padding_or_masked_classes():
    student, teacher = Tagger(), Tagger()
    inputs = {"ids": torch.randint(9, (2, 4)), "mask": torch.tensor([[1, 1, 1, 1], [1, 0, 0, 0]])}
    own, taught = (model(**inputs)["logits"][inputs["mask"] == 1][:, 1:].softmax(1) for model in (student, teacher))
    (loss := imitation_loss(student, teacher, inputs)).backward()
    assert loss.item() == pytest.approx((taught * (taught / own).log()).sum(1).mean().item())
    assert student.fc.weight.grad.isfinite().all()


def test_a_convolution_over_time_has_its_classes_second():
    student, teacher, x = nn.Conv1d(2, 4, 1), nn.Conv1d(2, 4, 1), torch.randn(3, 2, 4)
    own, taught = student(x).softmax(1), teacher(x).softmax(1)
    assert imitation_loss(student, teacher, x).item() == pytest.approx(
        (taught * (taught / own).log()).sum(1).mean().item()
    )
