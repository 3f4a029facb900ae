"""The table of gene modules, which `tl.gene_modules` returns and the plots compute by default."""

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError, Parameter
from pseudodiff._expression.trends import read_trend_inputs, select_test_config
from pseudodiff._input.lookup import CellSpec
from pseudodiff._input.missing import warn_missing_genes
from pseudodiff._options import validate_integer
from pseudodiff._results.curves import LineageSpec, resolve_module_lineages
from pseudodiff._results.pseudotime import PseudotimeResult
from pseudodiff._stats.association import (
    FDR_THRESHOLD,
    combine_p_values,
    compute_cross_fit,
    compute_gene_p_values,
    compute_q_values,
)
from pseudodiff._stats.modules import Modules, find_modules

MAX_MODULES = 100


def compute_module_table(
    adata: AnnData, result: PseudotimeResult, lineage: LineageSpec, n_modules: int | None, mask_obs: CellSpec | None
) -> pd.DataFrame:
    if n_modules is not None:
        n_modules = validate_integer("n_modules", n_modules, 1, MAX_MODULES)
    lineage_names = resolve_module_lineages(adata, result, lineage, mask_obs)
    inputs, is_missing = read_trend_inputs(adata, result, select_test_config(adata, result), lineage_names, mask_obs)
    warn_missing_genes(adata, is_missing)

    cross_fit = compute_cross_fit(inputs)
    lineages = inputs.select_lineages()
    p_values = combine_p_values(np.stack([compute_gene_p_values(cells, cross_fit) for cells in lineages]))
    q_values = compute_q_values(p_values, ~is_missing)
    genes = np.flatnonzero(q_values < FDR_THRESHOLD)
    if n_modules is not None and n_modules > len(genes):
        raise InputError(
            f"{Parameter('n_modules', n_modules)} exceeds the number of dynamic genes, {len(genes)}.",
            parameters=[Parameter("n_modules", n_modules)],
        )
    modules = find_modules(lineages, genes, n_modules) if len(genes) else Modules(genes, np.empty(0), np.empty(0))
    columns = {
        "module": modules.module_index + 1,
        "membership": modules.membership,
        "correlation": modules.correlation,
        "q_value": q_values[genes],
    }
    table = pd.DataFrame(columns, adata.var_names[genes])
    return table.sort_values(["module", "membership", "q_value"], ascending=[True, False, True])
