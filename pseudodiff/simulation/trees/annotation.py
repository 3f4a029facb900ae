"""Simulate the cell type annotation of a data set with a known tree."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.cluster.vq import kmeans
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from pseudodiff.simulation.trees.ground_truth import NEVER, GroundTruth, sample_log_uniform

MIN_GROUP_CELLS = 4
NO_GROUP = -1


class Annotation(NamedTuple):
    group_index: np.ndarray  # [cells] NO_GROUP for unlabeled cells; group 0 is the root
    is_true_edge: np.ndarray  # [groups + 1, groups] bool: the row is a valid parent; the last row is for no parent


class _AnnotationStyle(NamedTuple):
    observed_pseudotime: np.ndarray  # [cells] with the noise that blurs the boundaries of groups
    is_reachable: np.ndarray  # [cells, lineages] bool, as the annotator perceives it
    stage_length: float  # in pseudotime; 0 for one stage per collection day
    min_segment_length: float  # a shorter internal segment is merged into its parent
    has_split_stages: bool


def sample_annotation(truth: GroundTruth, coordinates: np.ndarray, rng: np.random.Generator) -> Annotation:
    """Sample groups for the cells at `coordinates` [cells, dims], with the valid parents of each group.

    Each segment between branch points is divided into stages. Cells get the label of their lineage some time after it
    diverges, boundaries are noisy, and a stage may be split in two along its main axis of variation.
    """
    style = _sample_style(truth, rng)
    group_index, parents = _annotate_tree(truth, coordinates, style, rng)
    is_disconnected = ~truth.is_connected
    if is_disconnected.sum() >= MIN_GROUP_CELLS:
        component = _find_components(coordinates[is_disconnected])
        group_index[is_disconnected] = np.where(component == NO_GROUP, NO_GROUP, len(parents) + component)
        parents += [[NO_GROUP]] * (component.max() + 1)

    is_true_edge = np.zeros((len(parents) + 1, len(parents)), bool)
    for child, valid_parents in enumerate(parents):
        is_true_edge[valid_parents, child] = True
    return Annotation(group_index, is_true_edge)


def _sample_style(truth: GroundTruth, rng: np.random.Generator) -> _AnnotationStyle:
    noise_sd = np.exp(rng.uniform(-5.5, -2.7))
    observed_pseudotime = truth.pseudotime + rng.normal(0, noise_sd, len(truth.pseudotime))
    label_delay = rng.uniform(0, 0.15) * rng.uniform(0.3, 1.5, truth.n_lineages)[truth.lineage]
    style = _AnnotationStyle(
        observed_pseudotime=observed_pseudotime,
        is_reachable=truth.find_reachable_lineages(np.minimum(truth.pseudotime, observed_pseudotime - label_delay)),
        stage_length=sample_log_uniform(0.12, 0.8, rng),
        min_segment_length=rng.uniform(0.03, 0.15),
        has_split_stages=rng.random() < 0.2,
    )
    is_labeled_by_day = truth.day.min() >= 0 and rng.random() < 0.6
    if not is_labeled_by_day:
        return style
    day_index = np.unique(truth.day, return_inverse=True)[1]
    day_pseudotime = ndimage.median(truth.pseudotime, day_index, np.unique(day_index))[day_index]
    includes_lineage = rng.random() < 0.8
    is_reachable = truth.find_reachable_lineages(day_pseudotime - (label_delay if includes_lineage else NEVER))
    return _AnnotationStyle(day_pseudotime, is_reachable, stage_length=0, min_segment_length=0, has_split_stages=False)


def _annotate_tree(
    truth: GroundTruth, coordinates: np.ndarray, style: _AnnotationStyle, rng: np.random.Generator
) -> tuple[np.ndarray, list[list[int]]]:
    """The group index [cells] of the connected cells, and the valid parents of each group."""
    clades, segment_index = np.unique(style.is_reachable, axis=0, return_inverse=True)
    group_index = np.full(len(coordinates), NO_GROUP)
    parents: list[list[int]] = []
    last_groups: dict[int, list[int]] = {}  # segment -> the groups of its last stage
    for segment in np.argsort(-clades.sum(1), kind="stable"):
        cells = np.flatnonzero((segment_index.ravel() == segment) & truth.is_connected)
        if not cells.size:
            continue
        ancestors = [ancestor for ancestor in last_groups if clades[ancestor][clades[segment]].all()]
        parent_groups = last_groups[ancestors[-1]] if ancestors else [NO_GROUP]
        is_internal = clades[segment].sum() > 1
        is_short = is_internal and np.ptp(truth.pseudotime[cells]) < style.min_segment_length
        if last_groups and (len(cells) < MIN_GROUP_CELLS or is_short):
            group_index[cells] = parent_groups[0]
            continue

        pseudotime = style.observed_pseudotime[cells]
        for stage_mask in _split_into_stages(pseudotime, style.stage_length, rng):
            stage_cells = cells[stage_mask]
            is_transient = is_internal or pseudotime[stage_mask].max() < pseudotime.max()
            substate_index = np.zeros(len(stage_cells), int)
            if style.has_split_stages and is_transient and parent_groups != [NO_GROUP]:
                substate_index = _split_into_substates(coordinates[stage_cells], pseudotime[stage_mask], rng)
            first_group = len(parents)
            group_index[stage_cells] = first_group + substate_index
            parents += [parent_groups] * (substate_index.max() + 1)
            parent_groups = list(range(first_group, len(parents)))
        last_groups[segment] = parent_groups
    return group_index, parents


def _split_into_stages(pseudotime: np.ndarray, stage_length: float, rng: np.random.Generator) -> list[np.ndarray]:
    """The masks [cells] of consecutive stages.

    Their boundaries are uniform or at density minima. For a `stage_length` of 0 they lie between collection days.
    """
    if stage_length == 0:
        days, day_sizes = np.unique(pseudotime, return_counts=True)
        stage_index = days[day_sizes >= MIN_GROUP_CELLS][1:].searchsorted(pseudotime, "right")
        return [stage_index == stage for stage in range(stage_index.max() + 1)]
    max_stages = max(1, len(pseudotime) // 10)
    n_stages = int(np.clip(np.ptp(pseudotime) / stage_length + rng.random(), 1, max_stages))
    low, high = np.quantile(pseudotime, [0.1, 0.9])
    boundaries = np.sort(rng.uniform(low, high, n_stages - 1))
    if n_stages > 1 and rng.random() < 0.7:
        centers = np.sort(kmeans(pseudotime, n_stages, iter=1, seed=rng)[0])
        boundaries = (centers[1:] + centers[:-1]) / 2
    stage_index = boundaries.searchsorted(pseudotime)
    if n_stages > 1 and np.bincount(stage_index, minlength=n_stages).min() < MIN_GROUP_CELLS:
        return _split_into_stages(pseudotime, 1.5 * stage_length, rng)
    return [stage_index == stage for stage in range(n_stages)]


def _split_into_substates(coordinates: np.ndarray, pseudotime: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[cells] all 0, or 1 in the tail of the first principal component after regressing out `pseudotime`."""
    if len(pseudotime) < 40 or rng.random() < 0.6:
        return np.zeros(len(pseudotime), int)
    design = np.vander(pseudotime, 2)
    residuals = coordinates - design @ np.linalg.lstsq(design, coordinates, rcond=None)[0]
    scores = np.linalg.svd(residuals, full_matrices=False)[0][:, 0]
    scores *= np.sign(np.sum(scores**3))
    return (scores > np.quantile(scores, rng.uniform(0.5, 0.85))).astype(int)


def _find_components(coordinates: np.ndarray) -> np.ndarray:
    """[cells] the connected component in the 3-nearest-neighbor graph, from 0; NO_GROUP for small components."""
    is_neighbor = cdist(coordinates, coordinates).argsort(1).argsort(1) <= 3
    component = connected_components(is_neighbor)[1]
    large_components = np.flatnonzero(np.bincount(component) >= MIN_GROUP_CELLS)
    return np.where(np.isin(component, large_components), large_components.searchsorted(component), NO_GROUP)
