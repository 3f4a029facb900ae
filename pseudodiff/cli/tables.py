"""CSV output whose text a spreadsheet does not convert to formulas, numbers or dates."""

import csv
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._input.blocks import BLOCK_ROWS
from pseudodiff._input.lookup import get_obs_column
from pseudodiff._results.fates import read_fates
from pseudodiff._results.pseudotime import PseudotimeResult

INTERVAL_QUANTILES = (0.05, 0.95)
_FORMULA = r"[=+\-@\t\r'].*"
_NUMBER_OR_DATE = r"(?!(0|[1-9]\d{0,10})$)\s*[\d.][\d.,:/\-e% ]*"  # except short integers, which display unchanged
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_IS_FORMULA = re.compile(_FORMULA, re.DOTALL)
_NEEDS_ESCAPING = re.compile(
    rf"{_FORMULA}|{_NUMBER_OR_DATE}|{_MONTH}[ \-]?\d+|\d+[ \-]?{_MONTH}|true|false", re.IGNORECASE | re.DOTALL
)


def escape_spreadsheet_text(value: object, pattern: re.Pattern[str] = _NEEDS_ESCAPING) -> str:
    """Convert `value` to text, with a leading apostrophe if it matches `pattern`: by default, anything but text."""
    text = str(value)
    return f"'{text}" if pattern.fullmatch(text) else text


def build_cell_table(adata: AnnData, result: PseudotimeResult) -> pd.DataFrame:
    """Build the per-cell table: the pseudotime's mean, variance and interval, and the novelty and fates if stored."""
    keys = result.keys
    lower, upper = _compute_credible_intervals(result, adata.n_obs)
    columns = {keys.mean: result.mean, keys.var: result.var, f"{keys.key}_low": lower, f"{keys.key}_high": upper}
    if keys.novelty in adata.obs.columns:
        columns[keys.novelty] = get_obs_column(adata, keys.novelty).to_numpy()
    if keys.fates in adata.obsm:
        fates = read_fates(adata, keys.key)
        columns |= {f"fate_{name}": probability.to_numpy() for name, probability in fates.items()}
    return pd.DataFrame(columns, pd.Index(adata.obs_names, name="cell"))


def write_csv(table: pd.DataFrame | str, path: Path, *, for_r: bool = False) -> None:
    """Write `table`, with its index as the first column.

    A string explains why a table is unavailable. It is written as a one-row table, so that no stale file remains.
    `for_r` escapes only formulas, so that R can match names such as "3-1" with those of its object.
    """
    escape_text = partial(escape_spreadsheet_text, pattern=_IS_FORMULA if for_r else _NEEDS_ESCAPING)
    table = pd.DataFrame({"note": [table]}) if isinstance(table, str) else table.reset_index(allow_duplicates=True)
    for column_index, (_, column) in enumerate(list(table.items())):
        if not pd.api.types.is_numeric_dtype(column):
            table.isetitem(column_index, column.astype(object).map(escape_text, na_action="ignore"))
    table = table.rename(columns=escape_text)
    # Excel needs the byte order mark to detect UTF-8. In an ASCII locale, R reads it as part of the first column name.
    table.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC, encoding="utf-8" if for_r else "utf-8-sig")


def _compute_credible_intervals(result: PseudotimeResult, n_obs: int) -> np.ndarray:
    """Compute the lower and upper bounds, [2, cells], in chunks of cells. Cells without a pseudotime get NaN."""
    bounds = np.full((2, n_obs), np.nan)
    chunk_count = 1 + len(result.valid_cell_indices) // BLOCK_ROWS
    for cell_indices in np.array_split(result.valid_cell_indices, chunk_count):
        bounds[:, cell_indices] = np.quantile(result.get_retained_samples(cell_indices), INTERVAL_QUANTILES, axis=1)
    return bounds
