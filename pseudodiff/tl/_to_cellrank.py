from typing import Any

from anndata import AnnData

from pseudodiff._results.cellrank import write_for_cellrank
from pseudodiff._results.pseudotime import read_result


def to_cellrank(adata: AnnData, *, overwrite: bool = False, key: str = "pseudotime") -> Any:
    """Export the fate probabilities from :func:`~pseudodiff.tl.lineages` to the slots that CellRank reads.

    Requires CellRank: `pip install 'pseudodiff[cellrank]'`. CellRank supports neither missing fate probabilities nor
    commas in lineage names, so missing probabilities are set to uniform, and commas are replaced with semicolons.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.lineages`.
    overwrite
        Replace existing fate probabilities or terminal states in CellRank's slots.
    key
        The `key_added` of the run.

    Returns
    -------
    A `cellrank.estimators.GPCCA` with the fate probabilities, for `compute_lineage_drivers` and its other methods.
    Writes `obsm["lineages_fwd"]`, `obs["term_states_fwd"]`, and the metadata that CellRank stores with them.
    """
    result = read_result(adata, key)
    return write_for_cellrank(adata, result.keys, overwrite=overwrite)
