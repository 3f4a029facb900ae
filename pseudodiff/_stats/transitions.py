"""A Markov chain on the neighbor graph that is biased toward increasing pseudotime."""

import numpy as np
import scipy.sparse as sp

from pseudodiff._preprocessing.graph import get_edge_rows, normalize_rows

_EDGE_CHUNK_SIZE = 4096


def build_transition_matrix(graph: sp.csr_matrix, samples: np.ndarray) -> sp.csr_matrix:
    """Build the row-stochastic transition matrix [cells, cells] from pseudotime `samples` [cells, samples].

    Each edge weight of `graph` is multiplied by the posterior probability that the target has the higher pseudotime.
    """
    sources = get_edge_rows(graph)
    sign_sums = np.empty(graph.nnz)
    for start in range(0, graph.nnz, _EDGE_CHUNK_SIZE):
        edges = slice(start, start + _EDGE_CHUNK_SIZE)
        sign_sums[edges] = np.sign(samples[graph.indices[edges]] - samples[sources[edges]]).sum(1)
    # A pseudocount of 1/2 for each direction, because a finite sample cannot show that a probability is 0.
    forward_probability = 0.5 + sign_sums / (2 * (samples.shape[1] + 1))
    weights = sp.csr_matrix((graph.data * forward_probability, graph.indices, graph.indptr), graph.shape)
    return normalize_with_self_loops(weights)


def normalize_with_self_loops(weights: sp.csr_matrix) -> sp.csr_matrix:
    """Normalize the rows of `weights` [cells, cells] to sum to 1, after adding a self-loop to each empty row."""
    is_empty = np.diff(weights.indptr) == 0
    return normalize_rows(weights + sp.diags(is_empty.astype(float)))
