"""Random subsampling of rows without replacement."""

from collections.abc import Sequence

import numpy as np

ROWS_PER_REQUIRED_GROUP = 30
MAX_BATCH_QUOTA = 20


def subsample_uniform(n_rows: int, max_rows: int, rng: np.random.Generator | int = 0) -> np.ndarray:
    """Return the sorted indices of a simple random sample of at most `max_rows` rows."""
    return np.sort(np.random.default_rng(rng).permutation(n_rows)[:max_rows])


def subsample_stratified(strata: np.ndarray, rng: np.random.Generator, max_rows: int) -> np.ndarray:
    """Return the sorted indices of a stratified sample with equal allocation, given the codes `strata` [rows].

    Small strata are included completely. Large strata contribute equal numbers of rows, up to `max_rows` in total.
    """
    order = np.lexsort((rng.random(len(strata)), strata))
    rank_in_stratum = _rank_within_sorted_groups(strata[order])
    return np.sort(order[np.argsort(rank_in_stratum, kind="stable")[:max_rows]])


def subsample_by_priority(indices: np.ndarray, weights: np.ndarray, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return at most `max_rows` of `indices` and their adjusted weights, by priority sampling.

    Rows with large weights, such as the cells of a rare lineage, are retained, and weighted means are preserved.
    """
    if len(indices) <= max_rows:
        return indices, weights
    # Simulated pseudotime is often drawn from the stream of seed 0, which must not determine the priorities too.
    rng = np.random.default_rng([0, len(indices)])
    priority = weights / rng.random(len(indices))
    threshold = np.sort(priority)[-max_rows - 1]
    is_selected = priority > threshold
    return indices[is_selected], weights[is_selected].clip(threshold) / max(threshold, 1)


def subsample_with_quotas(
    is_eligible: np.ndarray,
    max_rows: int,
    seed: int,
    *,
    required_groups: Sequence[np.ndarray] = (),
    batch: np.ndarray | None = None,
    oversampling: float = 1,
) -> np.ndarray:
    """Return the sorted indices of a random sample that has a quota of each required group and of each batch.

    `is_eligible` and each of `required_groups` are masks [rows], and `batch` holds codes [rows]. With `oversampling`
    above 1, the sample grows by that factor and contains the smaller sample of the same `seed`.
    """
    if is_eligible.sum() <= max_rows * oversampling:
        return np.flatnonzero(is_eligible)
    candidates = np.random.default_rng(seed).permutation(len(is_eligible))
    candidates = candidates[is_eligible[candidates]]
    is_required = np.zeros(len(candidates), bool)
    for is_in_group in required_groups:
        members = np.flatnonzero(is_in_group[candidates])
        is_required[members[: int(ROWS_PER_REQUIRED_GROUP * oversampling)]] = True
    if batch is not None:
        candidate_batch = batch[candidates]
        batch_quota = np.clip(max_rows // (2 * len(np.unique(candidate_batch))), 1, MAX_BATCH_QUOTA)
        order = np.argsort(candidate_batch, kind="stable")
        is_required[order] |= _rank_within_sorted_groups(candidate_batch[order]) < batch_quota * oversampling
    required_first = np.argsort(~is_required, kind="stable")
    return np.sort(candidates[required_first[: int(max_rows * oversampling)]])


def _rank_within_sorted_groups(sorted_codes: np.ndarray) -> np.ndarray:
    """Return each element's offset from the first element with the same code."""
    return np.arange(len(sorted_codes)) - sorted_codes.searchsorted(sorted_codes)
