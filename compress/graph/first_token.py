"""A graph optimization for classifiers that read only the first token: the last block skips the other tokens."""

from operator import getitem

import numpy as np
from torch import fx, nn

from compress.graph.node_facts import facts_of
from compress.graph.operators import argument, operator_of, shape_of, source_of
from compress.graph.parts import ancestors

_ROW_WISE = ("linear", "layer_norm", "pointwise", "sum", "product", "broadcast")
_ALL = slice(None)


def narrow_to_first_token(graph: fx.Graph, model: nn.Module) -> None:
    """Edit an evaluation graph to drop the other tokens after the last operator that mixes them with the first."""
    live = set(ancestors(graph, graph.find_nodes(op="output")))
    for pick in [node for node in graph.nodes if node in live and _picks_first_token(node)]:
        tokens, region = (shape_of(source_of(pick)) or ())[:2], {pick}
        for node in reversed(graph.nodes):
            readers = live.intersection(node.users)
            if readers and readers <= region and _is_row_wise(node, model, tokens):
                region.add(node)
        for node in [node for node in reversed(graph.nodes) if node not in live and _descends_from(node, region)]:
            graph.erase_node(node)  # size queries whose results are unused
        cuts: dict[fx.Node, fx.Node] = {}
        for node in [node for node in graph.nodes if node in region and node is not pick]:
            for source in node.all_input_nodes:
                if source not in region and (shape_of(source) or ())[1:-1] == tokens[1:]:
                    if source not in cuts:
                        with graph.inserting_before(node):
                            cuts[source] = graph.call_function(getitem, (source, (_ALL, slice(1))))
                        facts_of(cuts[source]).update(
                            {
                                "scopes": facts_of(node)["scopes"],
                                "value": facts_of(source)["value"][:, :1],
                                "edited": True,
                            }
                        )
                    node.replace_input_with(source, cuts[source])
            facts_of(node)["value"] = facts_of(node)["value"][:, :1]


def _picks_first_token(node: fx.Node) -> bool:
    return (
        node.target is getitem
        and len(shape_of(node.args[0]) or ()) == 3
        and node.args[1] in ((_ALL, 0), (_ALL, 0, _ALL))
    )


def _is_row_wise(node: fx.Node, model: nn.Module, tokens: tuple[int, ...]) -> bool:
    kind = facts_of(node).get("kind") or operator_of(node, model).kind
    over_tokens = kind == "layer_norm" and np.size(argument(node, model, 1, "normalized_shape")) > 1
    is_plain = all(len(shape_of(source) or ()) != 2 or source.op == "get_attr" for source in node.all_input_nodes)
    return kind in _ROW_WISE and (shape_of(node) or ())[:-1] == tokens and is_plain and not over_tokens


def _descends_from(node: fx.Node, region: set[fx.Node]) -> bool:
    return not region.isdisjoint(ancestors(node.graph, [node]))
