"""Read the count matrices of one sample: Matrix Market files with their tables, or Cell Ranger's .h5."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.io import mmread
from scipy.sparse import csr_matrix

from pseudodiff._errors import InputError
from pseudodiff._io.readers.tables import has_row_count, parse_barcodes, parse_features, read_table

SPLICING_LAYERS = ("spliced", "unspliced", "ambiguous")
H5_FEATURE_KEYS = (
    *("features/id", "features/name", "features/feature_type"),  # Cell Ranger 3 and later
    *("genes", "gene_names"),  # Cell Ranger 2
)
KB_GENES_SUFFIX = ".genes.txt"
KB_SYMBOLS_SUFFIX = ".genes.names.txt"


class MatrixFiles(NamedTuple):
    """A Matrix Market file, and the tables that name its cells and features."""

    matrix: Path
    barcodes: Path
    features: Path


def read_matrix_files(files_by_layer: Mapping[str, MatrixFiles]) -> AnnData:
    """Read the layers of one sample. "X" is the expression, which defaults to the spliced counts."""
    read_cached_table = cache(read_table)
    adata, *others = [_read_layer(name, files, read_cached_table) for name, files in files_by_layer.items()]
    for other, files in zip(others, list(files_by_layer.values())[1:], strict=True):
        if not other.var_names.equals(adata.var_names):
            raise InputError(f"{files.features} lists other genes than the tables of the sample's other matrices.")
        if not other.obs_names.equals(adata.obs_names):  # kb-python omits a barcode that has no counts in a layer
            common_barcodes = adata.obs_names.intersection(other.obs_names, sort=False)
            if common_barcodes.empty:
                raise InputError(f"{files.barcodes} shares no barcode with the tables of the sample's other matrices.")
            adata = adata[common_barcodes].copy()
            other = other[common_barcodes].copy()
        adata.layers.update(other.layers)
    if adata.X is None:
        spliced = adata.layers["spliced" if "spliced" in adata.layers else "mature"]
        adata.X = csr_matrix(spliced, copy=True)
    return adata


def read_cell_ranger_h5(path: Path) -> AnnData:
    """Read a feature-barcode matrix in the HDF5 format of Cell Ranger 2 or later."""
    with h5py.File(path) as file:
        groups = [group for group in file.values() if isinstance(group, h5py.Group) and "indptr" in group]
        if len(groups) != 1 or "barcodes" not in groups[0]:
            raise InputError(
                f"{path} must contain exactly one Cell Ranger matrix, as filtered_feature_bc_matrix.h5 does."
            )
        [group] = groups
        n_features, n_cells = group["shape"][:]
        counts = csr_matrix((group["data"][:], group["indices"][:], group["indptr"][:]), (n_cells, n_features))
        feature_columns = [group[key].asstr("utf-8")[:] for key in H5_FEATURE_KEYS if key in group]
        barcodes = group["barcodes"].asstr("utf-8")[:]
    var, is_gene = parse_features(pd.DataFrame(np.stack(feature_columns, 1)), path)
    return _build_anndata({"X": counts}, pd.Index(barcodes), var, is_gene)


def _read_layer(name: str, files: MatrixFiles, read_cached_table: Callable[[Path], pd.DataFrame]) -> AnnData:
    """Read one matrix file, in the orientation that agrees with the lengths of its tables."""
    barcodes = read_cached_table(files.barcodes)
    features = read_cached_table(files.features)
    matrices = _read_matrix_market(files.matrix, name)
    n_rows, n_columns = next(iter(matrices.values())).shape
    has_cell_rows = has_row_count(barcodes, n_rows) and has_row_count(features, n_columns)
    has_cell_columns = has_row_count(barcodes, n_columns) and has_row_count(features, n_rows)
    if not (has_cell_rows or has_cell_columns):
        raise InputError(
            f"{files.matrix} has {n_rows:,} rows and {n_columns:,} columns, but {files.barcodes.name} lists "
            f"{len(barcodes):,} cells and {files.features.name} lists {len(features):,} features. They must come from "
            "the same run, and have no extra rows."
        )
    is_kb_output = files.features.name.endswith(KB_GENES_SUFFIX)
    # A square matrix follows its writer's convention. Only kb-python has cells in rows.
    if has_cell_columns and not (has_cell_rows and is_kb_output):
        matrices = {layer: matrix.T for layer, matrix in matrices.items()}
    n_cells, n_features = next(iter(matrices.values())).shape

    var, is_gene = parse_features(features.tail(n_features), files.features)
    symbols_file = files.features.with_name(files.features.name.replace(KB_GENES_SUFFIX, KB_SYMBOLS_SUFFIX))
    if is_kb_output and symbols_file.is_file():
        var.index = read_cached_table(symbols_file).iloc[:, 0].to_numpy()
    return _build_anndata(matrices, parse_barcodes(barcodes.tail(n_cells), files.barcodes), var, is_gene)


def _read_matrix_market(file: Path, name: str) -> dict[str, csr_matrix]:
    """Read the matrix `name`, or `SPLICING_LAYERS`, which STAR before 2.7.8a writes as three values per entry."""
    csv_options = {"sep": r"\s+", "comment": "%", "header": None, "names": ["row", "column", *SPLICING_LAYERS]}
    try:
        if pd.read_csv(file, nrows=2, **csv_options)["ambiguous"].isna().all():
            return {name: mmread(file)}
        table = pd.read_csv(file, **csv_options)
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"Cannot read {file} as a Matrix Market file: {error}") from error
    n_rows, n_columns, n_entries = table.iloc[0, :3].astype(int)
    entries = table.iloc[1:].dropna()
    if len(entries) != n_entries:
        raise InputError(f"{file} is incomplete: it contains {len(entries):,} of its {n_entries:,} entries.")
    coordinates = (entries["row"] - 1, entries["column"] - 1)  # Matrix Market indices start at 1
    return {layer: csr_matrix((entries[layer], coordinates), (n_rows, n_columns)) for layer in SPLICING_LAYERS}


def _build_anndata(
    matrices: dict[str, csr_matrix], barcodes: pd.Index, var: pd.DataFrame, is_gene: np.ndarray
) -> AnnData:
    """Build an AnnData object from the columns `is_gene` [features] of `matrices` [cells, features]."""
    layers = {}
    for name, values in matrices.items():
        matrix = csr_matrix(values, dtype=np.float32)
        matrix.eliminate_zeros()
        layers[name] = matrix if is_gene.all() else matrix[:, is_gene]
    return AnnData(layers.pop("X", None), obs=pd.DataFrame(index=barcodes), var=var, layers=layers)
