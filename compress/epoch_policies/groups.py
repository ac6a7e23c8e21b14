"""Named tensors, each seen on its own as groups of weights."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from compress.errors import InputError, suggest


def named_amounts(model: nn.Module, amounts: Mapping[str, float]) -> dict[str, float]:
    """The amounts under the names that the mask store knows, with `*` spelled out."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    canonical = {id(parameter): name for name, parameter in model.named_parameters()}
    found = {}
    for name, amount in amounts.items():
        if name in parameters:
            found[canonical[id(parameters[name])]] = amount
        elif name != "*":
            raise InputError(f"'{name}' matches no parameter of the model. {suggest(name, parameters)}", ("tensors",))
    others = [name for name in canonical.values() if "*" in amounts and name not in found]
    return found | {name: amounts["*"] for name in others if not name.startswith("_quantizers.")}


def require_fit(name: str, weight: Tensor, group: str, block: Sequence[int] = (1, 1)) -> None:
    problem = None
    if weight.ndim < {"channel": 2, "filter": 2, "kernel": 3, "block": 3}.get(group, 0):
        problem = f"has no {group}s"
    elif group == "block" and (len(weight) if block[1] == 1 else weight.shape[:2].numel()) % (block[0] * block[1]):
        problem = f"can't be cut into blocks of {list(block)}"
    if problem:
        raise InputError(f"{name}, of shape {list(weight.shape)}, {problem}. Choose another group.", ("tensors",))


class Grouping:
    """A view of a weight in three axes, of which `axes` run within a group."""

    def __init__(self, weight: Tensor, group: str, block: Sequence[int] = (1, 1)) -> None:
        self.shape = weight.shape
        self.axes: tuple[int, ...] = (0, 2)
        self.view: tuple[int, int, int]
        if group == "block":
            self.axes = (1,)
            self.view = (-1, block[0] * block[1], weight.shape[1 if block[1] == 1 else 2 :].numel())
        elif group == "channel":
            self.view = (len(weight), weight.shape[1], -1)
        else:
            leading = {"tensor": 0, "filter": 1, "kernel": 2, "element": weight.ndim}[group]
            self.view = (1, weight.shape[:leading].numel(), -1)

    def grouped(self, weight: Tensor) -> Tensor:
        return weight.reshape(self.view)

    def scores(self, weight: Tensor, criterion: str) -> Tensor:
        """One for each group: the mean, root mean square or largest magnitude."""
        values = self.grouped(weight.detach().float())
        if criterion == "l2":
            return values.square().mean(self.axes).sqrt().flatten()
        return (values.abs().amax(self.axes) if criterion == "max" else values.abs().mean(self.axes)).flatten()

    def spread(self, values: Tensor) -> Tensor:
        """One value for each group, expanded to the weight's shape."""
        sizes = list(self.view)
        sizes[sizes.index(-1)] = self.shape.numel() // -(sizes[0] * sizes[1] * sizes[2])
        return (
            values.view([1 if axis in self.axes else size for axis, size in enumerate(sizes)])
            .expand(sizes)
            .reshape(self.shape)
        )
