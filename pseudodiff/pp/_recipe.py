import warnings
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.acc import A
from scipy.sparse import csr_matrix

from pseudodiff._devices import preserve_thread_count
from pseudodiff._errors import InputError, Parameter
from pseudodiff._inference.context import select_context_set
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import resolve_layers
from pseudodiff._models.joint.sampling import MIN_CELLS, MIN_GENES
from pseudodiff._options import RandomSource, resolve_seed, validate_integer
from pseudodiff._preprocessing.graph import build_averaging_operator, build_csr_graph
from pseudodiff._preprocessing.neighbors import find_nearest_neighbors
from pseudodiff._preprocessing.subsampling import subsample_uniform
from pseudodiff._results.target import copy_to_memory
from pseudodiff._stats.products import multiply_sparse_dense, multiply_sparse_sparse

MAX_PCA_CELLS = 50_000


def recipe(
    adata: AnnData,
    *,
    min_shared_counts: int = 20,
    n_top_genes: int = 2000,
    n_pcs: int = 30,
    n_neighbors: int = 30,
    layer: str | None = None,
    spliced: str | None = None,
    unspliced: str | None = None,
    rng: RandomSource = 0,
    copy: bool = False,
) -> AnnData | None:
    """Run scVelo's standard preprocessing on current scanpy releases. Requires the `recipe` extra.

    :func:`~pseudodiff.tl.pseudotime` does not need it; scVelo's and CellRank's own functions do. Without
    unspliced counts, only scanpy's steps run: no `spliced`, `unspliced`, `Ms` or `Mu` is written, and raw counts that
    were only in `X` are kept in `layers["counts"]`.

    Parameters
    ----------
    adata
        Raw or per-cell normalized counts, in memory.
    min_shared_counts
        Minimum total count of a gene over the cells that have both spliced and unspliced reads of it; without
        unspliced counts, over all cells.
    n_top_genes
        Maximum number of highly variable genes to keep among those.
    n_pcs
        Number of principal components; reduced if the data has a lower rank. They are fitted to at most 50,000 cells.
    n_neighbors
        Number of neighbors; at most a fifth of the cells. Above 6,000 cells the search is approximate.
    layer
        Use only this layer's expression, as in :func:`~pseudodiff.tl.pseudotime`.
    spliced
        The layer of spliced counts, as in :func:`~pseudodiff.tl.pseudotime`.
    unspliced
        The layer of unspliced counts, likewise.
    rng
        A seed, a NumPy generator, or `None`.
    copy
        Return a copy instead of changing `adata`.

    Returns
    -------
    `None`, or the copy. Unselected genes are removed, and these slots are replaced:

    `layers["spliced"]`, `layers["unspliced"]`
        Counts, scaled to each layer's median total. The totals are in `obs["initial_size_*"]`.
    `X`, `uns["log1p"]`
        log1p of the scaled spliced counts.
    `obsm["X_pca"]`, `varm["PCs"]`, `uns["pca"]`
        Principal components.
    `obsp["distances"]`, `obsp["connectivities"]`, `uns["neighbors"]`
        The neighbor graph.
    `layers["Ms"]`, `layers["Mu"]`
        First-order moments: the means over each cell's neighbors.
    """
    layer_choice = resolve_layers(adata, spliced, unspliced, layer)
    if adata.isbacked and not copy:
        raise InputError("A backed object cannot be preprocessed in place. Pass `copy=True`.")
    min_shared_counts = validate_integer("min_shared_counts", min_shared_counts, 0, 10**9)
    n_top_genes = validate_integer("n_top_genes", n_top_genes, MIN_GENES, 10**6)
    n_pcs = validate_integer("n_pcs", n_pcs, 2, 1000)
    n_neighbors = validate_integer("n_neighbors", n_neighbors, 2, 1000)
    seed = resolve_seed(rng)
    reader = CountReader(adata, layer_choice)
    if layer_choice.has_unspliced:
        select_context_set(reader, seed=seed)  # validates the counts as tl.pseudotime does
    elif adata.n_obs < MIN_CELLS:
        raise InputError(
            f"The recipe needs at least {MIN_CELLS} cells, and `adata` has {adata.n_obs}.", parameters=["adata"]
        )

    working_copy = _create_working_copy(adata, reader)  # a failure must leave `adata` unchanged
    with preserve_thread_count(), warnings.catch_warnings():  # importing scVelo changes the warning filters
        scanpy = _import_optional("scanpy")
        with scanpy.settings.override(preset=scanpy.Preset.ScanpyV1):  # other presets use other slot names
            _preprocess_counts(working_copy, min_shared_counts, n_top_genes, n_pcs, n_neighbors, seed)

    target = copy_to_memory(adata) if copy else adata
    _write_slots(target, working_copy)
    return target if copy else None


def _create_working_copy(adata: AnnData, reader: CountReader) -> AnnData:
    """Return an object with only the counts of the genes without NaN. Its `var_names` are the indices in `adata`."""
    spliced, unspliced, is_missing = reader.read(slice(None))
    layers: dict[str, Any] = {}
    if reader.choice.has_unspliced:
        layers = {"spliced": spliced, "unspliced": unspliced}
    elif reader.choice.spliced == ("X",) and "counts" not in adata.layers and (spliced.data % 1 == 0).all():
        layers = {"counts": spliced}
    working_copy = AnnData(spliced.copy(), layers=layers)
    return working_copy[:, ~is_missing].copy() if is_missing.any() else working_copy


def _write_slots(target: Any, preprocessed: Any) -> None:
    """Subset `target` to the genes of `preprocessed`, and copy the computed slots to it."""
    target._inplace_subset_var(preprocessed.var_names.astype(int).to_numpy())
    target.X = None  # otherwise the new values would be cast to the old dtype
    target.X = preprocessed.X
    for slot in ("layers", "obsm", "varm", "obsp"):
        getattr(target, slot).update(getattr(preprocessed, slot))
    target.uns.update({name: preprocessed.uns[name] for name in ("log1p", "pca", "neighbors")})
    for name in preprocessed.obs.filter(like="initial_size_"):
        target.obs[name] = preprocessed.obs[name].to_numpy()


def _preprocess_counts(
    adata: Any, min_shared_counts: int, n_top_genes: int, n_pcs: int, n_neighbors: int, seed: int
) -> None:
    import scanpy

    has_unspliced = "unspliced" in adata.layers
    if has_unspliced:
        _filter_and_normalize_layers(adata, min_shared_counts)
    else:
        is_expressed = np.ravel(adata.X.sum(0)) >= min_shared_counts
        scanpy.pp.normalize_total(adata)
        adata._inplace_subset_var(is_expressed)
    if adata.n_vars < MIN_GENES:
        threshold = Parameter("min_shared_counts", min_shared_counts)
        raise InputError(
            f"{adata.n_vars} genes pass {threshold}, and at least {MIN_GENES} are needed. Lower `min_shared_counts`.",
            parameters=[threshold, "min_shared_counts"],
        )
    scanpy.pp.log1p(adata)
    if adata.n_vars > n_top_genes:
        scanpy.pp.highly_variable_genes(adata, n_top_genes=n_top_genes, subset=True)
    _compute_pca(adata, min(n_pcs, min(adata.shape) - 1), seed)
    transformer = _KNeighborsTransformer(min(n_neighbors, adata.n_obs // 5))
    scanpy.pp.neighbors(adata, use=A.obsm["X_pca"], transformer=transformer, rng=seed)
    if has_unspliced:
        averaging_operator = build_averaging_operator(adata.obsp["connectivities"])
        adata.layers["Ms"] = multiply_sparse_sparse(averaging_operator, adata.layers["spliced"])
        adata.layers["Mu"] = multiply_sparse_sparse(averaging_operator, adata.layers["unspliced"])


def _import_optional(module_name: str) -> ModuleType:
    try:
        return import_module(module_name)
    except ImportError as error:
        raise ImportError(f"pp.recipe needs {module_name}. Install pseudodiff's `recipe` extra.") from error


def _filter_and_normalize_layers(adata: AnnData, min_shared_counts: int) -> None:
    warnings.filterwarnings("ignore", "Import from `scanpy.io`")  # a deprecation in scVelo's own code
    scvelo = _import_optional("scvelo")
    previous_verbosity = scvelo.settings.verbosity
    scvelo.settings.verbosity = 0
    try:
        # Without `enforce`, one fractional count makes scVelo skip a layer.
        scvelo.pp.filter_and_normalize(adata, min_shared_counts=min_shared_counts, enforce=True)
    finally:
        scvelo.settings.verbosity = previous_verbosity


def _compute_pca(adata: Any, n_pcs: int, seed: int) -> None:
    """Fit the PCA to at most `MAX_PCA_CELLS` cells, and project all cells."""
    import scanpy

    if adata.n_obs <= MAX_PCA_CELLS:
        scanpy.pp.pca(adata, n_comps=n_pcs, rng=seed)
        return
    sample = AnnData(adata.X[subsample_uniform(adata.n_obs, MAX_PCA_CELLS, seed)])
    scanpy.pp.pca(sample, n_comps=n_pcs, rng=seed)
    adata.varm["PCs"] = sample.varm["PCs"]
    adata.uns["pca"] = sample.uns["pca"]
    scores = multiply_sparse_dense(adata.X, adata.varm["PCs"])
    adata.obsm["X_pca"] = scores - scores.mean(0, dtype=np.float64).astype(np.float32)


@dataclass
class _KNeighborsTransformer:
    """`find_nearest_neighbors` with the scikit-learn interface that scanpy accepts.

    From 8,192 cells scanpy defaults to pynndescent, whose output its current release cannot read.
    """

    n_neighbors: int

    def get_params(self) -> dict[str, int]:
        return {"n_neighbors": self.n_neighbors}

    def fit_transform(self, points: np.ndarray) -> csr_matrix:
        return build_csr_graph(*find_nearest_neighbors(points, self.n_neighbors))
