from anndata import AnnData

from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.neighbors import get_neighbor_graph
from pseudodiff._results.derived import write_transitions
from pseudodiff._results.fates import restrict_graph_to_lineages
from pseudodiff._results.pseudotime import read_result
from pseudodiff._results.target import check_slots
from pseudodiff._stats.transitions import build_transition_matrix


def transition_matrix(adata: AnnData, *, key: str = "pseudotime") -> None:
    """Compute cell-to-cell transition probabilities on the neighbor graph.

    Each edge is weighted by the posterior probability that the neighbor has the higher pseudotime. After
    :func:`~pseudodiff.tl.lineages`, edges between different lineages are removed.

    Parameters
    ----------
    adata
        Annotated data matrix with a result of :func:`~pseudodiff.tl.pseudotime`.
    key
        The `key_added` of the run.

    Returns
    -------
    Writes `obsp[f"{key}_transitions"]`: a sparse row-stochastic matrix for CellRank's `PrecomputedKernel`. A cell
    without a pseudotime has only a self-loop.
    """
    result = read_result(adata, key).log_diagnostics()
    check_slots(adata, result.keys, "transition_matrix")
    cells = result.valid_cell_indices
    graph = get_neighbor_graph(adata, ExpressionConfig.from_result(adata, result), cells)
    graph = restrict_graph_to_lineages(adata, key, graph, cells)
    transitions = build_transition_matrix(graph, result.get_retained_samples(cells))
    write_transitions(adata, result.keys, cells, transitions)
