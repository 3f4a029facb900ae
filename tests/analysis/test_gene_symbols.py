"""Tables and plots of an object whose `var_names` are IDs."""

import numpy as np
import pytest

from pseudodiff import get, pl, report, tl

RISE_ID = "ENSG00000000000.1"


@pytest.fixture
def with_ids(fork):
    fork.var["feature_name"] = fork.var_names
    fork.var["alias"] = "alias of " + fork.var_names
    fork.var_names = [f"ENSG{index:011d}.1" for index in range(fork.n_vars)]
    return fork


def test_scatter_plots_select_and_label_genes_by_symbol(with_ids):
    assert pl.phase_uncertainty(with_ids, "rise", show=False).get_title() == f"rise ({RISE_ID})"
    assert (
        pl.embedding(with_ids, color="alias of rise", gene_symbols="alias", show=False).get_title() == "alias of rise"
    )
    assert pl.direction(with_ids, n_genes=1, gene_symbols="alias", show=False)[1].get_title().startswith("alias of")


def test_contrast_table_has_symbols(with_ids):
    with_ids.obs["sample"] = np.arange(with_ids.n_obs) % 6
    with_ids.obs["condition"] = with_ids.obs["sample"] % 2
    table = tl.compare_genes(with_ids, "condition", sample_key="sample")
    assert table["gene_symbol"].tolist() == with_ids.var["feature_name"][table.index].tolist()


def test_trend_functions_accept_gene_symbols(with_ids):
    options = {"gene_symbols": "alias"}
    genes = ["alias of rise", "alias of pulse"]
    assert tl.rank_genes(with_ids, **options).loc[RISE_ID, "gene_symbol"] == genes[0]
    assert tl.gene_order(with_ids, genes, **options).index.tolist() == genes
    assert tl.gene_set_trends(with_ids, {"set": genes}, min_genes=2, **options).loc["set", "n_genes"] == 2
    expected = get.gene_trends(with_ids, RISE_ID)["expression"]
    np.testing.assert_array_equal(get.gene_trends(with_ids, genes[0], **options)["expression"], expected)
    assert pl.gene_trends(with_ids, genes[0], show=False, **options).get_title() == genes[0]
    heatmap = pl.heatmap(with_ids, genes, sort=False, show=False, **options)
    assert [label.get_text() for label in heatmap.get_yticklabels()] == genes


def test_report_shows_symbols_with_ids(with_ids, tmp_path):
    report(with_ids, tmp_path / "report.html")
    top_gene = tl.rank_genes(with_ids).iloc[0]
    assert f"{top_gene['gene_symbol']} ({top_gene.name})" in (tmp_path / "report.html").read_text()
