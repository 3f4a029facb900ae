"""`pseudodiff.read` on the .rds files that tests/r_objects/write.R wrote with R."""

import gzip
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import pseudodiff
from pseudodiff import InputError
from pseudodiff._io.readers.r import seurat
from pseudodiff.cli.main import main

DIRECTORY = Path(__file__).parent / "r_objects"
OBJECT_FILES = ["seurat3.rds", "seurat4.rds", "seurat5.rds", "experiment.rds"]
SPLICED = pd.read_csv(DIRECTORY / "spliced.csv", index_col=0).T
UNSPLICED = pd.read_csv(DIRECTORY / "unspliced.csv", index_col=0).T


def assert_counts_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_index_type=False, check_column_type=False)


def get_first_values(column):
    return [None if pd.isna(value) else value for value in column.iloc[:3]]


@pytest.mark.parametrize("name", OBJECT_FILES)
def test_counts_metadata_and_embeddings_match_the_r_object(name):
    adata = pseudodiff.read(DIRECTORY / name)
    assert_counts_equal(adata.to_df(), SPLICED + UNSPLICED)
    assert_counts_equal(adata.to_df("spliced"), SPLICED)
    assert_counts_equal(adata.to_df("unspliced"), UNSPLICED)
    assert "ADT" not in adata.layers
    np.testing.assert_array_equal(adata.obsm["X_umap"], np.arange(1, 121).reshape(2, 60).T)

    expected_values = {
        "stage": ["late", "early", None],
        "donor": ["Zoë", "Renée", None],
        "lane": [1, 2, None],
        "lane_label": ["1", "2", None],
        "is_singlet": [True, False, None],
        "collected": ["2024-03-01", "2024-02-29", "2024-02-28"],
    }
    assert {key: get_first_values(adata.obs[key]) for key in expected_values} == expected_values
    assert adata.obs["stage"].cat.ordered
    assert [level for level in adata.obs["stage"].cat.categories if level != "unused"] == ["early", "late"]
    assert adata.obs["collected"].min() == "2024-02-28"


def test_run_length_encoded_column_is_expanded():
    assert list(pseudodiff.read(DIRECTORY / "experiment.rds").obs["plate"]) == ["p1"] * 20 + ["p2"] * 40


@pytest.mark.parametrize("name", ["matrix.rds", "seurat5_feature_types.rds"])
def test_expression_only_objects_give_the_gene_counts(name):
    assert_counts_equal(pseudodiff.read(DIRECTORY / name).to_df(), SPLICED)


def test_twice_compressed_file_is_read(tmp_path):
    path = tmp_path / "GSE1_object.RDS.gz"
    path.write_bytes(gzip.compress((DIRECTORY / "seurat5.rds").read_bytes()))
    assert_counts_equal(pseudodiff.read(path).to_df("spliced"), SPLICED)


@pytest.mark.parametrize("name", OBJECT_FILES)
def test_command_matches_clean_anndata_and_keeps_cell_names(name, tmp_path):
    outputs = ["--csv", str(tmp_path / "cells.csv"), "-o", str(tmp_path / "output.h5ad")]
    assert main(["run", str(DIRECTORY / name), "--n-samples", "4", *outputs]) == 0
    expected = ad.AnnData(SPLICED + UNSPLICED, layers={"spliced": SPLICED, "unspliced": UNSPLICED})
    pseudodiff.tl.pseudotime(expected, n_samples=4)
    output = ad.read_h5ad(tmp_path / "output.h5ad")
    np.testing.assert_allclose(output.obs["pseudotime_mean"], expected.obs["pseudotime_mean"], atol=1e-6)
    assert (tmp_path / "cells.csv").read_bytes().startswith(b'"cell"')  # no byte order mark
    table = pd.read_csv(tmp_path / "cells.csv", dtype={"cell": str})
    assert list(table["cell"]) == [name.replace("=A1", "'=A1") for name in SPLICED.index]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda data: data[:2000], "damaged or incomplete"),
        (lambda data: data[:-8] + bytes(8), "damaged or incomplete"),
        (lambda data: gzip.decompress(data)[:-100], "damaged or incomplete"),
        (lambda data: b"RDX3\n" + gzip.decompress(data), "workspace"),
        (lambda data: b"<html>", "not a binary .rds file"),
        (lambda data: b"", "not a binary .rds file"),
        (lambda data: (DIRECTORY / "linear_model.rds").read_bytes(), "class 'lm'"),
    ],
)
def test_damaged_or_foreign_file_raises_one_line_error(transform, message, tmp_path):
    path = tmp_path / "object.rds"
    path.write_bytes(transform((DIRECTORY / "seurat5.rds").read_bytes()))
    with pytest.raises(InputError, match=message) as error:
        pseudodiff.read(path)
    assert "object.rds" in str(error.value)
    assert "\n" not in str(error.value)


def test_splicing_assays_with_more_genes_than_the_rna_assay_are_read(monkeypatch):
    retained_genes = SPLICED.columns[: SPLICED.shape[1] // 3]
    monkeypatch.setattr(seurat, "_read_gene_table", lambda assay, parts: pd.DataFrame(index=retained_genes))
    adata = pseudodiff.read(DIRECTORY / "seurat4.rds")
    assert_counts_equal(adata.to_df("unspliced"), UNSPLICED[retained_genes])
