"""`pseudodiff.read` returns the same counts and names for every directory layout and table format."""

import gzip
import io

import anndata as ad
import h5py
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.io import mmwrite

import pseudodiff
from pseudodiff import InputError

COUNTS = np.random.default_rng(0).poisson(2, (5, 6))  # [cells, features]
BARCODES = [f"AAACCTGAGAAACC{suffix}-1" for suffix in ("AT", "CG", "GC", "TA", "TT")]
SYMBOLS = ["Xkr4", "Sox17", "NA", "Neurog3", "CD4_TotalSeq", "NegControl"]
GENE_IDS = [f"ENSMUSG{index:011d}" for index in range(4)] + ["ADT4", "Control"]
FEATURE_TYPES = ["Gene Expression"] * 4 + ["Protein Expression", "Negative Control Probe"]
STANDARD_ROW = "{id}\t{symbol}\t{type}"


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def write_lines(path, lines):
    write_file(path, "".join(f"{line}\n" for line in lines).encode())


def write_matrix(path, values):
    buffer = io.BytesIO()
    mmwrite(buffer, sp.coo_matrix(values), symmetry="general")
    write_file(path, buffer.getvalue())


def format_features(row_format=STANDARD_ROW):
    rows = enumerate(zip(GENE_IDS, SYMBOLS, FEATURE_TYPES, strict=True))
    return [row_format.format(row=row, id=id_, symbol=symbol, type=type_) for row, (id_, symbol, type_) in rows]


def write_sample(directory, pattern="{}", counts=COUNTS, barcodes=BARCODES):
    """Write three files, whose names without the suffixes are `pattern` formatted with their role."""
    write_matrix(directory / f"{pattern.format('matrix')}.mtx.gz", counts.T)
    write_lines(directory / f"{pattern.format('barcodes')}.tsv.gz", barcodes)
    write_lines(directory / f"{pattern.format('features')}.tsv.gz", format_features())


def write_h5(path, counts):
    matrix = sp.csr_matrix(counts)
    strings = {"barcodes": BARCODES, "features/id": GENE_IDS, "features/name": SYMBOLS}
    with h5py.File(path, "w") as file:
        for key, values in (strings | {"features/feature_type": FEATURE_TYPES}).items():
            file[f"matrix/{key}"] = np.array(values, "S")
        for key in ("data", "indices", "indptr"):
            file[f"matrix/{key}"] = getattr(matrix, key)
        file["matrix/shape"] = matrix.shape[::-1]


def assert_standard_sample(adata):
    assert list(adata.obs_names) == BARCODES
    assert list(adata.var_names) == SYMBOLS[:4]
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS[:, :4])


@pytest.mark.parametrize(
    ("expected_pattern", "other_pattern"),
    [
        ("outs/filtered_feature_bc_matrix/{}", "outs/raw_feature_bc_matrix/{}"),
        ("outs/count/filtered_feature_bc_matrix/{}", "outs/count/raw_feature_bc_matrix/{}"),
        (
            "outs/per_sample_outs/a/count/sample_filtered_feature_bc_matrix/{}",
            "outs/multi/count/raw_feature_bc_matrix/{}",
        ),
        ("per_sample_outs/a/sample_filtered_feature_bc_matrix/{}", "filtered_feature_bc_matrix/{}"),
        ("outs/filtered_gene_bc_matrices/mm10/{}", "outs/raw_gene_bc_matrices/mm10/{}"),
        ("Solo.out/GeneFull_Ex50pAS/filtered/{}", "Solo.out/SJ/raw/{}"),
        ("GeneFull_ExonOverIntron/filtered/{}", "GeneFull_ExonOverIntron/raw/{}"),
        ("counts_filtered/cellranger/{}", "counts_unfiltered/cellranger/{}"),
        ("GSM1_a_filtered_{}", "GSM1_a_raw_{}"),
        ("GSM1-a-{}", "._GSM1-a-{}"),
    ],
)
def test_layouts_give_the_filtered_gene_counts(expected_pattern, other_pattern, tmp_path):
    write_sample(tmp_path, expected_pattern)
    write_sample(tmp_path, other_pattern, COUNTS + 1)
    adata = pseudodiff.read(tmp_path)
    assert_standard_sample(adata)
    assert list(adata.var["gene_ids"]) == GENE_IDS[:4]


@pytest.mark.parametrize(
    "pattern",
    [
        "NAME_{}",
        "NAME{}",
        "{}_NAME",
        "NAME.filtered_feature_bc_matrix.{}",
        "NAME/{}",
        "NAME/outs/filtered_feature_bc_matrix/{}",
        "outs/per_sample_outs/NAME/count/sample_filtered_feature_bc_matrix/{}",
        "NAME_filtered_feature_bc_matrix.h5",
        "filtered_feature_bc_matrix_NAME.h5",
        "filtered_feature_bc_matrix_NAME/{}",
        "filtered_feature_bc_matrix_NAME_{}",
    ],
)
def test_several_samples_in_one_directory_are_concatenated(pattern, tmp_path):
    for name, counts in (("day_10", COUNTS + 1), ("day_2", COUNTS)):
        if pattern.endswith(".h5"):
            write_h5(tmp_path / pattern.replace("NAME", name), counts)
        else:
            write_sample(tmp_path, pattern.replace("NAME", name), counts)
    adata = pseudodiff.read(tmp_path)
    assert list(adata.obs["sample"]) == ["day_2"] * 5 + ["day_10"] * 5
    np.testing.assert_array_equal(adata.X.toarray(), np.vstack([COUNTS, COUNTS + 1])[:, :4])


def test_samples_in_different_formats_are_all_read(tmp_path):
    write_sample(tmp_path, "a_{}")
    write_h5(tmp_path / "b.h5", COUNTS)
    write_sample(tmp_path, "c/{}")
    assert list(pseudodiff.read(tmp_path).obs["sample"].cat.categories) == ["a", "b", "c"]


def test_second_matrix_of_the_same_cells_is_not_a_sample(tmp_path):
    write_sample(tmp_path)
    write_matrix(tmp_path / "log_normalized.mtx", np.log1p(COUNTS.T))
    assert_standard_sample(pseudodiff.read(tmp_path))


def test_samples_may_share_one_feature_table(tmp_path):
    for name in ("GSM1", "GSM2"):
        write_sample(tmp_path, f"{name}_{{}}")
        (tmp_path / f"{name}_features.tsv.gz").replace(tmp_path / "GSE9_features.tsv.gz")
    assert pseudodiff.read(tmp_path).shape == (10, 4)


def test_aggr_barcode_suffixes_name_the_samples(tmp_path):
    barcodes = BARCODES[:2] + [name.replace("-1", "-2") for name in BARCODES[2:]]
    write_sample(tmp_path, "outs/count/filtered_feature_bc_matrix/{}", barcodes=barcodes)
    write_lines(tmp_path / "outs/aggregation.csv", ["sample_id,molecule_h5", "wt,wt.h5", "ko,ko.h5"])
    assert pseudodiff.read(tmp_path).obs["sample"].to_dict() == dict(
        zip(barcodes, ["wt"] * 2 + ["ko"] * 3, strict=True)
    )


@pytest.mark.parametrize("pattern", ["counts_filtered/NAME/{}", "GSM1_NAME_{}"])
def test_spliced_and_unspliced_matrices_are_layers_of_one_sample(pattern, tmp_path):
    write_sample(tmp_path, pattern.replace("NAME", "spliced"))
    write_sample(tmp_path, pattern.replace("NAME", "unspliced"), 2 * COUNTS[:0:-1], BARCODES[:0:-1])
    adata = pseudodiff.read(tmp_path)
    assert list(adata.obs_names) == BARCODES[1:]
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), COUNTS[1:, :4])
    np.testing.assert_array_equal(adata.layers["unspliced"].toarray(), 2 * COUNTS[1:, :4])


def test_kb_python_matrices_have_cells_in_rows(tmp_path):
    directory = tmp_path / "counts_filtered"
    square_counts = COUNTS[:4, :4]
    for factor, name in enumerate(("mature", "nascent", "ambiguous", "total", "cell", "nucleus"), start=1):
        write_matrix(directory / f"cells_x_genes.{name}.mtx", factor * square_counts)
    for name, lines in (("barcodes", BARCODES), ("genes", GENE_IDS), ("genes.names", SYMBOLS)):
        write_lines(directory / f"cells_x_genes.{name}.txt", lines[:4])
    adata = pseudodiff.read(tmp_path)
    assert list(adata.var_names) == SYMBOLS[:4]
    for factor, name in enumerate(("mature", "nascent", "ambiguous"), start=1):
        np.testing.assert_array_equal(adata.layers[name].toarray(), factor * square_counts)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["a/filtered_feature_bc_matrix/{}", "b/raw_feature_bc_matrix/{}"], "pass .*raw_feature_bc_matrix"),
        (["counts_unfiltered/{}"], "pass .*counts_unfiltered"),
        (["filtered_gene_bc_matrices/hg19/{}", "filtered_gene_bc_matrices/mm10/{}"], "genomes hg19, mm10"),
        (["spliced_{}"], "no matching unspliced.mtx"),
    ],
)
def test_incomplete_or_ambiguous_directories_raise(patterns, message, tmp_path):
    for pattern in patterns:
        write_sample(tmp_path, pattern)
    with pytest.raises(InputError, match=message):
        pseudodiff.read(tmp_path)


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("", "{row}\t{id}\t{symbol}\t{type}"),
        ("", "{id},{symbol},{type}"),
        ("", "{symbol}\t{type}"),
        ("", "{symbol}\t{id}\t{type}"),
        ("", "{type};{id};{symbol}"),
        ("", "{id} \t{symbol} \t{type} \r"),
        ("", "{id}\t{symbol}\t{type}\tchr1\t{row}00\t{row}99"),
        ("\ufeffgene_id\tgene_name\tfeature_type", STANDARD_ROW),
        (",0,1,2", "{row},{id},{symbol},{type}"),
        ('"V1" "V2" "V3"', '"{row}" "{id}" "{symbol}" "{type}"'),
    ],
)
def test_feature_table_formats(header, row_format, tmp_path):
    write_sample(tmp_path)
    write_lines(tmp_path / "features.tsv.gz", [header, *format_features(row_format)])
    assert_standard_sample(pseudodiff.read(tmp_path))


@pytest.mark.parametrize(
    ("header", "row_format"),
    [("", "{0}\t{1}"), (",0", "{0},{1}"), ('"x"', '"{0}" "{1}"'), ("barcode", "{1} "), ("", "mouse\t{1}")],
)
def test_barcode_table_formats(header, row_format, tmp_path):
    write_sample(tmp_path, barcodes=[header, *(row_format.format(*row) for row in enumerate(BARCODES))])
    assert_standard_sample(pseudodiff.read(tmp_path))


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("barcodes.tsv.gz", [*BARCODES, "TTTTTTTTTTTTTTTT-1"]),
        ("barcodes.tsv.gz", []),
        ("features.tsv.gz", format_features("{id} {symbol} {type}")),
        ("features.tsv.gz", format_features("{type}")),
        ("features.tsv.gz", format_features("{id}\t{symbol}\tPeaks")),
        ("matrix.mtx.gz", ["gene,cell,count"]),
    ],
)
def test_invalid_file_is_named_in_the_error(name, lines, tmp_path):
    write_sample(tmp_path)
    write_lines(tmp_path / name, lines)
    with pytest.raises(InputError, match=name):
        pseudodiff.read(tmp_path)


def test_transposed_matrix_market_file_is_oriented_by_its_tables(tmp_path):
    write_sample(tmp_path, counts=COUNTS.T)
    assert_standard_sample(pseudodiff.read(tmp_path))


@pytest.mark.filterwarnings("ignore")
def test_transposed_h5ad_is_oriented_by_its_names(tmp_path):
    transposed = ad.AnnData(sp.csr_matrix(COUNTS[:, :4].T))
    transposed.obs_names = SYMBOLS[:4]
    transposed.var_names = BARCODES
    transposed.write_h5ad(tmp_path / "in.h5ad")
    assert_standard_sample(pseudodiff.read(tmp_path / "in.h5ad"))
