"""Read one or more paths as named samples."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._io.concatenation import concatenate_samples
from pseudodiff._io.readers.formats import read_input_samples


def read(path: str | PathLike[str], *more_paths: str | PathLike[str]) -> AnnData:
    """Read count matrices and their annotations, as `pseudodiff run` does.

    Parameters
    ----------
    path, *more_paths
        An `.h5ad`, `.zarr` or `.loom` file, a Seurat or SingleCellExperiment object in an `.rds` file, Cell Ranger's
        `.h5`, or a directory from Cell Ranger, STARsolo, kb-python or GEO.

    Returns
    -------
    The cells by genes. Several paths, or several samples in one directory, are concatenated on their common genes and
    layers, and `obs["sample"]` names each cell's sample. The counts of an `.h5ad` or `.zarr` input above 300 MB are
    Dask arrays if Dask is installed.

    Raises
    ------
    InputError
        If a file is missing, damaged or in another format. The message names the file.
    """
    paths = (path, *more_paths)
    for value in paths:
        if not isinstance(value, str | PathLike):
            raise InputError(f"`path` must be a string or a path, got {type(value).__name__}. Pass a list as `*paths`.")
    return concatenate_samples(read_samples([Path(value).expanduser() for value in paths]))


def read_samples(paths: Sequence[Path], *, distributed: bool = False) -> dict[str, AnnData]:
    """Read the samples at `paths`, by name. Samples that share a path are named `INPUT_SAMPLE` if there are several."""
    _check_unique_paths(paths)
    samples = {}
    for path, input_name in zip(paths, _derive_input_names(paths), strict=True):
        input_samples = read_input_samples(path, distributed=distributed)
        if len(paths) == 1:
            return input_samples
        for sample_name, adata in input_samples.items():
            name = input_name if len(input_samples) == 1 else f"{input_name}_{sample_name}"
            if name in samples:
                raise InputError(f"Two samples are named {name!r}. Rename {path}.")
            samples[name] = adata
    return samples


def _derive_input_names(paths: Sequence[Path]) -> list[str]:
    """Name each input by the last path component that is unique, such as `A` in `A/outs/matrix.h5`."""
    reversed_components = []
    for path in paths:
        has_format_suffix = path.is_file() or path.suffix == ".zarr"
        base_name = Path(path.name.removesuffix(".gz")).stem if has_format_suffix else path.absolute().name
        reversed_components.append((base_name, *reversed(path.absolute().parts[:-1])))
    for names in zip(*reversed_components, strict=False):
        if len(set(names)) == len(paths):
            return list(names)
    return list(map(str, paths))


def _check_unique_paths(paths: Sequence[Path]) -> None:
    resolved_paths = [path.resolve() for path in paths]
    for path in paths:
        if resolved_paths.count(path.resolve()) > 1:
            raise InputError(f"The input {path} is given more than once. Pass each sample once.")
