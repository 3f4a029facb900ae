"""The counts, batch codes and unmeasured genes of selected cells."""

import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._input.counts import CountReader
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._stats.trends import subsample_cells

_CELL_CHUNK_SIZE = 8192

logger = logging.getLogger("pseudodiff")


def iter_count_chunks(
    reader: CountReader, cells: np.ndarray
) -> Iterator[tuple[sp.csr_matrix, sp.csr_matrix, np.ndarray]]:
    """Yield `reader.read` of consecutive chunks of the sorted indices `cells`."""
    for rows in np.split(cells, range(_CELL_CHUNK_SIZE, len(cells), _CELL_CHUNK_SIZE)):
        is_contiguous = rows[-1] - rows[0] < len(rows)
        yield reader.read(slice(rows[0], rows[-1] + 1) if is_contiguous else rows)


def find_zero_filled_genes(
    adata: AnnData, config: ExpressionConfig, cells: np.ndarray, condition_codes: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask [genes] of the genes that a merge filled with zeros in some of the sorted `cells`.

    With `condition_codes` [len(cells)], the genes that are deleted in a whole condition are not included.
    """
    if not config.has_unmeasured_genes:
        return np.zeros(adata.n_vars, bool)
    from pseudodiff._input import unmeasured  # deferred: imports torch

    sampled_rows = subsample_cells(len(cells))
    spliced, _, _ = config.create_reader(adata).read(cells[sampled_rows])
    batch_codes = get_batch_codes(adata, config, cells[sampled_rows])
    if condition_codes is None:
        return unmeasured.find_unmeasured_genes(spliced, batch_codes)
    annotations = adata.var if isinstance(adata.var, pd.DataFrame) else adata.var.to_memory()
    has_annotation = annotations.notna().to_numpy(bool)
    sampled_codes = condition_codes[sampled_rows]
    return unmeasured.find_unmeasured_genes_by_condition(spliced, batch_codes, sampled_codes, has_annotation)


def get_batch_codes(adata: AnnData, config: ExpressionConfig, cells: np.ndarray) -> np.ndarray | None:
    """Return consecutive batch codes [len(cells)], or None for a single batch. Unlabeled cells form one more batch."""
    if config.batch_key is None:
        return None
    if config.batch_key not in adata.obs:
        logger.warning("The run's batch column obs[%r] is missing, so batches are not corrected.", config.batch_key)
        return None
    codes, _ = pd.factorize(get_obs_column(adata, config.batch_key).iloc[cells], use_na_sentinel=False)
    return codes if codes.any() else None
