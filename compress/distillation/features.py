"""Matching inner layers of the student to the teacher's, as in "FitNets" (Romero 2015)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from compress.config.distillation import FeatureMatch
from compress.core.devices import seeded
from compress.core.inputs import Inputs, tensors_in
from compress.core.modules import device_of, predict
from compress.core.padding import mean_without_padding
from compress.core.policy import SideOptimizer
from compress.core.samples import Samples
from compress.errors import InputError, suggest, under

_ADAPTER_LR = 3e-3


class _Tap:
    """A forward hook that stores the latest output of a module."""

    def __init__(self, model: nn.Module, path: str) -> None:
        modules = dict(model.named_modules())
        if path not in modules:
            raise InputError(f"there is no layer '{path}'. {suggest(path, filter(None, modules))}")
        self.model, self.module, self.path = model, modules[path], path
        self.output: Tensor | None = None
        self.handle: RemovableHandle | None = None

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        # A copy, because an in-place ReLU may follow.
        self.output = tensors_in(output)[0].to(torch.float32, copy=True)

    def __deepcopy__(self, memo: object) -> Any:
        return lambda *_: None  # a copy of the model must not feed this tap

    def attach(self) -> None:
        self.handle = self.handle or self.module.register_forward_hook(self)

    def detach(self) -> None:
        if self.handle:
            self.handle.remove()
        self.handle = self.output = None

    def take(self) -> Tensor:
        """Return and clear the stored output, as (batch, channels, ...). Token sequences are transposed to this."""
        output, self.output = self.output, None
        if output is None:
            raise InputError(f"'{self.path}' never runs in the model's forward pass. Name a layer that does.")
        return output.movedim(-1, 1) if output.ndim == 3 and not isinstance(self.module, nn.Conv1d) else output

    def sample(self, example: Inputs) -> Tensor:
        with self.module.register_forward_hook(self):
            predict(self.model, example)
        return self.take()


class FeatureMatcher:
    def __init__(self, matches: Sequence[FeatureMatch], samples: Samples, seed: int, teacher: nn.Module) -> None:
        self.samples, self.seed, self.weights = samples, seed, [match.weight for match in matches]
        self.pairs: list[tuple[_Tap, _Tap]] = []
        self._is_adapted = [match.adapter for match in matches]
        for index, match in enumerate(matches):
            with under("features", index, "student"):
                student_tap = _Tap(samples.model, match.student)
                own = student_tap.sample(samples.example())
            with under("features", index, "teacher"):
                teacher_tap = _Tap(teacher, match.teacher or match.student)
                taught = teacher_tap.sample(samples.example())
                if own.ndim != taught.ndim:
                    raise InputError(f"outputs of shapes {list(own.shape)} and {list(taught.shape)} can't be matched.")
            self.pairs.append((student_tap, teacher_tap))
        self.adapters: list[nn.Parameter] = []
        self.fit_adapters()

    def fit_adapters(self) -> None:
        """Create a linear map, with a bias column, from each student layer's channels to the teacher's.

        A match without an adapter gets an empty one. If thinning has changed any of their shapes, all of them are
        initialized again.
        """
        example = self.samples.example()
        shapes = [(theirs.sample(example).shape[1], ours.sample(example).shape[1] + 1) for ours, theirs in self.pairs]
        for index, (outputs, inputs) in enumerate(shapes):
            if not self._is_adapted[index] and outputs != inputs - 1:
                problem = f"the student has {inputs - 1} channels here, and the teacher {outputs}."
                raise InputError(f"{problem} Remove this key.", ("features", index, "adapter"))
        shapes = [shape if is_adapted else (0, 0) for shape, is_adapted in zip(shapes, self._is_adapted, strict=True)]
        if shapes != [adapter.shape for adapter in self.adapters]:
            generator = seeded(self.seed, "adapters")
            initial = [torch.randn(shape, generator=generator) * 0.1 / max(shape[1], 1) ** 0.5 for shape in shapes]
            self.adapters = [nn.Parameter(values.to(device_of(self.samples.model))) for values in initial]
            self.optimizer = SideOptimizer(self.adapters, _ADAPTER_LR)

    def attach(self) -> None:
        for pair in self.pairs:
            for tap in pair:
                tap.attach()

    def detach(self) -> None:
        for pair in self.pairs:
            for tap in pair:
                tap.detach()

    def loss(self, masks: list[Tensor]) -> Tensor:
        terms = []
        for (ours, theirs), adapter, weight in zip(self.pairs, self.adapters, self.weights, strict=True):
            student, teacher = ours.take(), theirs.take()
            if student.shape[2:] != teacher.shape[2:]:
                student = F.interpolate(student, teacher.shape[2:], mode="area")
            student, teacher = student.movedim(1, -1), teacher.movedim(1, -1)
            adapted = F.linear(student, adapter[:, :-1], adapter[:, -1]) if adapter.numel() else student
            real = masks if teacher.ndim > 2 else []
            error, energy = (mean_without_padding(each.square(), real) for each in (adapted.float() - teacher, teacher))
            # Dividing by the teacher's mean square lets the same loss weight suit any layer.
            terms.append(weight * error / energy.clamp_min(1e-12))
        return torch.stack(terms).sum()

    def step(self, progress: Tensor | float) -> None:
        self.optimizer.step(progress)

    def state_dict(self) -> dict[str, Any]:
        return {
            "adapters": [adapter.detach() for adapter in self.adapters],
            "optimizer": self.optimizer.adam.state_dict(),
            "attached": self.pairs[0][0].handle is not None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for adapter, values in zip(self.adapters, state["adapters"], strict=True):
            adapter.data.copy_(values)
        self.optimizer.adam.load_state_dict(state["optimizer"])
        if state["attached"]:
            self.attach()
        else:
            self.detach()
