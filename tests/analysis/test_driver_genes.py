"""Driver genes: differential expression between lineages."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.stats import false_discovery_control, ttest_ind

from pseudodiff import InputError, get, tl
from pseudodiff._report.tables import ReportDesign, ReportTables
from pseudodiff._stats.lineages.drivers import check_biased_cell_counts

N_CELLS = 700
N_NULL_GENES = 200


def build_adata(counts, gene_names=None):
    counts = sp.csr_matrix(counts.astype(np.float32))
    adata = ad.AnnData(layers={"spliced": counts, "unspliced": 0 * counts}, shape=counts.shape)
    adata.var_names = gene_names or adata.var_names
    return adata


def simulate_tpm(molecule_counts, rng):
    read_counts = rng.gamma(0.7 * molecule_counts + 1e-9, 60)
    return 1e6 * read_counts.round() / read_counts.sum(1, keepdims=True)


@pytest.fixture(params=["molecules", "TPM"])
def measure_expression(request):
    return (lambda molecule_counts, rng: molecule_counts) if request.param == "molecules" else simulate_tpm


def test_genes_are_ranked_by_onset_and_fold_change(store, measure_expression):
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    true_lineage = rng.choice(["A", "B"], N_CELLS)

    def compute_induction(lineage, start, fold_change):
        return 8 * fold_change ** (((pseudotime - start) / 0.1).clip(0, 1) * (true_lineage == lineage))

    means = {
        "early": compute_induction("A", 0.4, 8),
        "late": compute_induction("A", 0.75, 8),
        "weak": compute_induction("A", 0.4, 2),
    }
    means |= {f"b_marker_{index}": compute_induction("B", 0.4, 8) for index in range(12)}
    for index in range(N_NULL_GENES):
        means[f"null_{index}"] = 1 + 10 * np.exp(-(((pseudotime - rng.random()) / rng.uniform(0.2, 2)) ** 2))
    expression = measure_expression(rng.poisson(np.stack(list(means.values()), 1)), rng)
    adata = store(build_adata(expression, list(means)), pseudotime)
    adata.obs["group"] = np.where(pseudotime < 0.45, "Stem", true_lineage)
    tl.lineages(adata, "group", terminal_states=["A", "B"])
    table = tl.driver_genes(adata, "A")

    assert table.index[0] == "early"
    assert set(table.index[:3]) == {"early", "late", "weak"}
    assert table.index[3:15].str.startswith("b_marker").all()
    assert (table["q_value"].iloc[:15] < 0.05).all()
    assert (table["q_value"].iloc[15:] < 0.05).sum() <= 1
    assert table.loc["weak", "log_fold_change_low"] < 1 < table.loc["weak", "log_fold_change_high"] + 0.2
    half_rise = 0.1 * np.log(4.5) / np.log(8)  # an exponential rise from 1 to 8 over 0.1 is halfway at 4.5
    for gene, expected_onset in (("early", 0.4 + half_rise), ("late", 0.75 + half_rise)):
        low, high = table.loc[gene, ["onset_low", "onset_high"]]
        assert low < expected_onset < high < low + 0.25
    assert tl.driver_genes(adata, "B", against="A").index[:12].str.startswith("b_marker").all()


def test_lineages_clustered_from_noise_have_no_drivers(store, measure_expression):
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    expression = measure_expression(rng.poisson(rng.gamma(0.5, 4, (N_CELLS, 60))), rng)
    log_expression = np.log1p(expression / expression.sum(1, keepdims=True) * 120)
    first_component = np.linalg.svd(log_expression - log_expression.mean(0), full_matrices=False)[0][:, 0]
    in_lineage_a = first_component > 0
    is_late = pseudotime > 0.3
    naive_p_values = ttest_ind(log_expression[in_lineage_a & is_late], log_expression[~in_lineage_a & is_late]).pvalue
    assert (false_discovery_control(naive_p_values) < 0.05).sum() >= 10

    adata = store(build_adata(expression), pseudotime)
    adata.obs["group"] = np.select([pseudotime < 0.3, in_lineage_a], ["Stem", "A"], "B")
    tl.lineages(adata, "group", terminal_states=["A", "B"])
    assert tl.driver_genes(adata, "A")["q_value"].min() > 0.05


def test_shallow_lineage_has_only_its_markers_as_drivers(store):
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    group = np.where(pseudotime < 0.3, "Stem", rng.choice(["A", "B"], N_CELLS, p=[0.25, 0.75]))
    means = np.tile(rng.lognormal(-1.5, 1.2, 600), (N_CELLS, 1))
    means[:, :5] = np.where(group == "A", 15, 0.5)[:, None]
    means[:, 5:10] = np.where(group == "B", 15, 0.5)[:, None]
    adata = store(build_adata(rng.poisson(means * np.where(group == "A", 0.05, 1)[:, None])), pseudotime)
    adata.obs["group"] = group
    tl.lineages(adata, "group", terminal_states=["A", "B"])
    table = tl.driver_genes(adata, "A")

    significant = table[table["q_value"] < 0.05]
    assert set(significant.index[significant["log_fold_change"] > 0]) == set(adata.var_names[:5])
    assert set(significant.index) <= set(adata.var_names[:10])
    assert (table["score"] * table["log_fold_change"] >= 0).all()


def test_sibling_with_the_same_program_does_not_hide_drivers(store):
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    true_lineage = rng.choice(["A", "Sibling", "Outgroup"], N_CELLS)
    induction = 1 + 30 * (pseudotime - 0.2).clip(min=0)
    means = np.full((N_CELLS, 150), 4.0)
    means[:, :20] = np.where(true_lineage == "Outgroup", 1, induction)[:, None]
    means[:, 20:40] = np.where(true_lineage == "Outgroup", induction, 1)[:, None]
    adata = store(build_adata(rng.poisson(means)), pseudotime)
    is_precursor = (pseudotime < 0.6) & (true_lineage != "Outgroup")
    adata.obs["group"] = np.select([pseudotime < 0.25, is_precursor], ["Stem", "Precursor"], true_lineage)
    tl.lineages(adata, "group", terminal_states=["A", "Sibling", "Outgroup"])
    assert get.tree(adata).set_index("child").loc[["A", "Sibling"], "parent"].tolist() == ["Precursor"] * 2

    table = tl.driver_genes(adata, "A")
    assert set(table["against"]) == {"Outgroup"}
    assert set(table.index[:20]) == set(adata.var_names[:20])
    explicit_table = tl.driver_genes(adata, "A", against="Sibling")
    assert set(explicit_table["against"]) == {"Sibling"}
    assert explicit_table["q_value"].min() > 0.05


def test_sample_key_excludes_differences_between_donors(store):
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    donor = rng.integers(8, size=N_CELLS)
    group = np.where(pseudotime < 0.3, "Stem", np.where(donor < 4, "A", "B"))
    means = 5 * rng.lognormal(0, 0.3, (8, N_NULL_GENES))[donor]
    means[group == "A", :10] *= 6
    adata = store(build_adata(rng.poisson(means)), pseudotime)
    adata.obs["group"] = group
    adata.obs["donor"] = donor
    adata.obs["site"] = "single"
    tl.lineages(adata, "group", terminal_states=["A", "B"])
    assert (tl.driver_genes(adata, "A")["q_value"] < 0.05).sum() > 25
    table = tl.driver_genes(adata, "A", sample_key="donor")
    assert set(table.index[:10]) == set(adata.var_names[:10])
    assert 10 <= (table["q_value"] < 0.05).sum() <= 13
    with pytest.raises(InputError, match=r"`sample_key` must have at least 2 samples .* got 1 and 1"):
        tl.driver_genes(adata, "A", sample_key="site")


def build_donor_adata(store, *, is_confounded, donor_sd, fold_change):
    """A run with `batch_key="donor"` and 8 donors, in which the first 10 genes are upregulated in lineage A."""
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    donor = rng.integers(8, size=N_CELLS)
    in_lineage_a = donor < 4 if is_confounded else rng.random(N_CELLS) < 0.5
    group = np.where(pseudotime < 0.3, "Stem", np.where(in_lineage_a, "A", "B"))
    means = 5 * rng.lognormal(0, donor_sd, (8, N_NULL_GENES))[donor]
    means[group == "A", :10] *= fold_change
    adata = store(build_adata(rng.poisson(means)), pseudotime)
    adata.obs["group"] = group
    adata.obs["donor"] = donor
    tl.lineages(adata, "group", terminal_states=["A", "B"])
    set_batch_key(adata, "donor")
    return adata


def set_batch_key(adata, batch_key):
    adata.uns["pseudotime"]["params"] = {**adata.uns["pseudotime"]["params"], "batch_key": batch_key}


def get_discoveries(table):
    return set(table.index[table["q_value"] < 0.05])


def test_batches_are_the_default_replicates(store, caplog):
    adata = build_donor_adata(store, is_confounded=True, donor_sd=0.3, fold_change=6)
    discoveries = get_discoveries(tl.driver_genes(adata, "A"))
    assert discoveries >= set(adata.var_names[:10])
    assert len(discoveries) <= 13
    assert len(get_discoveries(tl.driver_genes(adata, "A", sample_key=False))) > 13

    adata.obs["site"] = adata.obs["donor"] < 4
    set_batch_key(adata, "site")
    tl.driver_genes(adata, "A")
    assert "unit of replication is therefore the cell" in caplog.text


def test_batch_effects_do_not_mask_drivers_in_paired_batches(store):
    adata = build_donor_adata(store, is_confounded=False, donor_sd=0.7, fold_change=2)
    assert get_discoveries(tl.driver_genes(adata, "A")) == set(adata.var_names[:10])


def test_report_tests_drivers_across_its_samples(store):
    adata = build_donor_adata(store, is_confounded=True, donor_sd=0.3, fold_change=6)
    set_batch_key(adata, None)
    table = ReportTables(adata, "pseudotime", ReportDesign(sample_key="donor")).driver_genes
    assert 10 <= len(get_discoveries(table[table["lineage"] == "A"])) <= 13


def test_invalid_lineages_raise_input_error(fork):
    with pytest.raises(InputError, match=r"tl\.lineages"):
        tl.driver_genes(fork, "Mono/Macro")
    tl.lineages(fork, "clusters")
    for against, message in (("Stem", "No lineage 'Stem'"), ("Mono/Macro", "another lineage")):
        with pytest.raises(InputError, match=message):
            tl.driver_genes(fork, "Mono/Macro", against=against)


def test_too_few_biased_cells_error_reports_counts_and_limit():
    fate_bias = np.repeat([1.0, 0.05, -1.0], [4, 20, 30])
    with pytest.raises(InputError, match=r"`lineage='A'` has 4 and `against=\['B'\]` has 30 .* at least 10"):
        check_biased_cell_counts(fate_bias, "A", ["B"])
