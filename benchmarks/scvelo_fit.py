"""scVelo's dynamical model on a reference data set. The fit takes minutes, so it is cached."""

from pathlib import Path

from anndata import AnnData, read_h5ad
from common import load_dataset
from large_inputs import ensure_cached

import pseudodiff


def load_scvelo_fit(data_directory: Path, name: str, cache_directory: Path) -> AnnData:
    """Return the preprocessed data set with `var["fit_*"]` and `layers["fit_t"]` from default `recover_dynamics`."""

    def fit_dynamical_model() -> AnnData:
        import scvelo

        adata = load_dataset(data_directory, name)
        pseudodiff.pp.recipe(adata)
        scvelo.tl.recover_dynamics(adata, n_jobs=1, show_progress_bar=False)
        return adata

    return read_h5ad(ensure_cached(cache_directory / f"{name}_scvelo.h5ad", fit_dynamical_model))
