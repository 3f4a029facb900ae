from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import CellSpec
from pseudodiff._results.fates import read_fates
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.replicates import Covariates, read_replicates
from pseudodiff._results.selection import select_cells
from pseudodiff._stats.contrasts.fates import assign_committed_fates, compare_fate_proportions, count_committed_cells
from pseudodiff._stats.intervals import get_interval_quantiles


def compare_fates(
    adata: AnnData,
    groupby: str,
    *,
    sample_key: str | None,
    reference: Any = None,
    covariates: Covariates = None,
    paired: str | bool | None = None,
    mask_obs: CellSpec | None = None,
    level: float = 0.95,
    key: str = "pseudotime",
) -> pd.DataFrame:
    """Differential fate proportions between each condition and the reference.

    Compares each fate's proportion of the committed cells, stratified by pseudotime, so a pure delay has no effect.
    The proportions are compositional: a decrease in one fate increases the others. The unit of replication is the
    biological sample, never the cell.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.lineages`, run on all conditions together.
    groupby, sample_key, reference, covariates, paired, mask_obs, level, key
        As in :func:`~pseudodiff.tl.compare_abundance`.

    Returns
    -------
    One row per non-reference `condition` and fate, indexed by fate. `adata` is not modified.

    `log_fold_change`, with `_low` and `_high`
        Log2 ratio of the fate's proportion in the condition to its proportion in the reference.
    `p_value`, `q_value`
        The q-value controls the false discovery rate among that condition's fates. If either group has only one
        replicate, both values and the interval are missing.
    """
    get_interval_quantiles(level)  # validates `level`
    result = read_result(adata, key).log_diagnostics()
    fates = read_fates(adata, key)
    n_fates = fates.shape[1]
    if n_fates < 2:
        raise InputError(
            f"Comparing fate proportions requires at least 2 fates, but there is only one fate, {fates.columns[0]!r}. "
            "Use `tl.compare_abundance` to test for differential abundance along pseudotime."
        )
    selection = select_cells(adata, result, None, mask_obs)
    replicates = read_replicates(adata, result, selection, groupby, sample_key, reference, covariates, paired)
    fate_index = assign_committed_fates(fates.to_numpy(), result.mean)[replicates.cell_indices]
    committed = np.flatnonzero(fate_index >= 0)
    if not committed.size:
        raise InputError(
            f"None of the {len(fate_index):,} selected cells is committed to a fate. "
            "Extend `mask_obs` to cells with a later pseudotime.",
            parameters=["mask_obs"],
        )
    pseudotime = replicates.stack_pseudotime(result)[committed]
    replicate_index = replicates.replicate_index[committed]
    counts = count_committed_cells(pseudotime, replicate_index, fate_index[committed], len(replicates), n_fates)
    fate_names = pd.Index(fates.columns, name="fate")
    tables = [
        compare_fate_proportions(design, counts[:, rows], level).set_axis(fate_names)
        for rows, design in replicates.iter_comparisons()
    ]
    return replicates.concat_tables(tables)
