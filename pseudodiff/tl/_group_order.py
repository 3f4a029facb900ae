from typing import Literal

import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.selection import get_group_labels
from pseudodiff._stats.precedence import compute_precedence


def group_order(
    adata: AnnData,
    groupby: str,
    *,
    stat: Literal["mean", "low", "high"] = "mean",
    level: float = 0.95,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Compute the precedence probability of each pair of groups.

    It is the probability that a random cell of one group has a lower pseudotime than a random cell of the other.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    groupby
        Column of `obs` with the group labels. Cells without a label or a pseudotime are excluded.
    stat
        The posterior mean, or a bound of an interval that also includes the sampling variability of each group.
    level
        Coverage of that interval.
    key
        The `key_added` of the run.

    Returns
    -------
    A data frame of groups by groups, sorted by mean pseudotime. Each entry is the probability that a cell of the row's
    group precedes a cell of the column's group. `adata` is not modified.
    """
    if stat not in ("mean", "low", "high"):
        raise InputError(f"`stat` must be 'mean', 'low' or 'high'; got {stat!r}.", parameters=["stat"])
    result = read_result(adata, key).log_diagnostics()
    cells = result.valid_cell_indices
    groups = get_group_labels(adata, groupby, cells)
    tables = compute_precedence(result.get_retained_samples(cells), groups, result.mean[cells], level)
    return tables[stat]
