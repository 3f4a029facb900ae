"""`tl.pseudotime(condition_key=...)` removes a condition's expression shift, and preserves its composition."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
import torch

from pseudodiff import InputError, tl
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._expression.coordinates import compute_cell_coordinates
from pseudodiff._input.conditioning import parse_conditioning
from pseudodiff._preprocessing.condition_correction import fit_condition_factors
from pseudodiff._results.pseudotime import read_result

N_GENES = 200


def simulate_treatment(*, shift_sd, max_treated_time=1.0, n_cells=900):
    """Gene expression pulses along one lineage. Treated cells have a factor per gene, and may be arrested."""
    rng = np.random.default_rng(0)
    is_treated = np.arange(n_cells) % 5 < 2
    time = rng.random(n_cells) * np.where(is_treated, max_treated_time, 1)
    log_factors = rng.normal(0, shift_sd, N_GENES)
    rate = 0.5 + 6 * np.exp(-0.5 * ((time[:, None] - rng.uniform(-0.1, 1.1, N_GENES)) / 0.15) ** 2)
    adata = ad.AnnData(sp.csr_matrix(rng.poisson(rate * np.exp(np.outer(is_treated, log_factors))), dtype="f4"))
    adata.obs["time"] = time
    adata.obs["condition"] = np.where(is_treated, "treated", "control")
    adata.obs["replicate"] = rng.integers(3, size=n_cells)
    adata.obs["is_root"] = ~is_treated & (time < 0.1)
    adata.var["log_factor"] = log_factors
    return adata


@pytest.mark.parametrize("shift_sd", [0, 1])
@pytest.mark.parametrize("max_treated_time", [0.5, 1])
def test_factors_recover_the_shift_and_not_the_arrest(shift_sd, max_treated_time):
    adata = simulate_treatment(shift_sd=shift_sd, max_treated_time=max_treated_time)
    codes = 1 + torch.tensor((adata.obs["condition"] == "treated").to_numpy()).long()
    fit = fit_condition_factors([torch.from_numpy(adata.X.toarray())[None]], codes[None], torch.Generator())
    error = (fit.factors[2] / fit.factors[1]).log().numpy() - adata.var["log_factor"].to_numpy()
    assert fit.is_matched.all()
    assert error.std() < 0.15


@pytest.fixture(scope="module")
def arrested_run():
    adata = simulate_treatment(shift_sd=1, max_treated_time=0.6)
    tl.pseudotime(adata, root=adata.obs["is_root"].to_numpy(), condition_key="condition", n_samples=20)
    return adata


def test_equal_states_get_equal_pseudotime(arrested_run):
    obs = arrested_run.obs
    means = obs.pivot_table("pseudotime_mean", (10 * obs["time"]).astype(int), "condition").dropna()
    np.testing.assert_allclose(means["treated"], means["control"], atol=0.05)


def test_contrasts_find_the_arrest_and_the_uncorrected_shift(arrested_run):
    windows = tl.compare_abundance(arrested_run, "condition", sample_key="replicate")
    assert windows["log_fold_change"].iloc[-1] < -2
    genes = tl.compare_genes(arrested_run, "condition", sample_key="replicate")
    assert genes["log_fold_change"].corr(arrested_run.var["log_factor"]) > 0.85


def test_stored_factors_align_the_coordinates_of_later_tools(arrested_run, tmp_path):
    arrested_run.copy().write_h5ad(tmp_path / "run.h5ad")
    adata = ad.read_h5ad(tmp_path / "run.h5ad")
    config = ExpressionConfig.from_result(adata, read_result(adata, "pseudotime"))
    coordinates = compute_cell_coordinates(adata, config, np.arange(adata.n_obs))
    is_treated = (adata.obs["condition"] == "treated").to_numpy()
    is_early = (adata.obs["time"] < 0.3).to_numpy()
    offset = coordinates[is_early & is_treated].mean(0) - coordinates[is_early & ~is_treated].mean(0)
    assert np.square(offset).sum() < 0.05 * coordinates.var(0).sum()


def test_contrast_rejects_conditions_without_shared_states(arrested_run):
    adata = arrested_run.copy()
    adata.obs["group"] = np.where(adata.obs["time"] > 0.5, "late", "early")
    adata = adata[np.abs(adata.obs["time"] - 0.5) > 0.1]
    with pytest.raises(InputError, match=r"shared states.*condition_key='group'"):
        tl.compare_abundance(adata, "group", sample_key="replicate")


@pytest.mark.parametrize(
    ("control_label", "options"), [(None, {}), ("none", {"time_key": "hours"}), ("none", {"root": {"hours": 0}})]
)
def test_shared_control_is_not_corrected(control_label, options):
    adata = ad.AnnData(np.ones((60, 1)))
    adata.obs["hours"] = np.repeat([0, 1, 2], 20)
    adata.obs["stimulus"] = [control_label] * 20 + ["a", "b"] * 20
    codes = parse_conditioning(adata, np.ones(60, bool), condition_key="stimulus", **options).condition
    assert codes.tolist() == [0] * 20 + [1, 2] * 20


def test_one_condition_is_rejected(simulated):
    simulated.obs["condition"] = "control"
    with pytest.raises(InputError, match=r"`condition_key`.*at least two conditions"):
        tl.pseudotime(simulated, condition_key="condition")
