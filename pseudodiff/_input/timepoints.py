"""Rank experimental time points that are given as numbers, dates, ordered categories or text such as "day 10"."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import get_obs_column

# A hyphen is a minus sign in "day -1" but a separator in "day-1".
_NUMBER_PATTERN = re.compile(r"((?:(?<!\S)-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+))")
_MISSING_LABELS = {"", "na", "n/a", "nan", "none", "<na>", "unknown"}
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float")
_MAX_LISTED_LABELS = 6


def rank_timepoints(column: pd.Series) -> np.ndarray:
    """Return the midrank of each cell's time point, scaled to (0, 1): float32 [cells], NaN where it is missing."""
    timepoints = pd.Series(_parse_timepoints(column))
    if np.isinf(timepoints).any():
        raise InputError(f"obs[{column.name!r}] contains infinite time points. Mark unknown time points as NaN.")
    if timepoints.nunique() < 2:
        raise InputError(
            f"obs[{column.name!r}] has fewer than two distinct time points, so it does not constrain the order."
        )
    return ((timepoints.rank() - 0.5) / timepoints.count()).to_numpy(np.float32)


def read_collection_times(adata: AnnData, time_key: str) -> np.ndarray:
    """Return `obs[time_key]` in its own unit: float64 [cells], NaN where it is missing."""
    labels = pd.Categorical(get_obs_column(adata, time_key)).remove_unused_categories()
    categories = labels.categories
    is_numeric = categories.inferred_type in _NUMERIC_TYPES
    values = categories.to_numpy(float) if is_numeric else _extract_numbers(categories.tolist())
    if values is None or np.isinf(values).any():
        raise InputError(
            f"`time_key`: obs[{time_key!r}] must hold finite numbers in one unit, or labels such as 'day 2'; "
            f"got {_format_labels(categories.tolist())}.",
            parameters=["time_key"],
        )
    return np.append(values, np.nan)[labels.codes]


def _parse_timepoints(column: pd.Series) -> np.ndarray:
    """Convert the labels to numbers [cells] that have the same order."""
    labels = pd.Categorical(column).remove_unused_categories()
    categories = labels.categories
    if labels.ordered:
        _check_category_order(column, categories.tolist())
        values = np.arange(len(categories), dtype=float)
    elif categories.inferred_type in _NUMERIC_TYPES:
        values = categories.to_numpy(float)
    elif categories.inferred_type in ("datetime64", "date", "timedelta64"):
        values = categories.argsort().argsort().astype(float)
    elif (numbers := _extract_numbers(categories.tolist())) is not None:
        values = numbers
    else:
        raise InputError(
            f"Cannot infer the order of the labels in obs[{column.name!r}]: {_format_labels(categories.tolist())}. "
            "Use numbers, or specify the order with pandas.Categorical(labels, categories=[...], ordered=True)."
        )
    return np.append(values, np.nan)[labels.codes]  # a missing label has the code -1


def _extract_numbers(labels: Sequence[object]) -> np.ndarray | None:
    """Extract the number from each label, or return None unless all have one number and the same prefix and suffix.

    Numbers with different suffixes, such as "12 h" and "2 d", are not comparable.
    """
    numbers = np.full(len(labels), np.nan)
    affixes = set()
    for index, label in enumerate(labels):
        text = str(label).strip().lower()
        if text in _MISSING_LABELS:
            continue
        parts = _NUMBER_PATTERN.split(text)
        if len(parts) != 3:
            return None
        prefix, number, suffix = parts
        numbers[index] = float(number)
        affixes.add((prefix.strip(" _"), suffix.strip(" _").removesuffix("s")))
    return numbers if len(affixes) <= 1 else None


def _check_category_order(column: pd.Series, categories: list[object]) -> None:
    """Reject the lexicographic order, "day 10" before "day 2", that `ordered=True` gives without `categories`."""
    names = list(map(str, categories))
    numbers = _extract_numbers(categories)
    if numbers is not None and names == sorted(names) and (np.diff(numbers) < 0).any():
        raise InputError(
            f"obs[{column.name!r}] is ordered alphabetically, not numerically: {_format_labels(categories)}. "
            "Reorder its categories, or make it unordered to sort by the numbers."
        )


def _format_labels(labels: Sequence[object]) -> str:
    listing = ", ".join(repr(str(label)) for label in labels[:_MAX_LISTED_LABELS])
    return f"{listing}, ..." if len(labels) > _MAX_LISTED_LABELS else listing
