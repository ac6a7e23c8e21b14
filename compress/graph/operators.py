"""The table of operators' properties. An operator that is not in it pins its channels and stays in float."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from compress.core.layers import LayerType, plain_type_of, type_of_function
from compress.core.modules import tensor_at
from compress.graph.node_facts import facts_of


@dataclass(frozen=True)
class Operator:
    kind: str
    keeps_zero: bool = True
    """Whether a channel of zeros stays zero."""
    keeps_grid: bool = False
    """Whether it only moves or selects values, so that quantized values stay on their grid."""
    scales: bool = False
    """Whether f(s·x) = s·f(x) for a positive factor s per channel."""
    integer: bool = False
    """Whether ONNX Runtime has an integer kernel for it."""
    spatial: int = 0
    """How many trailing axes it mixes."""


_MOVES: dict[str, Any] = {"keeps_grid": True, "scales": True}
_ROWS: list[tuple[Operator, str]] = [
    (Operator("batch_norm"), "batchnorm batchnorm1d batchnorm2d batchnorm3d syncbatchnorm"),
    (Operator("instance_norm"), "instancenorm instancenorm1d instancenorm2d instancenorm3d"),
    (Operator("layer_norm", keeps_zero=False), "layernorm rmsnorm"),
    (Operator("mixing_norm"), "groupnorm localresponsenorm"),
    (Operator("prelu"), "prelu"),
    (
        Operator("pointwise", **_MOVES),
        "identity contiguous clone detach relu dropout dropout1d dropout2d dropout3d droppath stochasticdepth",
    ),
    (Operator("pointwise", scales=True, integer=True), "leakyrelu"),
    (Operator("pointwise", keeps_zero=False, integer=True), "sigmoid"),
    (
        Operator("pointwise"),
        "relu6 gelu silu mish hardswish elu selu celu tanh sin abs neg square sqrt erf sign softsign "
        "tan sinh asin atan asinh atanh expm1 log1p floor ceil round trunc hardshrink softshrink tanhshrink "
        "float to type typeas",
    ),
    (
        Operator("pointwise", keeps_zero=False),
        "hardsigmoid hardtanh softplus logsigmoid cos cosh acos exp exp2 erfc rsqrt clamp clip clampmin clampmax "
        "zeroslike oneslike",
    ),
    (Operator("sum", scales=True, integer=True), "add iadd"),
    (Operator("sum", scales=True), "sub isub rsub maximum minimum"),
    (Operator("product", integer=True), "mul imul"),
    (Operator("broadcast", keeps_zero=False), "div truediv itruediv pow where maskedfill gt ge lt le expandas"),
    *((Operator("spatial", spatial=n, **_MOVES), f"maxpool{n}d") for n in (1, 2, 3)),
    *((Operator("spatial", spatial=n, scales=True), f"adaptivemaxpool{n}d") for n in (1, 2, 3)),
    *(
        (Operator("spatial", spatial=n, scales=True, integer=True), f"avgpool{n}d adaptiveavgpool{n}d")
        for n in (1, 2, 3)
    ),
    (Operator("resample", scales=True), "interpolate upsample upsamplingnearest2d upsamplingbilinear2d"),
    (Operator("pad", keeps_zero=False), "pad zeropad1d zeropad2d constantpad2d reflectionpad2d replicationpad2d"),
    (Operator("reshape", **_MOVES), "view reshape viewas reshapeas flatten unflatten squeeze unsqueeze"),
    (Operator("expand"), "expand"),
    (Operator("permute", **_MOVES), "permute transpose swapaxes t movedim moveaxis"),
    (Operator("cat", integer=True), "cat concat concatenate"),
    (Operator("stack"), "stack"),
    (Operator("split"), "split chunk tensorsplit"),
    (Operator("unbind"), "unbind"),
    (Operator("index"), "getitem"),
    (Operator("reduce"), "mean sum amax amin max min"),
    (Operator("along", keeps_zero=False), "softmax logsoftmax"),
    (Operator("matmul", keeps_zero=False), "matmul bmm scaleddotproductattention"),
    (Operator("channel_shuffle"), "channelshuffle"),
    (Operator("pixel_shuffle"), "pixelshuffle"),
    (Operator("glu"), "glu"),
    (Operator("size"), "size dim numel getattr newzeros newones newempty newfull"),
]
OPERATORS = {name: operator for operator, names in _ROWS for name in names.split()}
UNKNOWN = Operator("unknown", keeps_zero=False)


def operator_name(node: fx.Node, model: nn.Module) -> str:
    """Return a normalized name that is the same for the module, function and method forms of an operator."""
    if node.op == "call_module":
        name = type(module_of(node, model)).__name__
    else:
        name = node.target if isinstance(node.target, str) else node.target.__name__
    return name.lower().replace("_", "")


def operator_of(node: fx.Node, model: nn.Module) -> Operator:
    if node.op in ("placeholder", "get_attr", "output"):
        return Operator(node.op)
    if facts_of(node).get("opaque"):
        return UNKNOWN
    if (layer := layer_type(node, model)) and layer.widths:
        return Operator(layer.kind)
    if node.op == "call_function":
        package = (node.target.__module__ or "torch").partition(".")[0]
        if package not in ("torch", "torchvision", "_operator", "builtins") or isinstance(node.target, type):
            return UNKNOWN
    found = OPERATORS.get(operator_name(node, model), UNKNOWN)
    return UNKNOWN if found.kind == "size" and node.target is getattr and shape_of(node) is not None else found


def layer_type(node: fx.Node, model: nn.Module) -> LayerType | None:
    if node.op == "call_module":
        return plain_type_of(module_of(node, model))
    is_torchs = node.op == "call_function" and (node.target.__module__ or "torch").startswith("torch")
    return type_of_function(getattr(node.target, "__name__", "")) if is_torchs else None


def module_of(node: fx.Node, model: nn.Module) -> nn.Module:
    return model.get_submodule(str(node.target))


def shape_of(node: Any) -> tuple[int, ...] | None:
    value = facts_of(node).get("value") if isinstance(node, fx.Node) else None
    return tuple(value.shape) if isinstance(value, Tensor) else None


def source_of(node: fx.Node) -> fx.Node:
    """Return the node that produces an operator's main input."""
    return node.all_input_nodes[0]


def raw_argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def argument(node: fx.Node, model: nn.Module, position: int, name: str, default: Any = None) -> Any:
    """Return the value of a function's argument, or of the module attribute of the same name."""
    if node.op == "call_module":
        return getattr(module_of(node, model), name, default)
    return fx.node.map_arg(raw_argument(node, position, name, default), lambda given: facts_of(given)["value"])


_TENSOR_ARGUMENTS = {
    **{kind: {"weight": 1, "bias": 2} for kind in ("conv", "transposed_conv", "linear")},
    "embedding": {"weight": 1},
    "batch_norm": {"running_mean": 1, "running_var": 2, "weight": 3, "bias": 4},
    "instance_norm": {"running_mean": 1, "running_var": 2, "weight": 3, "bias": 4},
    "prelu": {"weight": 1},
}


def tensor_names(node: fx.Node, model: nn.Module) -> dict[str, str] | None:
    """Return the names of a layer's stored tensors by role, or None if it is not a layer or computes one of them."""
    roles = _TENSOR_ARGUMENTS.get(operator_of(node, model).kind)
    if roles is None:
        return None
    if node.op == "call_module":
        module = module_of(node, model)
        stored = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        present = [role for role in roles if getattr(module, role, None) is not None]
        return {role: f"{node.target}.{role}" for role in present} if set(present) <= set(stored) else None
    given = {role: raw_argument(node, position, role) for role, position in roles.items()}
    given = {role: value for role, value in given.items() if value is not None}
    if any(value.op != "get_attr" for value in given.values()):
        return None
    names = {role: str(value.target) for role, value in given.items()}
    learned = all(isinstance(tensor_at(model, names[role]), nn.Parameter) for role in ("weight",) if role in names)
    return names if learned or "running_mean" in names else None


def weight_name(node: fx.Node, model: nn.Module, kinds: Collection[str] = ("conv", "linear")) -> str | None:
    """Return the name of the node's stored weight, or None if it has none or is not a layer of one of these kinds."""
    names = tensor_names(node, model) if operator_of(node, model).kind in kinds else None
    return names.get("weight") if names else None
