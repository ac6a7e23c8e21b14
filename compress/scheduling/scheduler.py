"""The scheduler, which calls each policy at its steps. Its cost and memory don't depend on the length of the run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compress.config.times import Timeline
from compress.core.inputs import Inputs
from compress.core.masks import Masks
from compress.core.modules import stored_tensors, tensor_at
from compress.core.plans import Numbers
from compress.core.policy import Policy
from compress.core.samples import Batch, Samples
from compress.core.state import Cut, is_quantized, state_of
from compress.distillation.policy import Distillation
from compress.errors import InputError
from compress.pruning.thinning import thin_model
from compress.scheduling import structure

STATE_VERSION = 2


class PolicyScheduler:
    """Applies a list of policies during training.

    Call `begin_step`, `adjust_loss` and `end_step` around each optimizer step, and `finish` after the last.
    """

    def __init__(self, policies: Sequence[Policy], samples: Samples, timeline: Timeline) -> None:
        self.policies, self.model, self.samples, self.timeline = list(policies), samples.model, samples, timeline
        self._optimizer: torch.optim.Optimizer | None = None
        self._hooked: torch.optim.Optimizer | None = None
        self.steps_done = 0
        self.listeners: list[Callable[[Mapping[str, Cut]], None]] = []
        """Callbacks for code that holds references to the model's tensors. They run when those are replaced."""
        self.active: list[Policy] = []
        self._timed = [policy for policy in policies if not policy.after_training]
        self.targets_met_after = max((policy.reached_after() for policy in self._timed), default=-1)
        self._begun = -1
        self._lay_out: Callable[[nn.Module, Inputs], object] | None = None
        state_of(self.model).observe_edits(self._restructured)

    @property
    def masks(self) -> Masks:
        return state_of(self.model).masks

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer is not None and optimizer is not self._optimizer:
            for policy in self.policies:
                policy.bind_optimizer(optimizer)
        self._optimizer = optimizer
        self._hook_optimizer()

    def _hook_optimizer(self) -> None:
        if self._optimizer not in (None, self._hooked) and any(policy.needs_gradients for policy in self.policies):
            assert self._optimizer
            self._optimizer.register_step_pre_hook(lambda *_: self.before_optimizer())
            self._hooked = self._optimizer

    def add(self, policy: Policy) -> None:
        """Add a policy without scheduling it. The caller decides when it acts."""
        self.policies.append(policy)
        if self._optimizer:
            policy.bind_optimizer(self._optimizer)
        self._hook_optimizer()

    @property
    def targets_met(self) -> bool:
        return self._begun >= self.targets_met_after

    @property
    def updates_now(self) -> bool:
        """Whether the coming `begin_step` will let a policy act."""
        return self.steps_done > self._begun and any(
            policy.window.updates_at(self.steps_done) for policy in self._timed
        )

    def begin_step(self, ids: np.ndarray | None = None, defer: bool = False) -> dict[Policy, Numbers]:
        """Run the updates that are due, and prepare the active policies for this step.

        With `defer`, if all due updates can run in a CUDA graph, they are returned for the caller to apply instead.
        """
        step, deferred = self.steps_done, {}
        self.active = [policy for policy in self._timed if policy.window.covers(step)]
        if step > self._begun:
            self._begun = step
            due = [policy for policy in self.active if policy.window.updates_at(step)]
            if defer:
                deferred = {policy: numbers for policy in due if (numbers := policy.plan_update(step)) is not None}
            if len(deferred) < len(due):  # defer all or none, since each must see the effect of earlier ones
                deferred = {}
                for policy in due:
                    self._thin_for(policy)
                    policy.update(step)
            for policy in self.active:
                policy.before_step(step)
        for policy in self.active:
            policy.planned = policy.plan_step(step, ids)
        return deferred

    def skip_to(self, step: int) -> None:
        """Bring the model into the shape that it has at `step`, without training it."""
        windows = [policy.window for policy in self._timed]
        for self.steps_done in sorted({min(moment, step) for w in windows for moment in (w.start, w.last_update)}):
            self.begin_step()
        self.steps_done = step

    def adjust_loss(self, loss: Tensor, batch: Batch | None, outputs: Any) -> Tensor:
        # Distillation goes first, so that it blends only the task's loss and does not scale the penalties.
        for policy in sorted(self.active, key=lambda policy: not isinstance(policy, Distillation)):
            loss = policy.adjust_loss(loss, batch, outputs)
        return loss

    def before_optimizer(self) -> None:
        """Run the policies that need gradients.

        A hook calls this as the optimizer's step begins. A second call in one step changes nothing.
        """
        for policy in self.active:
            if policy.needs_gradients:
                policy.before_optimizer()

    def observe(self, loss: Tensor | float | None, metric: Tensor | float | None) -> None:
        """Pass a validation's results to the policies. Call this after each validation."""
        for policy in self.policies:
            policy.observe(self.steps_done, {"loss": loss, "metric": metric})

    def after_optimizer(self) -> None:
        self.masks.apply()
        for policy in self.active:
            policy.after_step(self.steps_done)

    def advance(self) -> None:
        """Count the step, and close the windows that end with it."""
        self.steps_done += 1
        for policy in self.active:
            policy.advance(self.steps_done)
            if self.steps_done == policy.window.end:
                policy.close()

    def end_step(self) -> None:
        self.after_optimizer()
        self.advance()

    def close(self) -> None:
        """End the windows that are still open, as they are when a run stops early."""
        for policy in self.active:
            if self.steps_done < policy.window.end:
                policy.close()

    def finish(self) -> None:
        for policy in self.policies:
            self._thin_for(policy)
            policy.finish()

    def _thin_for(self, policy: Policy) -> None:
        if policy.needs_thinned_model and self.masks.awaits_thinning and not is_quantized(self.model):
            thin_model(self.model, self.samples.example())

    def keep_layout(self, lay_out: Callable[[nn.Module, Inputs], object]) -> None:
        """Have `lay_out` set the parameters' memory format, now and after each structural edit."""
        self._lay_out = lay_out
        self._restructured({})

    def _restructured(self, cuts: Mapping[str, Cut]) -> None:
        """Update the optimizer, memory format, policies and listeners after a structural edit, all in one place."""
        if self.optimizer:
            _cut_optimizer(self.optimizer, cuts)
        if self._lay_out:  # first, since the others take views of the parameters' memory
            self._lay_out(self.model, self.samples.example())
            self.masks.refresh()
        for policy in self.policies:
            policy.cut(cuts)
            policy.restructured()
        for listener in self.listeners:
            listener(cuts)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "steps_done": self.steps_done,
            "begun": self._begun,
            **state_of(self.model).state_dict(),
            "policies": [policy.state_dict() for policy in self.policies],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the scheduler and the model's saved shapes. Load the model's and optimizer's states afterwards."""
        if state["version"] > STATE_VERSION:
            raise InputError("this scheduler state was saved by a newer nncompress. Upgrade to load it.")
        if len(state["policies"]) != len(self.policies):
            raise InputError("this state was saved under another schedule. Resume with the one that it started with.")
        model = self.model
        before = stored_tensors(model)
        # An update at step 0 may have thinned this model already, and to other widths.
        structure.restore(model, state["structure"], self.samples.example, may_widen=True)
        state_of(model).observe_edits(self._restructured)
        self.masks.load_state_dict(state["masks"])
        after = {name: tensor_at(model, name) for name in before}
        self._restructured(
            {name: Cut(old, after[name], _blank(after[name])) for name, old in before.items() if after[name] is not old}
        )
        self.steps_done, self._begun = state["steps_done"], state["begun"]
        for policy, saved in zip(self.policies, state["policies"], strict=True):
            policy.load_state_dict(saved)


def _blank(like: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda _: torch.zeros_like(like)


def _cut_optimizer(optimizer: torch.optim.Optimizer, cuts: Mapping[str, Cut]) -> None:
    """Put the thinned parameters into the optimizer, and cut their state, such as momentum, to match."""
    by_identity = {id(cut.old): cut for cut in cuts.values()}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if cut := by_identity.get(id(parameter)):
                group["params"][index] = cut.new
                state = optimizer.state.pop(parameter, {})
                # Factored statistics, as in Adafactor, can't be cut, so such a state starts again.
                if all(value.shape in (parameter.shape, ()) for value in state.values() if isinstance(value, Tensor)):
                    optimizer.state[cut.new] = {
                        key: cut.take(value) if isinstance(value, Tensor) and value.ndim else value
                        for key, value in state.items()
                    }
