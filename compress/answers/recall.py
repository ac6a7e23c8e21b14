"""The report's rows of recall by class, for the kinds that have classes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def recall_rows(names: Sequence[str], support: Tensor, before: Tensor | None, after: Tensor) -> list[dict[str, Any]]:
    """Return a report row with the recall of each class that occurs.

    The tensors are counts of shape (examples, classes). `support` counts the true instances, and `before` and `after`
    count those that each model finds. A row's `lost` and `gained` let a reader tell a real fall from chance.
    """
    rows = []
    for number in support.sum(0).nonzero().flatten().tolist():
        total, found = int(support[:, number].sum()), after[:, number].float()
        row = {"name": names[number], "examples": total, "baseline": None}
        row["compressed"] = round(100 * float(found.sum()) / total, 2)
        if before is not None:
            change = found - before[:, number].float()
            row["baseline"] = round(100 * float(before[:, number].sum()) / total, 2)
            row |= {"lost": int(-change.clamp(max=0).sum()), "gained": int(change.clamp(min=0).sum())}
        rows.append(row)
    return rows
