"""A training loop as Distiller's users write it, and schedules for it."""

import torch

from compress.distiller import file_config


def schedule(family, instance, args=None, **timing):
    timing = timing or {"starting_epoch": 0, "ending_epoch": 4, "frequency": 1}
    reference = {"instance_name": "it"} | ({"args": args} if args else {})
    return {f"{family}s": {"it": instance}, "policies": [{family: reference, **timing}]}


def merged(*schedules):
    sections = {key: value for part in schedules for key, value in part.items()}
    return sections | {"policies": [policy for part in schedules for policy in part["policies"]]}


def ranked(weights, sparsity=0.5, group="Filters", kind="L1RankedStructureParameterPruner", **more):
    return {"class": kind, "group_type": group, "desired_sparsity": sparsity, "weights": weights, **more}


def thinner(function="remove_filters", dataset="cifar10", epoch=1):
    remover = {"class": "StructureRemover", "thinning_func_str": function, "arch": "any", "dataset": dataset}
    return schedule("extension", remover, epochs=[epoch])


class Loop:
    def __init__(self, model, source, lr=0.1):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr, momentum=0.9)
        self.scheduler = file_config(model, self.optimizer, source)

    def epoch(self, epoch, inputs=None, steps=1, **end):
        """Without inputs, only the callbacks run."""
        scheduler, optimizer = self.scheduler, self.optimizer
        scheduler.on_epoch_begin(epoch)
        for step in range(steps):
            at = {"minibatch_id": step, "minibatches_per_epoch": steps, "optimizer": optimizer}
            scheduler.on_minibatch_begin(epoch, **at)
            if inputs is not None:
                loss = scheduler.before_backward_pass(epoch, loss=(self.model(inputs) - 1).square().mean(), **at)
                optimizer.zero_grad()
                loss.backward()
                scheduler.before_parameter_optimization(epoch, **at)
                optimizer.step()
            scheduler.on_minibatch_end(epoch, **at)
        scheduler.on_epoch_end(epoch, optimizer, **end)
        return self

    @property
    def lr(self):
        return self.optimizer.param_groups[0]["lr"]

    def zeros(self, name):
        weight = self.model.get_parameter(name)
        return weight.numel() - int(weight.count_nonzero())
