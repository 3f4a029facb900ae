import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_matrix

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates
from pseudodiff._expression.neighbors import get_neighbor_graph
from pseudodiff._expression.normalization import read_normalized_expression
from pseudodiff._input.lookup import get_gene_labels, get_obs_column
from pseudodiff._input.timepoints import rank_timepoints
from pseudodiff._memory import require_memory
from pseudodiff._models.model import Model, load_model
from pseudodiff._results.derived import write_transitions
from pseudodiff._results.fates import write_lineages
from pseudodiff._results.pseudotime import DIRECTION_CONFIDENCE_THRESHOLD, PseudotimeResult, read_result, read_root_mask
from pseudodiff._results.selection import get_group_labels
from pseudodiff._results.target import check_slots
from pseudodiff._stats.intervals import get_interval_quantiles
from pseudodiff._stats.lineages.infer import LineageInputs, infer_with_groups, infer_without_groups
from pseudodiff._stats.lineages.markers import find_marker_genes, select_marker_cells
from pseudodiff._stats.lineages.roots import find_named_roots
from pseudodiff._stats.lineages.tree import Tree, restrict_graph_to_tree
from pseudodiff._stats.transitions import build_transition_matrix
from pseudodiff._stats.trends import MAX_POSTERIOR_SAMPLES, MIN_CELLS
from pseudodiff.tl._lineage_constraints import EdgeSpec, get_group_names, parse_constraints
from pseudodiff.tl._velocity import velocity

logger = logging.getLogger("pseudodiff")


def lineages(
    adata: AnnData,
    groupby: str | None = None,
    *,
    terminal_states: str | Sequence[Any] | None = None,
    edges: EdgeSpec | None = None,
    forbidden_edges: EdgeSpec | None = None,
    level: float = 0.9,
    model: Model | str | os.PathLike[str] | None = None,
    key: str = "pseudotime",
) -> None:
    """Infer the lineage tree, its branch times and terminal states, and the fate probabilities of each cell.

    Parameters
    ----------
    adata
        Annotated data with the results of :func:`~pseudodiff.tl.pseudotime`.
    groupby
        Column of `obs` with clusters or cell types, each of which becomes a node. Without it, the branches are inferred
        and numbered by decreasing size.
    terminal_states
        The groups of `groupby` that are known to be terminal. They get no children. A lineage that reaches none of them
        keeps its own terminal state, with a warning.
    edges
        Known `(parent, child)` pairs of groups, or a table of them. The rest of the tree is inferred around them.
        Lineages converge in a group that is given several parents.
    forbidden_edges
        `(parent, child)` pairs of groups that are not edges of the tree.
    level
        Coverage of the intervals of the branch times.
    model
        A :class:`~pseudodiff.Model` of kind `"lineage"`, or the path of one. The default is the pretrained model.
    key
        The `key_added` of the run.

    Returns
    -------
    Writes the following. :func:`pseudodiff.get.tree` and :func:`pseudodiff.get.fates` return them as tables.

    `obs[f"{key}_branch"]`
        The cell's node of the tree.
    `obs[f"{key}_unrelated"]`
        Whether the cell has a pseudotime, but descends from no root.
    `obs[f"{key}_initial_states"]`, `obs[f"{key}_terminal_states"]`
        The state's name for its cells, and missing elsewhere.
    `obsm[f"{key}_fates"]`
        Fate probabilities, as cells by terminal states. NaN for cells that have no pseudotime, are disconnected or
        reach no terminal state.
    `obs[f"{key}_fate_entropy"]`
        Entropy of the fate probabilities in bits: 0 for a committed cell, 1 for two equally probable fates.
    `uns[f"{key}_lineages"]`
        The `names` of the fates, the `tree`, and the settings. Without `groupby`, also the top `markers` of each fate.
    `obsp[f"{key}_transitions"]`
        Recomputed as by :func:`~pseudodiff.tl.transition_matrix`. A stored velocity is also recomputed.
    """
    get_interval_quantiles(level)  # validates `level`
    result = read_result(adata, key)
    has_velocity = result.keys.velocity in adata.layers
    check_slots(adata, result.keys, "lineages")
    check_slots(adata, result.keys, "transition_matrix")
    if has_velocity:
        check_slots(adata, result.keys, "velocity")
        require_memory(4 * adata.n_obs * adata.n_vars, "The new velocities", "Delete the stored ones.")
    cell_indices = result.valid_cell_indices
    config = ExpressionConfig.from_result(adata, result)
    groups = None if groupby is None else get_group_labels(adata, groupby, cell_indices)
    names = get_group_names(groups, groupby)
    _check_cell_count(len(cell_indices) if groups is None else int((groups.codes >= 0).sum()))
    is_root_cell = read_root_mask(adata, result.keys)[cell_indices]
    is_root = np.zeros(0, bool) if groups is None else find_named_roots(groups.codes, is_root_cell)
    constraints = parse_constraints(
        names, is_root, edges=edges, forbidden_edges=forbidden_edges, terminal_states=terminal_states
    )
    network = load_model(model, "lineage").network

    def read_expression(rows: np.ndarray) -> tuple[csr_matrix, csr_matrix | None]:
        expression = read_normalized_expression(adata, config, cell_indices[rows])
        return expression.spliced + expression.unspliced, expression.unspliced if config.has_unspliced else None

    group_index = None if groups is None else groups.codes.astype(np.int64)
    coordinates = compute_cell_coordinates(adata, config, cell_indices, group_index)
    graph = get_neighbor_graph(adata, config, cell_indices, coordinates)
    samples = result.get_retained_samples(cell_indices)
    dominant_indices = np.flatnonzero(result.retained_is_dominant_mode)[:MAX_POSTERIOR_SAMPLES]
    is_direction_uncertain = result.direction_confidence < DIRECTION_CONFIDENCE_THRESHOLD
    inputs = LineageInputs(
        coordinates=coordinates,
        pseudotime=result.mean[cell_indices],
        pseudotime_samples=samples[:, dominant_indices],
        direction_confidence=result.direction_confidence if is_direction_uncertain else 1,
        graph=graph,
        is_root_cell=is_root_cell,
        timepoints=_read_timepoints(adata, result),
        read_expression=read_expression,
    )
    if group_index is None:
        tree, assignment, is_supported = infer_without_groups(network, inputs, level)
    else:
        tree, assignment, is_supported = infer_with_groups(network, inputs, group_index, names, constraints, level)

    transitions = build_transition_matrix(restrict_graph_to_tree(graph, tree, assignment.node), samples)
    write_transitions(adata, result.keys, cell_indices, transitions)
    params: dict[str, Any] = {"level": float(level), "supported": is_supported}
    if groupby is not None:
        params["groupby"] = groupby
    elif tree.is_terminal.sum() > 1:
        rows = select_marker_cells(assignment.terminal_state)
        gene_indices = find_marker_genes(read_expression(rows)[0], assignment.terminal_state[rows])
        params["markers"] = get_gene_labels(adata).to_numpy(object)[gene_indices]
    write_lineages(adata, result.keys, cell_indices, tree, assignment, params)
    if has_velocity:
        velocity(adata, key=key)  # also logs the diagnostics
    else:
        read_result(adata, key).log_diagnostics()
    if terminal_states is not None:
        has_warning = read_result(adata, key).diagnostic_warning is not None
        _log_added_terminal_states(tree, constraints.is_terminal, logging.INFO if has_warning else logging.WARNING)
    _log_summary(tree, assignment.fates)


def _read_timepoints(adata: AnnData, result: PseudotimeResult) -> np.ndarray | None:
    """The ranks [valid cells] of the run's collection times, if the cells have at least two."""
    time_key = result.params.get("time_key")
    if time_key is None or time_key not in adata.obs.columns:
        return None
    column = get_obs_column(adata, time_key).iloc[result.valid_cell_indices]
    return rank_timepoints(column) if column.nunique() > 1 else None


def _check_cell_count(n_cells: int) -> None:
    if n_cells < MIN_CELLS:
        raise InputError(f"A tree needs at least {MIN_CELLS} cells with a pseudotime and a group, got {n_cells}.")


def _log_summary(tree: Tree, fates: np.ndarray) -> None:
    terminal_names = ", ".join(repr(tree.names[node]) for node in np.flatnonzero(tree.is_terminal))
    logger.info("Terminal states: %s. Cells without a fate: %d.", terminal_names, np.isnan(fates[:, 0]).sum())


def _log_added_terminal_states(tree: Tree, is_given_terminal: np.ndarray, log_level: int) -> None:
    added_nodes = np.flatnonzero(tree.is_terminal & ~is_given_terminal)
    if added_nodes.size:
        logger.log(
            log_level,
            "The lineages that end in %s reach none of `terminal_states`, so these groups are also terminal states. "
            "If they are intermediate, specify their children in `edges`.",
            ", ".join(repr(tree.names[node]) for node in added_nodes),
            extra={"parameters": ["terminal_states", "edges"]},
        )
