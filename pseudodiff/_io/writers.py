"""Write an AnnData object as .h5ad or .zarr."""

import io
import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import anndata
import h5py
import pandas as pd
from anndata import AnnData
from anndata.experimental import write_dispatched

from pseudodiff._files import raise_if_interrupted

SLOTS = ("obs", "var", "uns", "obsm", "varm", "obsp", "varp", "layers", "raw")
RESERVED_COLUMN = "_index"  # SeuratDisk writes a column of this name, which anndata can read but not write


def write_anndata(adata: AnnData, path: Path) -> None:
    """Write `adata` in the format of the suffix of `path`. String columns are not converted to categoricals."""
    # Only the format of anndata 0.14 supports a slash in a key, and earlier releases cannot read that format.
    compat = anndata.WriteCompat.V0_14 if _has_slash_in_key(adata) else anndata.WriteCompat.DEFAULT
    write = _write_zarr if path.suffix.lower() == ".zarr" else _write_h5ad
    with anndata.settings.override(allow_write_nullable_strings=True), _create_dask_interrupt_callback():
        write(adata, path, compat)


def _write_zarr(adata: AnnData, path: Path, compat: anndata.WriteCompat) -> None:
    import zarr

    # An omitted all-zero chunk cannot be distinguished from a lost chunk.
    with zarr.config.set({"array.write_empty_chunks": True}):
        group = zarr.open_group(path, mode="w")
        write_dispatched(group, "/", adata, _write_element, compat=compat)
    # Zarr warns that consolidated metadata is not yet part of its specification.
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(group.store)


def _write_h5ad(adata: AnnData, path: Path, compat: anndata.WriteCompat) -> None:
    with _DeferredErrorFile(path, "w+") as stream, h5py.File(stream, "w") as file:
        write_dispatched(file, "/", adata, _write_element, compat=compat)
        if adata.raw is None:
            file.pop("raw", None)  # a placeholder that `write_h5ad` omits


def _write_element(write: Any, group: Any, name: str, element: Any, *, dataset_kwargs: Any, iospec: Any) -> None:
    """Write one element, as the callback of `write_dispatched`."""
    raise_if_interrupted()
    if isinstance(element, pd.DataFrame) and RESERVED_COLUMN in element.columns:
        has_features = "features" in element.columns or element.index.name == "features"
        element = element.rename(columns={RESERVED_COLUMN: "old_index" if has_features else "features"})
    write(group, name, element, dataset_kwargs=dataset_kwargs)


def _has_slash_in_key(element: Any) -> bool:
    """Return whether a column name, an index name or a mapping key in `element` contains a slash."""
    if isinstance(element, pd.DataFrame):
        return any("/" in str(name) for name in (element.index.name, *element.columns))
    if isinstance(element, Mapping):
        return any("/" in str(key) or _has_slash_in_key(value) for key, value in element.items())
    if isinstance(element, AnnData | anndata.Raw):
        return any(_has_slash_in_key(getattr(element, slot, None)) for slot in SLOTS)
    return False


def _create_dask_interrupt_callback() -> AbstractContextManager:
    """Create a context that checks for an interrupt before each Dask computation, which writes one chunk."""
    if "dask" not in sys.modules:
        return nullcontext()
    from dask.callbacks import Callback

    return Callback(start=lambda graph: raise_if_interrupted())


class _DeferredErrorFile(io.FileIO):
    """A file that raises write errors on exit. HDF5 crashes the process if it sees a write fail on a full disk."""

    deferred_error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        byte_count = len(remaining)
        try:
            while remaining and not self.deferred_error:
                written_count = super().write(remaining)
                remaining = remaining[written_count:]
        except OSError as error:
            self.deferred_error = error
        return byte_count

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer`, with zeros past the end of the file, as HDF5 requires."""
        view = memoryview(buffer).cast("B")
        read_count = super().readinto(view) or 0
        view[read_count:] = bytes(len(view) - read_count)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.deferred_error = error
            return 0

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.deferred_error:
            raise self.deferred_error
