"""Real time, delays, collection time in contrasts and gene patterns, on cells whose pseudotime is known."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy import stats

from pseudodiff import InputError, pl, report, tl
from pseudodiff._stats.real_time import fit_calibration, predict_real_time

HOURS = [0, 4, 12, 24, 48]
DESIGN = {"sample_key": "replicate", "reference": "control"}


@pytest.fixture
def simulate_time_course(store):
    def simulate(*, delay=0.0, mutant_cell_counts=(40,) * 5, is_longitudinal=True):
        """Three replicates per condition. The control advances by 1/50 per hour."""
        rng = np.random.default_rng(0)
        rows = [
            (condition, replicate if is_longitudinal else f"{replicate} at {hours}", hours)
            for condition, cell_counts in (("control", (40,) * 5), ("mutant", mutant_cell_counts))
            for replicate in range(3)
            for hours, cell_count in zip(HOURS, cell_counts, strict=True)
            for _ in range(cell_count)
        ]
        obs = pd.DataFrame(rows, columns=["condition", "replicate", "hours"]).rename(index=str)
        obs["age"] = obs["hours"] / np.where(obs["condition"] == "mutant", 1 + delay, 1) + rng.normal(0, 2, len(obs))
        adata = ad.AnnData(obs=obs, layers={name: np.ones((len(obs), 20)) for name in ("spliced", "unspliced")})
        return store(adata, obs["age"] / 50)

    return simulate


def test_real_time_predicts_unlabeled_cells(simulate_time_course, tmp_path):
    adata = simulate_time_course()
    is_labeled = np.arange(adata.n_obs) % 2 == 0
    adata.obs["label"] = (adata.obs["hours"].astype(str) + " h").where(is_labeled)
    tl.real_time(adata, "label", level=0.9)
    adata.write_h5ad(tmp_path / "run.h5ad")
    adata = ad.read_h5ad(tmp_path / "run.h5ad")
    obs = adata.obs[~is_labeled]
    assert (obs["pseudotime_real"] - obs["hours"]).abs().mean() < 1
    assert obs["hours"].between(obs["pseudotime_real_low"], obs["pseudotime_real_high"]).mean() > 0.88
    times, means = pl.real_time(adata, show=False).lines[0].get_data()
    np.testing.assert_allclose(times, HOURS)
    np.testing.assert_allclose(means, adata.obs[is_labeled].groupby("hours")["pseudotime_mean"].mean())


def test_real_time_is_fitted_per_lineage():
    rng = np.random.default_rng(0)
    hours = rng.integers(0, 21, 4000).astype(float)
    is_slow = rng.random(4000) < 0.5
    pseudotime = hours / np.where(is_slow, 40, 20) + rng.normal(0, 0.01, 4000)
    fates = np.c_[is_slow, ~is_slow].astype(float)
    calibration = fit_calibration(pseudotime, np.zeros(4000), hours, fates, 0.9)
    mean, _, _ = predict_real_time(calibration, np.full(2, 0.4), np.zeros(2), np.eye(2))
    np.testing.assert_allclose(mean, [16, 8], atol=1)


def test_mapped_cells_inherit_real_time_and_a_new_run_deletes_it(simulated):
    simulated.obs["day"] = (4 * simulated.obs["true_time"]).round()
    reference, query = simulated[::2].copy(), simulated[1::2].copy()
    tl.pseudotime(reference, time_key="day", n_samples=10)
    tl.real_time(reference, "day")
    tl.ingest(query, reference)
    assert (query.obs["pseudotime_real"] - query.obs["day"]).abs().mean() < 0.6
    tl.pseudotime(query, n_samples=10)
    assert "pseudotime_real" not in query.obs


@pytest.mark.parametrize("is_longitudinal", [True, False])
def test_delay_is_recovered_with_unequal_cell_counts(simulate_time_course, is_longitudinal):
    adata = simulate_time_course(delay=0.25, mutant_cell_counts=(90, 60, 20, 20, 90), is_longitudinal=is_longitudinal)
    table = tl.compare_timing(adata, "condition", time_key="hours", **DESIGN)
    assert table["delay"].isna().tolist() == [False] * 5 + [True]  # the mutant does not reach the last window
    np.testing.assert_allclose(table["delay"][:5], 0.25 * table["reference_time"][:5], atol=0.8)
    assert (table["q_value"][1:5] < 0.05).all()


def test_shared_control_is_the_first_time_point_of_all_conditions(simulate_time_course):
    adata = simulate_time_course(delay=0.25)
    expected = tl.compare_timing(adata, "condition", time_key="hours", **DESIGN)
    adata.obs["condition"] = adata.obs["condition"].where(adata.obs["hours"] > 0, "baseline")
    table = tl.compare_timing(adata, "condition", time_key="hours", sample_key=None)
    np.testing.assert_allclose(table["delay"], expected["delay"], atol=0.3)
    assert table["q_value"].isna().all()
    with pytest.raises(InputError, match="cannot be the `reference`"):
        tl.compare_timing(adata, "condition", time_key="hours", sample_key=None, reference="baseline")


def test_unequal_cell_counts_per_time_point_are_not_a_difference(simulate_time_course):
    adata = simulate_time_course(mutant_cell_counts=(10, 20, 40, 80, 160))
    assert tl.compare(adata, "condition", **DESIGN).loc["mutant", "shift"] > 0.2
    assert (tl.compare_abundance(adata, "condition", **DESIGN)["q_value"] < 0.05).any()
    adata.uns["pseudotime"]["params"] = {**adata.uns["pseudotime"]["params"], "time_key": "hours"}
    assert abs(tl.compare(adata, "condition", **DESIGN).loc["mutant", "shift"]) < 0.01
    assert (tl.compare_abundance(adata, "condition", **DESIGN)["q_value"] > 0.05).all()


def test_replicates_of_one_time_point_are_compared_within_it(simulate_time_course):
    adata = simulate_time_course(delay=0.25, is_longitudinal=False)
    assert not tl.compare(adata, "condition", **DESIGN).loc["mutant", "significant"]
    assert tl.compare(adata, "condition", time_key="hours", **DESIGN).loc["mutant", "high"] < 0


def test_paired_shift_matches_the_paired_t_test(store):
    rng = np.random.default_rng(0)
    means = rng.random(5) + np.array([[0], [0.1]]) + rng.normal(0, 0.03, (2, 5))
    obs = pd.DataFrame({"condition": np.repeat(["control", "mutant"], 5), "replicate": np.tile(range(5), 2)})
    adata = ad.AnnData(obs=obs.rename(index=str), layers={name: np.ones((10, 20)) for name in ("spliced", "unspliced")})
    store(adata, means.ravel(), noise=0)
    control, mutant = adata.obs["pseudotime_mean"].to_numpy().reshape(2, 5)
    table = tl.compare(adata, "condition", paired=True, **DESIGN)
    expected = stats.ttest_rel(mutant, control).confidence_interval()
    np.testing.assert_allclose(table.loc["mutant", ["low", "high"]].astype(float), expected, atol=1e-5)


def test_gene_patterns_are_classified(store, tmp_path):
    rng = np.random.default_rng(0)
    time = rng.random(1800)
    is_mutant = np.arange(1800) % 2 == 1

    def compute_pulse(center):
        return 1 + 12 * np.exp(-0.5 * ((time - center) / 0.1) ** 2)

    rates = {
        "shifted": compute_pulse(0.4 + 0.15 * is_mutant),
        "scaled": compute_pulse(0.4) * (1 + is_mutant),
        "shape": compute_pulse(0.3) + is_mutant * compute_pulse(0.8) - is_mutant,
    }
    rates |= {f"other_{index}": compute_pulse(center) for index, center in enumerate(np.linspace(-0.2, 1.2, 80))}
    counts = sp.csr_matrix(rng.poisson(pd.DataFrame(rates)), dtype="f4")
    obs = pd.DataFrame({"condition": np.where(is_mutant, "mutant", "control"), "replicate": np.arange(1800) % 3})
    layers = {"spliced": counts, "unspliced": counts}
    adata = store(ad.AnnData(obs=obs.rename(index=str), var=pd.DataFrame(index=list(rates)), layers=layers), time)
    for sample_key in ("replicate", None):
        table = tl.compare_genes(adata, "condition", sample_key=sample_key).head(3)
        assert table["pattern"].to_dict() == {name: name for name in ("shifted", "scaled", "shape")}
        assert table.loc["shifted", "pseudotime_shift"] == pytest.approx(0.15, abs=0.03)
    adata.obs["day"] = (3 * time).round()
    tl.real_time(adata, "day")
    report(adata, tmp_path / "report.html", condition="condition")
    html = (tmp_path / "report.html").read_text()
    assert 'alt="Pseudotime against collection time"' in html
    assert ">shifted<" in html.partition("(untested)")[2]


@pytest.mark.parametrize(("column", "message"), [("condition", "finite numbers"), ("constant", "at least 2 time")])
def test_invalid_collection_times_are_rejected(simulate_time_course, column, message):
    adata = simulate_time_course()
    adata.obs["constant"] = 1
    with pytest.raises(InputError, match=message):
        tl.real_time(adata, column)
    assert "pseudotime_real" not in adata.obs
