from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._results.gene_pseudotime import read_gene_result


def gene_pseudotime(
    adata: AnnData, stat: Literal["mean", "var", "direction_confidence"] = "mean", *, key: str = "pseudotime"
) -> pd.DataFrame | pd.Series:
    """Get the per-gene pseudotimes from :func:`~pseudodiff.tl.gene_pseudotime`.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.gene_pseudotime`.
    stat
        The posterior mean, the posterior variance, or each gene's direction confidence.
    key
        The `key_added` of the run.

    Returns
    -------
    For `"mean"` and `"var"`, a data frame of cells by stored genes. For `"direction_confidence"`, a series indexed by
    gene, which is NaN for results from version 0.1.
    """
    if stat not in ("mean", "var", "direction_confidence"):
        raise InputError(f"`stat` must be 'mean', 'var' or 'direction_confidence'; got {stat!r}.", parameters=["stat"])
    result = read_gene_result(adata, key)
    if stat == "direction_confidence":
        return pd.Series(result.confidence, result.names, name=stat)
    values = result.mean if stat == "mean" else result.var
    return pd.DataFrame(np.array(values), adata.obs_names, result.names)
