"""Export stored fate probabilities to the slots that CellRank reads."""

import contextlib
import io
import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError, Parameter
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.fates import get_lineage_label_column, read_fates
from pseudodiff._results.keys import Keys

CELLRANK_FATES_KEY = "lineages_fwd"
CELLRANK_STATES_KEY = "term_states_fwd"
CELLRANK_COLORS_KEY = f"{CELLRANK_STATES_KEY}_colors"


def write_for_cellrank(adata: AnnData, keys: Keys, *, overwrite: bool) -> Any:
    """Write CellRank's terminal states and fate probabilities, and return a GPCCA estimator that holds them."""
    fates = read_fates(adata, keys.key)
    terminal_states = get_obs_column(adata, keys.terminal_states)
    _check_cellrank_target(adata, overwrite=overwrite)
    _check_cells_unchanged(adata, keys, fates, terminal_states)
    cellrank = _import_cellrank()

    cellrank_names = {name: name.replace(",", ";") for name in fates}  # CellRank parses a comma as a union of lineages
    kernel = cellrank.kernels.PrecomputedKernel(adata, obsp_key=keys.transitions)
    estimator = cellrank.estimators.GPCCA(kernel)
    terminal_cells = {cellrank_names[name]: list(adata.obs_names[terminal_states == name]) for name in fates}
    estimator.set_terminal_states(terminal_cells)

    lineage_names = list(estimator.terminal_states.cat.categories)
    fates = fates.fillna(1 / fates.shape[1]).rename(columns=cellrank_names)[lineage_names]
    category_colors = _get_category_colors(adata, get_lineage_label_column(adata, keys.key))
    stored_colors = {cellrank_names.get(name): color for name, color in category_colors.items()}
    default_colors = zip(lineage_names, adata.uns[CELLRANK_COLORS_KEY], strict=True)
    colors = [stored_colors.get(name, default_color) for name, default_color in default_colors]
    adata.uns[CELLRANK_COLORS_KEY] = colors

    # CellRank has no public setter for fate probabilities that the estimator did not compute.
    estimator._write_fate_probabilities(cellrank.Lineage(fates.to_numpy(float), names=lineage_names, colors=colors))
    # A plain array, because anndata raises partway through writing a `cellrank.Lineage` to a file.
    adata.obsm[CELLRANK_FATES_KEY] = fates.to_numpy(float)
    return estimator


def _check_cellrank_target(adata: AnnData, *, overwrite: bool) -> None:
    if not overwrite and (CELLRANK_FATES_KEY in adata.obsm or CELLRANK_STATES_KEY in adata.obs.columns):
        raise InputError(
            f"CellRank's obsm[{CELLRANK_FATES_KEY!r}] or obs[{CELLRANK_STATES_KEY!r}] already exists. "
            "Pass `overwrite=True` to replace them.",
            parameters=[Parameter("overwrite", True)],
        )
    if adata.X is None:
        raise InputError("CellRank requires expression in `adata.X`, which is None. Store log-normalized counts there.")
    if not adata.obs_names.is_unique:
        raise InputError("CellRank requires unique `adata.obs_names`. Run `adata.obs_names_make_unique()` first.")


def _check_cells_unchanged(adata: AnnData, keys: Keys, fates: pd.DataFrame, terminal_states: pd.Series) -> None:
    transitions: Any = adata.obsp.get(keys.transitions)
    is_row_stochastic = transitions is not None and np.allclose(transitions.sum(1), 1)
    if not is_row_stochastic or set(fates) != set(terminal_states.dropna()):
        raise InputError(
            "Cells were dropped or added after `tl.lineages`, and CellRank requires the complete transition matrix "
            f"obsp[{keys.transitions!r}]. Run `tl.lineages` again."
        )


def _get_category_colors(adata: AnnData, column: str) -> dict[str, str]:
    categories = pd.Categorical(get_obs_column(adata, column)).categories if column in adata.obs.columns else []
    return dict(zip(map(str, categories), adata.uns.get(f"{column}_colors", []), strict=False))


def _import_cellrank() -> Any:
    import matplotlib  # imported lazily, to keep it out of the import time of `tl.pseudotime`

    # Importing CellRank imports scVelo, which would leave the caller's warnings suppressed.
    with warnings.catch_warnings(), matplotlib.rc_context(), contextlib.redirect_stdout(io.StringIO()):
        try:
            import cellrank
        except ModuleNotFoundError as error:
            raise ImportError("`tl.to_cellrank` requires CellRank: pip install 'pseudodiff[cellrank]'") from error
    return cellrank
