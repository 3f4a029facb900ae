"""The baseline methods, each run as in its authors' tutorial.

Each `run_` function takes preprocessed cells unless its name ends in `from_counts`, may modify them, and returns the
pseudotime [cells]. Methods whose velocities are scored store them in `layers["velocity"]`, in the units of `Ms`, with
NaN for unused genes.
"""

import numpy as np
from anndata import AnnData

N_VELOVI_SAMPLES = 25
VELOVI_TIME_SPAN = 20


def run_scvelo_velocity_pseudotime(adata: AnnData, n_jobs: int = 1) -> np.ndarray:
    import scvelo

    scvelo.tl.velocity(adata, mode="deterministic")
    return _compute_velocity_pseudotime(adata, n_jobs)


def run_scvelo_latent_time(adata: AnnData, n_jobs: int = 1, *, use_rust: bool = False) -> np.ndarray:
    if use_rust:
        import scvelo_rs as scvelo
    else:
        import scvelo

    scvelo.tl.recover_dynamics(adata, n_jobs=n_jobs, show_progress_bar=False)
    scvelo.tl.velocity(adata, mode="dynamical")
    scvelo.tl.velocity_graph(adata, n_jobs=n_jobs, show_progress_bar=False)
    scvelo.tl.latent_time(adata)
    adata.layers["velocity"] = np.where(adata.var["velocity_genes"], adata.layers["velocity"], np.nan)
    return adata.obs["latent_time"].to_numpy()


def run_velovi(adata: AnnData) -> np.ndarray:
    """Return scVelo's velocity pseudotime on veloVI's velocities, because veloVI has only per-gene latent times."""
    import scvelo
    import scvi
    from sklearn.preprocessing import minmax_scale

    scaled = adata.copy()
    for layer in ("Ms", "Mu"):
        scaled.layers[layer] = minmax_scale(scaled.layers[layer])
    scvelo.tl.velocity(scaled, mode="deterministic")
    var = scaled.var
    gene_mask = ((var["velocity_r2"] > 0) & (var["velocity_gamma"] > 0) & var["velocity_genes"]).to_numpy()
    scaled = scaled[:, gene_mask].copy()

    scvi.settings.seed = 0
    scvi.external.VELOVI.setup_anndata(scaled, spliced_layer="Ms", unspliced_layer="Mu")
    model = scvi.external.VELOVI(scaled)
    model.train(enable_progress_bar=False)
    latent_time = model.get_latent_time(n_samples=N_VELOVI_SAMPLES, return_numpy=True)
    velocity = model.get_velocity(n_samples=N_VELOVI_SAMPLES, velo_statistic="mean", return_numpy=True)
    scaled.layers["velocity"] = velocity * latent_time.max(0) / VELOVI_TIME_SPAN

    spliced_range = np.ptp(adata.layers["Ms"][:, gene_mask], axis=0)
    adata.layers["velocity"] = np.full(adata.shape, np.nan, np.float32)
    adata.layers["velocity"][:, gene_mask] = scaled.layers["velocity"] * spliced_range
    return _compute_velocity_pseudotime(scaled, n_jobs=1)


def run_dpt(adata: AnnData) -> np.ndarray:
    """The root is the cell at index `uns["iroot"]`."""
    import scanpy

    scanpy.tl.diffmap(adata)
    scanpy.tl.dpt(adata)
    return adata.obs["dpt_pseudotime"].to_numpy()


def run_palantir(adata: AnnData) -> np.ndarray:
    """The root is the cell at index `uns["iroot"]`."""
    from palantir import core, utils

    utils.run_diffusion_maps(adata)
    utils.determine_multiscale_space(adata)
    root = adata.obs_names[adata.uns["iroot"]]
    core.run_palantir(adata, root, num_waypoints=min(500, adata.n_obs // 2), use_early_cell_as_start=True, n_jobs=1)
    return adata.obs["palantir_pseudotime"].to_numpy()


def run_dpt_from_counts(adata: AnnData) -> np.ndarray:
    import scanpy

    _compute_pca_from_counts(adata)
    scanpy.pp.neighbors(adata, transformer="sklearn")
    return run_dpt(adata)


def run_palantir_from_counts(adata: AnnData) -> np.ndarray:
    _compute_pca_from_counts(adata)
    return run_palantir(adata)


def _compute_pca_from_counts(adata: AnnData) -> None:
    import scanpy

    scanpy.pp.normalize_total(adata)
    scanpy.pp.log1p(adata)
    scanpy.pp.pca(adata, n_comps=30)


def _compute_velocity_pseudotime(adata: AnnData, n_jobs: int) -> np.ndarray:
    import scvelo

    scvelo.tl.velocity_graph(adata, n_jobs=n_jobs, show_progress_bar=False)
    scvelo.tl.velocity_pseudotime(adata)
    return adata.obs["velocity_pseudotime"].to_numpy()
