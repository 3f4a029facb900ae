"""Phase portraits, the input of the per-gene model."""

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.moments import compute_moments
from pseudodiff._input.layers import LayerChoice
from pseudodiff._input.lookup import MAX_LISTED_NAMES
from pseudodiff._models.joint.sampling import MIN_CELLS

_RELATIVE_TOLERANCE = 1e-5  # the rounding error of the neighbor means of a constant


def read_phase_portraits(
    adata: AnnData, genes: np.ndarray, layer_choice: LayerChoice, cell_mask: np.ndarray
) -> np.ndarray:
    """Return the spliced and unspliced moments [genes, selected cells, 2].

    Raises `InputError` for genes whose moments carry no information about pseudotime.
    """
    cells = np.flatnonzero(cell_mask)
    if len(cells) < MIN_CELLS:
        raise InputError(f"The model needs at least {MIN_CELLS} cells, and there are {len(cells)}.")
    spliced, unspliced = compute_moments(adata, genes, ExpressionConfig(layer_choice), cells)
    portraits = np.stack([spliced.T, unspliced.T], -1)
    minimum = portraits.min(1)
    maximum = portraits.max(1)
    invalid_genes_by_reason = {
        "are negative or infinite": ((minimum < 0) | (maximum >= np.finfo(np.float32).max)).any(-1),
        "do not vary in one layer or both": (maximum - minimum <= _RELATIVE_TOLERANCE * maximum).any(-1),
        "are the same in both layers": (spliced == unspliced).all(0),
    }
    for reason, is_invalid in invalid_genes_by_reason.items():
        if is_invalid.any():
            names = ", ".join(map(repr, adata.var_names[genes[is_invalid][:MAX_LISTED_NAMES]]))
            n_unlisted = is_invalid.sum() - MAX_LISTED_NAMES
            suffix = f" and {n_unlisted:,} more" if n_unlisted > 0 else ""
            raise InputError(
                f"The smoothed counts of {names}{suffix} {reason}, so they carry no information about pseudotime. "
                "Remove them from `genes`.",
                parameters=["genes"],
            )
    return portraits
