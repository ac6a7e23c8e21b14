"""The report's rows of recall by class, for the kinds that have classes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def recall_rows(names: Sequence[str], support: Tensor, before: Tensor | None, after: Tensor) -> list[dict[str, Any]]:
    """Return a row for each class that occurs. The tensors are counts, as (examples, classes): how many there are of a
    class, and how many of those each model finds. `lost` and `gained` let a reader tell a real fall from chance."""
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
