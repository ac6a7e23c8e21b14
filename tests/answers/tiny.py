"""For each kind of answer, a made-up problem and a tiny model that is trained on it."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from compress.answers.catalog import build_answer
from compress.core.answer import AnswerContext, Examples
from tests.helpers import Net

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def mlp(outputs):
    return nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, outputs))


def token_model(outputs, finish=lambda logits: logits):
    def forward(model, tokens):
        states = model.embedding(tokens)
        neighbours = torch.cat([F.pad(states, (0, 0, 1, -1)), states, F.pad(states, (0, 0, -1, 1))], 2)
        return finish(model.out(model.hidden(neighbours).relu()))

    return Net(forward, embedding=nn.Embedding(20, 12), hidden=nn.Linear(36, 48), out=nn.Linear(48, outputs))


def convolutions(outputs):
    return nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, outputs, 3, padding=1))


def points(count, outputs, noise):
    x = torch.randn(count, 8)
    return x, x @ fixed(8, outputs) + noise * torch.randn(count, outputs)


def misread(tokens):
    return tokens.where(torch.rand(tokens.shape) > 0.04, torch.randint(20, tokens.shape))


def pictures(count):
    clean = F.interpolate(torch.rand(count, 1, 3, 3), 10, mode="bicubic").clamp(0, 1)
    return clean + 0.08 * torch.randn_like(clean), clean


def classes(count):
    x, y = points(count, 4, 0.8)
    return Examples(x, y.argmax(1))


def labels(count):
    x, y = points(count, 6, 0.8)
    return Examples(x, (y > 1).float())


def values(count):
    return Examples(*points(count, 2, 0.5))


def scores(count):
    x, y = points(count, 1, 0.8)
    best = y.view(-1, 5).argmax(1)
    return Examples(x, F.one_hot(best, 5).flatten().float(), groups=torch.arange(count) // 5)


def similarities(count):
    first = torch.randn(count // 2, 8)
    second = first * torch.rand(count // 2, 1) * 2 + torch.randn(count // 2, 8)
    similarity = F.cosine_similarity(first, second) + 0.1 * torch.randn(count // 2)
    return Examples(torch.cat([first, second]), similarity.repeat(2), groups=torch.arange(count // 2).repeat(2))


def tags(count):
    tokens = torch.randint(20, (count, 10))
    kinds = torch.bucketize(tokens, torch.tensor([11, 15]))
    continues = kinds == F.pad(kinds, (1, -1))
    return Examples(misread(tokens), (2 * kinds - 1 + continues.long()) * (kinds > 0))


def spans(count):
    tokens, first = torch.randint(4, 20, (count, 12)), torch.randint(1, 8, (count,))
    last = first + torch.randint(1, 4, (count,))
    tokens[range(count), first], tokens[range(count), last] = torch.randint(2, (count,)), 2 + torch.randint(2, (count,))
    return Examples(misread(tokens), torch.stack([first, last], 1))


def texts(count):
    tokens = [torch.randint(20, (count,))]
    for _ in range(11):
        tokens.append(torch.multinomial((2 * fixed(20, 20))[tokens[-1]].softmax(1), 1)[:, 0])
    return Examples(torch.stack(tokens, 1), torch.stack(tokens, 1))


def masks(count):
    noisy, clean = pictures(count)
    return Examples(noisy, torch.bucketize(clean[:, 0], torch.tensor([0.35, 0.65])))


def language_model():
    return nn.Sequential(nn.Embedding(20, 12), nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 20))


PROBLEMS = {
    "class": (classes, lambda: mlp(4), {}),
    "labels": (labels, lambda: mlp(6), {}),
    "tags": (tags, lambda: token_model(5), {"labels": TAGS, "axis": 2}),
    "span": (spans, lambda: token_model(2, lambda logits: logits.unbind(2)), {}),
    "score": (scores, lambda: mlp(1), {"has_groups": True}),
    "embedding": (similarities, lambda: mlp(16), {"has_groups": True}),
    "next_token": (texts, language_model, {}),
    "values": (values, lambda: mlp(2), {}),
    "image": (lambda count: Examples(*pictures(count)), lambda: convolutions(1), {}),
    "mask": (masks, lambda: convolutions(3), {}),
}


def answer_for(kind):
    return build_answer(kind, AnswerContext(**PROBLEMS[kind][2]))


@cache
def trained(kind):
    torch.manual_seed(0)
    draw, model, answer = PROBLEMS[kind][0], PROBLEMS[kind][1](), answer_for(kind)
    answer.check(model(draw(10).inputs), draw(10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(250):
        inputs, targets, *_ = draw(40)
        if answer.learns_from_targets:
            loss = answer.loss(model(inputs), targets)
        else:
            loss = F.mse_loss(F.cosine_similarity(*model(inputs).chunk(2)), targets[:20])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()
