"""Lookup of genes by ID, symbol and genome prefix, and the exclusion of features that are not genes."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from pseudodiff import InputError, get, tl
from pseudodiff._input import lookup
from pseudodiff._input.layers import resolve_layers
from pseudodiff._input.proliferation import find_cell_cycle_genes

IDS = [f"ENSG{index:011d}" for index in range(5)]
SYMBOLS = ["TOP2A", "AL627309.1", "AL627309.3", "TBCE", "TBCE"]
VERSIONED_IDS = [f"{name}.12" for name in IDS]


def build_genes(var_names, **columns):
    return ad.AnnData(var=pd.DataFrame(columns, var_names))


@pytest.fixture
def cellxgene():
    return build_genes(VERSIONED_IDS, feature_name=pd.Categorical(SYMBOLS), feature_type=["lncRNA"] * 5)


def test_ids_and_symbols_resolve(cellxgene):
    names = [VERSIONED_IDS[4], IDS[3], f"{IDS[1]}.2", "AL627309.3", "TOP2A", "GRCh38_TOP2A", "TOP2A"]
    assert lookup.get_gene_indices(cellxgene, names).tolist() == [4, 3, 1, 2, 0, 0, 0]
    assert lookup.match_genes(cellxgene, ["Top2a", "TBCE", "AL627309", "absent"]).tolist() == [0, -1, -1, -1]


def test_ambiguous_and_unknown_names_raise(cellxgene):
    with pytest.raises(InputError, match=f"Several genes are named 'TBCE': '{VERSIONED_IDS[3]}', '{VERSIONED_IDS[4]}'"):
        lookup.get_gene_indices(cellxgene, "TBCE")
    with pytest.raises(InputError, match=r"No gene named 'TOP2'.*'TOP2A'"):
        lookup.get_gene_indices(cellxgene, "TOP2")
    with pytest.raises(InputError, match=r"No adata\.var column 'absent'"):
        lookup.get_gene_indices(cellxgene, "TOP2A", "absent")


def test_genome_prefixes_resolve():
    adata = build_genes(
        ["GRCh38_MKI67", "mm10___Mki67", "virus__N", "GRCh38_C2", "mm10___C2"],
        gene_ids=[f"any_genome_{name}" for name in IDS],
        genome=["GRCh38", "mm10", "virus", "GRCh38", "mm10"],
    )
    assert lookup.get_gene_indices(adata, ["MKI67", "Mki67", "N", IDS[4]]).tolist() == [0, 1, 2, 4]
    assert find_cell_cycle_genes(adata).tolist() == [True, True, False, False, False]
    with pytest.raises(InputError, match="'GRCh38_C2', 'mm10___C2'"):
        lookup.get_gene_indices(adata, "C2")


def test_gene_symbols_column_takes_precedence():
    adata = build_genes(["a", "b", "c"], alias=["b", "x", None])
    assert lookup.get_gene_indices(adata, ["b", "x", "c"], "alias").tolist() == [0, 1, 2]
    assert lookup.get_gene_labels(adata, "alias").tolist() == ["b", "x", "c"]


def test_symbols_are_shown_only_with_ids(cellxgene):
    table = pd.DataFrame({"score": [1, 2]}, [VERSIONED_IDS[3], VERSIONED_IDS[0]])
    assert lookup.add_gene_symbols(table, cellxgene)["gene_symbol"].tolist() == ["TBCE", "TOP2A"]
    assert lookup.get_gene_labels(cellxgene)[0] == f"TOP2A ({VERSIONED_IDS[0]})"
    assert lookup.get_gene_labels(cellxgene, "feature_name")[[0, 3]].tolist() == ["TOP2A", f"TBCE ({VERSIONED_IDS[3]})"]
    with_symbols = build_genes([*SYMBOLS[:4], "TBCE-1"], gene_ids=IDS, gene_name=SYMBOLS, feature=IDS)
    assert lookup.get_gene_labels(with_symbols).tolist() == with_symbols.var_names.tolist()
    assert "gene_symbol" not in lookup.add_gene_symbols(with_symbols.var, with_symbols)


@pytest.mark.parametrize(
    ("feature_types", "expected"),
    [
        (["Gene Expression", "Multiplexing Capture", None], [True, False, True]),
        (["GEX", "ADT", "ATAC"], [True, False, False]),
        (["Antibody Capture"] * 3, [True] * 3),
    ],
)
def test_feature_types_select_genes(feature_types, expected):
    assert lookup.find_gene_features(build_genes(list("abc"), feature_types=feature_types)).tolist() == expected


def test_antibodies_change_no_result(simulated, caplog):
    genes = ad.AnnData(simulated.layers["spliced"], simulated.obs, simulated.var[[]])
    antibodies = np.random.default_rng(0).normal(30, 40, (genes.n_obs, 20))  # negative in part, as after CLR
    var = pd.DataFrame(index=[*(f"antibody_{index}" for index in range(20)), *genes.var_names])
    var["feature_types"] = ["Antibody Capture"] * 20 + ["Gene Expression"] * genes.n_vars
    mixed = ad.AnnData(sp.hstack([antibodies, genes.X], "csr"), genes.obs.copy(), var)
    for adata in (genes, mixed):
        tl.pseudotime(adata, root={"clusters": "Stage 1"})
    np.testing.assert_allclose(mixed.obs["pseudotime_mean"], genes.obs["pseudotime_mean"], atol=1e-5)
    pd.testing.assert_frame_equal(tl.rank_genes(mixed), tl.rank_genes(genes), atol=1e-3)
    assert "Excluded" not in caplog.text
    with pytest.raises(InputError, match="'antibody_3' is not a gene"):
        get.gene_trends(mixed, "antibody_3")


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_matrix, sp.csc_array, lambda x: da.from_array(x, 700)])
def test_negative_value_in_last_row_selects_raw(convert):
    values = np.ones((3000, 4), np.float32)
    raw = ad.AnnData(values.copy())
    assert resolve_layers(ad.AnnData(convert(values), raw=raw)).spliced == ("X",)
    values[-1, 2] = -0.1
    assert resolve_layers(ad.AnnData(convert(values), raw=raw)).spliced == ("raw.X",)


def test_all_zero_error_names_the_layer_parameter(simulated):
    simulated.layers["spliced"] = sp.csr_matrix(simulated.shape, dtype=np.float32)
    with pytest.raises(InputError, match=r"all zero\. Select another layer with `layer`"):
        tl.pseudotime(simulated, layer="spliced", root={"clusters": "Stage 1"})
