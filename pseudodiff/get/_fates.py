import pandas as pd
from anndata import AnnData

from pseudodiff._results.fates import read_fates
from pseudodiff._results.keys import Keys
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.target import has_cell_slots


def fates(adata: AnnData, *, key: str = "pseudotime") -> pd.DataFrame:
    """The fate probabilities from :func:`~pseudodiff.tl.lineages`.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.lineages`.
    key
        The `key_added` of the run.

    Returns
    -------
    Cells by terminal states. Rows sum to 1, or are NaN for cells that have no pseudotime or reach no terminal state.
    """
    if has_cell_slots(adata, Keys(key)):  # the posterior samples may have been deleted to save space
        read_result(adata, key)
    return read_fates(adata, key)
