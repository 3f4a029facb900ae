"""Large inputs that are cheap to generate: a few thousand deeply sequenced simulated cells, resampled many times."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from anndata import AnnData, read_zarr
from common import LAYERS
from scipy.optimize import brentq

import pseudodiff
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates
from pseudodiff._input.layers import resolve_layers
from pseudodiff._preprocessing.graph import build_knn_graph
from pseudodiff.simulation import Prior

N_GENES = 2000
DENSITY = 0.1  # fraction of nonzero counts in each layer
N_POPULATION_CELLS = 5000
MIN_BRANCH_SPAN = 0.5  # in pseudotime; the order within a shorter branch cannot be evaluated
CELL_CHUNK_SIZE = 4096
N_GRAPH_COMPONENTS = 6  # few dimensions keep the neighbor search fast


def ensure_cached(path: Path, build_adata: Callable[[], AnnData]) -> Path:
    """Write `build_adata()` to `path` (.zarr or .h5ad) unless it exists, and return `path`."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_stem(f"{path.stem}.partial")
    adata = build_adata()
    if path.suffix == ".zarr":
        adata.write_zarr(temporary_path)
    else:
        adata.write_h5ad(temporary_path)
    temporary_path.rename(path)
    return path


@cache
def simulate_population(seed: int) -> AnnData:
    """Simulate two lineages. Lineage "1" contains only cells after the branch point."""
    prior = Prior.clean(branching=1.0, max_lineages=2, depth=(4, 4), unspliced_ratio=(0.4, 0.4))
    rng = np.random.default_rng(seed)
    while True:
        adata = pseudodiff.datasets.simulated(N_POPULATION_CELLS, N_GENES, rng=rng, prior=prior)
        branch_pseudotime = adata.obs.loc[adata.obs["lineage"] == "1", "true_time"]
        if branch_pseudotime.quantile(0.95) - branch_pseudotime.quantile(0.05) >= MIN_BRANCH_SPAN:
            return adata


def resample_cells(
    population: AnnData, n_cells: int, *, density: float | None = None, weights: np.ndarray | None = None
) -> AnnData:
    """Sample cells with replacement, with Poisson counts whose means are proportional to those in `population`.

    `density` is the expected fraction of nonzero counts. By default the sequencing depth is unchanged.
    """
    rng = np.random.default_rng(0)
    cell_indices = rng.choice(population.n_obs, n_cells, p=weights)
    layers = {
        name: _resample_counts(sp.csr_matrix(population.layers[name]), cell_indices, density, rng) for name in LAYERS
    }
    obs = population.obs.iloc[cell_indices].set_axis(np.arange(n_cells).astype(str))
    return AnnData(obs=obs, var=population.var[[]], layers=layers)


def _solve_depth_factor(counts: sp.csr_matrix, density: float) -> float:
    """Return the factor for which Poisson(factor * `counts`) has an expected nonzero fraction of `density`."""
    value_fractions = np.bincount(counts.data.astype(int)) / np.prod(counts.shape)
    values = np.arange(len(value_fractions))
    return brentq(lambda factor: value_fractions @ -np.expm1(-factor * values) - density, 0, 100)


def _resample_counts(
    counts: sp.csr_matrix, cell_indices: np.ndarray, density: float | None, rng: np.random.Generator
) -> sp.csr_matrix:
    """Sample molecules instead of matrix entries, so that the cost is proportional to the size of the result."""
    depth_factor = 1.0 if density is None else _solve_depth_factor(counts, density)
    values = counts.data.astype(int)
    molecule_genes = np.repeat(counts.indices, values)
    molecule_indptr = np.r_[0, values.cumsum()][counts.indptr]
    library_sizes = np.diff(molecule_indptr)

    chunks = []
    for chunk_indices in np.split(cell_indices, range(CELL_CHUNK_SIZE, len(cell_indices), CELL_CHUNK_SIZE)):
        sampled_sizes = rng.poisson(depth_factor * library_sizes[chunk_indices])
        offsets = (rng.random(sampled_sizes.sum()) * library_sizes[chunk_indices].repeat(sampled_sizes)).astype(int)
        molecule_indices = molecule_indptr[chunk_indices].repeat(sampled_sizes) + offsets
        chunks.append(_count_molecules(molecule_genes[molecule_indices], sampled_sizes, counts.shape[1]))
    return sp.vstack(chunks, format="csr")


def _count_molecules(molecule_genes: np.ndarray, library_sizes: np.ndarray, n_genes: int) -> sp.csr_matrix:
    """Return counts [cells, genes] from gene indices [molecules] that are grouped by cell, `library_sizes` each."""
    ones = np.ones(len(molecule_genes), np.float32)
    indptr = np.r_[0, library_sizes.cumsum()]
    counts = sp.csr_matrix((ones, molecule_genes, indptr), (len(library_sizes), n_genes)).tocsc()
    counts.sum_duplicates()  # the conversion to CSC has already sorted the indices
    return counts.tocsr()


def ensure_counts_file(cache_directory: Path, n_cells: int) -> Path:
    path = cache_directory / f"counts_{n_cells}.zarr"
    return ensure_cached(path, lambda: resample_cells(simulate_population(0), n_cells, density=DENSITY))


def ensure_annotations_file(cache_directory: Path, n_cells: int) -> Path:
    """Return a file with a neighbor graph, an embedding, clusters, conditions and samples for the counts file."""

    def build_adata() -> AnnData:
        adata = read_zarr(ensure_counts_file(cache_directory, n_cells))
        coordinates = compute_cell_coordinates(adata, ExpressionConfig(resolve_layers(adata)), np.arange(n_cells))
        obs = adata.obs
        branch_time = obs["true_time"][obs["lineage"] == "1"].min()
        lineage_suffix = ("." + obs["lineage"].astype(str)).where(obs["true_time"] > branch_time, "")
        sample_index = np.arange(n_cells) % 6
        return AnnData(
            obs=obs.assign(
                clusters=obs["clusters"].astype(str) + lineage_suffix,
                sample=sample_index.astype(str),
                condition=np.where(sample_index < 3, "control", "treated"),
            ),
            obsm={"X_pca": coordinates, "X_umap": coordinates[:, :2].copy()},
            obsp={"connectivities": build_knn_graph(coordinates[:, :N_GRAPH_COMPONENTS])},
        )

    return ensure_cached(cache_directory / f"annotations_{n_cells}.h5ad", build_adata)


def ensure_unfiltered_file(cache_directory: Path, n_cells: int, n_genes: int) -> Path:
    """Return a file in which the simulated genes are mixed with constant genes of the same total count."""

    def build_adata() -> AnnData:
        adata = resample_cells(simulate_population(0), n_cells, density=DENSITY)
        rng = np.random.default_rng(0)
        n_constant_genes = n_genes - N_GENES
        abundance = rng.lognormal(0, 2, n_constant_genes)
        gene_order = rng.permutation(n_genes)
        layers = {}
        for name in LAYERS:
            library_sizes = rng.poisson(np.ravel(adata.layers[name].sum(1)))
            molecule_genes = rng.choice(n_constant_genes, library_sizes.sum(), p=abundance / abundance.sum())
            constant_counts = _count_molecules(molecule_genes, library_sizes, n_constant_genes)
            layers[name] = sp.hstack([adata.layers[name], constant_counts], "csr")[:, gene_order]
        return AnnData(obs=adata.obs, layers=layers)

    return ensure_cached(cache_directory / f"unfiltered_{n_cells}x{n_genes}.zarr", build_adata)


def ensure_branch_file(cache_directory: Path, n_cells: int, branch_fraction: float, seed: int) -> Path:
    """Return a file in which lineage "1" has `branch_fraction` of the cells."""

    def build_adata() -> AnnData:
        population = simulate_population(seed)
        is_branch = (population.obs["lineage"] == "1").to_numpy()
        weights = np.where(is_branch, branch_fraction / is_branch.sum(), (1 - branch_fraction) / (~is_branch).sum())
        return resample_cells(population, n_cells, density=DENSITY, weights=weights)

    return ensure_cached(cache_directory / f"branch_{n_cells}_{branch_fraction}_{seed}.zarr", build_adata)
