"""Detect the format of a file or directory, and read it."""

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anndata
import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._files import is_rds, is_zarr
from pseudodiff._input.blocks import BLOCK_ROWS
from pseudodiff._input.identifiers import ENSEMBL_ID
from pseudodiff._input.storage import check_zarr_chunks
from pseudodiff._io.concatenation import concatenate_samples
from pseudodiff._io.readers import SUPPORTED_FORMATS
from pseudodiff._io.readers.directories import read_matrix_directory
from pseudodiff._io.readers.loom import read_loom
from pseudodiff._io.readers.matrices import read_cell_ranger_h5
from pseudodiff._io.readers.tables import BARCODE_PATTERN, matches_most

ANNDATA_SUFFIXES = (".h5ad", ".zarr")
LAZY_READ_THRESHOLD_BYTES = 300_000_000  # on disk; compressed counts are several times larger in memory


def read_input(path: Path) -> AnnData:
    """Read the data set at `path`, and concatenate its samples."""
    return concatenate_samples(read_input_samples(path))


def read_input_samples(path: Path, *, distributed: bool = False) -> dict[str, AnnData]:
    """Read the samples at `path`, by name. Only a directory can have more than one.

    The count matrices are read lazily if the input is large and Dask is installed, or if `distributed` is set because
    the workers of a Dask cluster will read them.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    suffix = ".zarr" if is_zarr(path) else path.suffix.lower()
    if distributed and suffix not in ANNDATA_SUFFIXES:
        raise InputError(f"--scheduler needs an .h5ad or .zarr input, got {path}.")
    if suffix == ".loom" and not find_spec("loompy"):
        raise ImportError("Reading .loom files needs loompy. Install pseudodiff's `loom` extra.")
    try:
        # The readers warn about duplicate names and legacy formats, which are harmless here.
        with warnings.catch_warnings(action="ignore"):
            if path.is_dir() and suffix != ".zarr":
                samples = read_matrix_directory(path)
            else:
                samples = {path.stem: _read_file(path, suffix, distributed=distributed)}
            return {name: adata.T if _is_transposed(adata) else adata for name, adata in samples.items()}
    except InputError, MemoryError:
        raise
    except Exception as error:  # a corrupt file can cause almost any exception type
        raise InputError(f"Cannot read {path}: {error}") from error


def _read_file(path: Path, suffix: str, *, distributed: bool) -> AnnData:
    if suffix in ANNDATA_SUFFIXES:
        return _read_anndata(path, distributed=distributed)
    if suffix == ".loom":
        return read_loom(path)
    if suffix == ".h5":
        return read_cell_ranger_h5(path)
    if is_rds(path):
        from pseudodiff._io.readers.r.objects import read_rds  # deferred, because rdata imports xarray

        return read_rds(path)
    if ".mtx" in path.suffixes:
        raise InputError(f"{path} has no cell or gene names. Pass its directory, with the barcode and feature tables.")
    raise InputError(f"Cannot read {path}. The supported formats are {SUPPORTED_FORMATS}.")


def _is_transposed(adata: AnnData) -> bool:
    """Return whether the names show genes in rows: barcodes only name the columns, or Ensembl IDs only the rows."""

    def matches_only(names: pd.Index, other_names: pd.Index, pattern: str) -> bool:
        return matches_most(names, pattern) and not matches_most(other_names, pattern)

    has_barcode_columns = matches_only(adata.var_names, adata.obs_names, BARCODE_PATTERN)
    return has_barcode_columns or matches_only(adata.obs_names, adata.var_names, ENSEMBL_ID)


def _read_anndata(path: Path, *, distributed: bool) -> AnnData:
    if is_zarr(path):
        _check_zarr_store(path)
    if distributed or (_get_disk_size(path) > LAZY_READ_THRESHOLD_BYTES and find_spec("dask")):
        return _read_lazily(path.resolve())
    return anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)


def _check_zarr_store(path: Path) -> None:
    """Raise `InputError` if a count matrix in the Zarr store has a missing chunk."""
    import zarr

    store: Any = zarr.open_group(path, mode="r")
    layer_keys = [f"layers/{name}" for name in store.get("layers", ())]
    for key in ("X", "raw/X", *layer_keys):
        check_zarr_chunks(store.get(key))


def _get_disk_size(path: Path) -> int:
    """Return the size of a file or a directory tree, in bytes."""
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _read_lazily(path: Path) -> Any:
    """Read the count matrices as Dask arrays, and all other elements into memory."""
    import h5py
    import zarr
    from anndata.experimental import read_dispatched, read_elem_lazy

    def read_element(read_eagerly: Any, name: str, element: Any, *, iospec: Any) -> Any:
        key = name.lstrip("/")
        is_count_matrix = key in ("X", "raw/X") or key.startswith("layers/")
        if not is_count_matrix:
            return read_eagerly(element)
        chunks = (BLOCK_ROWS, -1) if iospec.encoding_type == "csr_matrix" else None
        return read_elem_lazy(element, chunks=chunks)

    if path.is_dir():
        return read_dispatched(zarr.open_group(path, mode="r"), read_element)
    with h5py.File(path) as file:
        # Files written before anndata 0.8 have no encoding metadata.
        return read_dispatched(file, read_element) if "encoding-type" in file.attrs else anndata.read_h5ad(path)
