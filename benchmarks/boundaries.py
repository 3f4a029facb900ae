"""Cross-boundary direction correctness of any method's velocity layer."""

from collections.abc import Iterable, Sequence

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

EdgeScores = dict[tuple[str, str], float]


def compute_boundary_correctness(
    adata: AnnData, vkey: str, *, basis: str = "pca", groupby: str = "clusters"
) -> EdgeScores:
    """Return the cross-boundary direction correctness of each edge (A, B) of `uns["edges"]`.

    It is the mean cosine similarity, in `obsm[f"X_{basis}"]`, between the velocity of a cell of A and the displacement
    to its neighbors in B. A method's score is the mean over edges. Edges whose groups are not adjacent in the neighbor
    graph are omitted.

    Velocities are embedded with scVelo's default velocity graph, so `adata` needs `Ms` and a neighbor graph, which must
    be the same for every method. As in scVelo, genes with NaN velocities or outside `var[f"{vkey}_genes"]` are ignored.
    `adata` is not modified.
    """
    import scvelo

    scratch_adata = AnnData(
        obs=adata.obs[[]],
        var=adata.var.filter([f"{vkey}_genes"]),
        layers={"Ms": adata.layers["Ms"], vkey: adata.layers[vkey]},
        obsm={"X_space": np.asarray(adata.obsm[f"X_{basis}"])},
        obsp={name: adata.obsp[name] for name in ("distances", "connectivities")},
        uns={"neighbors": adata.uns["neighbors"]},
    )
    scvelo.tl.velocity_graph(scratch_adata, vkey=vkey, n_jobs=1, show_progress_bar=False)
    scvelo.tl.velocity_embedding(scratch_adata, basis="space", vkey=vkey, autoscale=False)
    return score_edges(
        coordinates=scratch_adata.obsm["X_space"],
        velocities=scratch_adata.obsm[f"{vkey}_space"],
        graph=scratch_adata.obsp["distances"],
        labels=adata.obs[groupby].astype(str).to_numpy(),
        edges=adata.uns["edges"],
    )


def score_edges(
    coordinates: np.ndarray, velocities: np.ndarray, graph: sp.spmatrix, labels: np.ndarray, edges: Iterable[Sequence]
) -> EdgeScores:
    """Average the cosine similarity over each boundary cell's neighbors, then over the boundary cells of each edge.

    `coordinates` and `velocities` are [cells, dims]. A zero or NaN velocity scores 0.
    """
    cell_indices, neighbor_indices = graph.nonzero()
    scores = {}
    for source, target in edges:
        is_crossing = (labels[cell_indices] == source) & (labels[neighbor_indices] == target)
        if not is_crossing.any():
            continue
        source_indices = cell_indices[is_crossing]
        displacement = coordinates[neighbor_indices[is_crossing]] - coordinates[source_indices]
        velocity = np.nan_to_num(velocities[source_indices])
        norm_product = np.linalg.norm(displacement, axis=1) * np.linalg.norm(velocity, axis=1)
        cosine = (displacement * velocity).sum(1) / np.where(norm_product > 0, norm_product, 1)
        source_codes = np.unique(source_indices, return_inverse=True)[1]
        cell_means = np.bincount(source_codes, cosine) / np.bincount(source_codes)
        scores[source, target] = float(cell_means.mean())
    return scores
