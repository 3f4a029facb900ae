"""Public data sets, as the scVelo project distributes them."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple

from anndata import AnnData, read_h5ad

from pseudodiff._errors import InputError
from pseudodiff._files import create_temporary_directory
from pseudodiff._progress import is_interactive

HASH_PREFIX_LENGTH = 16


class RemoteFile(NamedTuple):
    url: str
    sha256: str | None  # None if no checksum is published


_SCVELO_DATA_URL = "https://github.com/theislab/scvelo_notebooks/raw/master/data"
REMOTE_FILES = {
    "pancreas": RemoteFile(
        f"{_SCVELO_DATA_URL}/Pancreas/endocrinogenesis_day15.h5ad",
        "9e3e459eca00ba06b496ec80def32941b5b2889918720e3e7aa6ffb811fbe7c6",
    ),
    "dentate_gyrus": RemoteFile(f"{_SCVELO_DATA_URL}/DentateGyrus/10X43_1.h5ad", None),
    "gastrulation_erythroid": RemoteFile("https://ndownloader.figshare.com/files/27686871", None),
    "bone_marrow": RemoteFile(
        "https://ndownloader.figshare.com/files/27686835",
        "12222efe4a9dd5916fa279860a2a4fdec383bd2e0db0249a1cd18c549c4a4c2c",
    ),
}


def pancreas(*, folder: str | PathLike[str] | None = None) -> AnnData:
    """Mouse pancreatic endocrinogenesis at E15.5 (Bastidas-Ponce et al. 2019).

    Parameters
    ----------
    folder
        The directory for the download. The file name contains the hash of the content, and no other file is replaced.
        The default is the user's cache directory.

    Returns
    -------
    An AnnData object with counts in `layers["spliced"]` and `layers["unspliced"]`.
    """
    return _load_dataset("pancreas", folder)


def dentate_gyrus(*, folder: str | PathLike[str] | None = None) -> AnnData:
    """Mouse dentate gyrus neurogenesis (Hochgerner et al. 2018). Options and layers as in :func:`pancreas`."""
    return _load_dataset("dentate_gyrus", folder)


def gastrulation_erythroid(*, folder: str | PathLike[str] | None = None) -> AnnData:
    """Erythroid cells of mouse gastrulation (Pijuan-Sala et al. 2019). Options and layers as in :func:`pancreas`."""
    return _load_dataset("gastrulation_erythroid", folder)


def bone_marrow(*, folder: str | PathLike[str] | None = None) -> AnnData:
    """Human CD34+ bone marrow cells (Setty et al. 2019). Options and layers as in :func:`pancreas`."""
    return _load_dataset("bone_marrow", folder)


def _load_dataset(name: str, directory: str | PathLike[str] | None) -> AnnData:
    import pooch

    cache_directory = Path(pooch.os_cache("pseudodiff") if directory is None else directory).expanduser()
    cached_file = _find_cached_file(name, cache_directory, is_default_cache=directory is None)
    return read_h5ad(cached_file or _download_dataset(name, cache_directory))


def _find_cached_file(name: str, cache_directory: Path, *, is_default_cache: bool) -> Path | None:
    """Find an earlier download. Its name contains its content hash, which distinguishes it from a user's file."""
    import pooch

    for file in cache_directory.glob(f"{name}-{'[0-9a-f]' * HASH_PREFIX_LENGTH}.h5ad"):
        if file.name != _format_file_name(name, pooch.file_hash(str(file))):
            raise InputError(f"{file} has changed since it was downloaded. Rename or delete it to download it again.")
        return file

    # Version 0.1 and other tools store the file without a hash in its name.
    unhashed_file = cache_directory / f"{name}.h5ad"
    if not unhashed_file.is_file():
        return None
    expected_hash = REMOTE_FILES[name].sha256
    is_valid = pooch.file_hash(str(unhashed_file)) == expected_hash if expected_hash else is_default_cache
    return unhashed_file if is_valid else None


def _download_dataset(name: str, cache_directory: Path) -> Path:
    import h5py
    import pooch

    url, expected_hash = REMOTE_FILES[name]
    cache_directory.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(cache_directory) as temporary_directory:
        temporary_path = pooch.retrieve(
            url, expected_hash, fname=name, path=temporary_directory, progressbar=is_interactive()
        )
        # Without a checksum, a proxy's login page would otherwise be cached permanently.
        if not h5py.is_hdf5(temporary_path):
            raise OSError(f"The response from {url} is not an .h5ad file. Check the connection and try again.")
        file_name = _format_file_name(name, pooch.file_hash(temporary_path))
        return Path(temporary_path).replace(cache_directory / file_name)


def _format_file_name(name: str, sha256: str) -> str:
    return f"{name}-{sha256[:HASH_PREFIX_LENGTH]}.h5ad"
