"""Find and read the samples in a directory from Cell Ranger, STARsolo, kb-python or GEO."""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import pandas as pd
from anndata import AnnData
from natsort import natsorted

from pseudodiff._errors import InputError
from pseudodiff._files import is_zarr
from pseudodiff._io.readers.file_names import group_matrix_files
from pseudodiff._io.readers.matrices import MatrixFiles, read_cell_ranger_h5, read_matrix_files

type SampleReaders = dict[str, Callable[[], AnnData]]  # by sample name

# In each list, the first subdirectory that has matrices is read, and its siblings are ignored.
SPLICING_SUBDIRECTORIES = ("filtered", "velocyto_filtered", "Velocyto/filtered", "Velocyto/velocyto_filtered")
STARSOLO_GENE_FEATURES = ("Gene", "GeneFull", "GeneFull_Ex50pAS", "GeneFull_ExonOverIntron")
EXPRESSION_SUBDIRECTORIES = (
    *(f"{feature}/filtered" for feature in STARSOLO_GENE_FEATURES),
    "counts_filtered",  # kb-python
    "per_sample_outs",  # Cell Ranger multi, including Flex
    "sample_filtered_feature_bc_matrix",
    "filtered_feature_bc_matrix",
    "outs",
    "count",
)
GENOME_PARENTS = ("filtered_gene_bc_matrices", "filtered_gene_bc_matrices_mex")  # Cell Ranger 2
MAX_SEARCH_DEPTH = 3  # levels of subdirectories whose names are not listed above
_RAW_TOKEN = re.compile(r"(?<![a-z])(raw|unfiltered)(?![a-z])")
_UNFILTERED_DIRECTORY = re.compile(r"(velocyto_)?raw|counts_unfiltered|.*raw_(feature|gene)_bc_matri.*")
_H5_FILE = re.compile(r"(?!\.)(?!.*(molecule_info|probe_bc_matrix|analysis)).*\.h5")
_FORMAT_NAME = re.compile(r"[._-]?(sample_)?(filtered|raw)_(feature|gene)_bc(_matrix|_matrices)?(_mex|_h5)?|\.h5$")


def read_matrix_directory(path: Path) -> dict[str, AnnData]:
    """Read the samples in the directory `path` or, with filtered barcodes, in its subdirectories."""
    readers = _find_samples(path, MAX_SEARCH_DEPTH)
    if not readers:
        raise InputError(
            f"{path} is neither a Zarr store nor a directory with Cell Ranger, STARsolo, kb-python or GEO matrices."
        )
    samples = {name: readers[name]() for name in natsorted(readers)}
    aggregation_files = [*path.glob("aggregation*.csv"), *path.glob("outs/aggregation*.csv")]
    if len(samples) == 1 and aggregation_files:
        return _split_aggregated_samples(samples.popitem()[1], aggregation_files[0])
    return samples


def _find_samples(directory: Path, depth: int) -> SampleReaders:
    """Find the samples in `directory`, searching up to `depth` levels of subdirectories with unknown names."""
    if not directory.is_dir() or is_zarr(directory):
        return {}
    readers = _find_matrix_market_samples(directory)
    if not readers and (layout_readers := _find_standard_layout(directory, depth)):
        return layout_readers
    if "" not in readers:
        readers = _find_h5_samples(directory) | readers
    if "" in readers:  # files without a prefix make the directory itself the sample
        return {"": readers[""]}
    return _find_subdirectory_samples(directory, depth) | readers


def _find_standard_layout(directory: Path, depth: int) -> SampleReaders:
    """Find the filtered matrices in the subdirectories that STARsolo, Cell Ranger and kb-python write."""
    if readers := _find_in_first_subdirectory(directory, SPLICING_SUBDIRECTORIES, depth):
        return readers
    solo_directory = directory.parent if directory.name == "Velocyto" else directory
    readers = _find_in_first_subdirectory(solo_directory, EXPRESSION_SUBDIRECTORIES, depth)
    if readers and (raw_readers := _find_samples(solo_directory / "Velocyto/raw", 0)):
        # STAR before 2.7.8a filters only the gene counts.
        return {name: partial(_read_filtered_cells, raw_readers[name], read) for name, read in readers.items()}
    return readers


def _find_in_first_subdirectory(directory: Path, names: tuple[str, ...], depth: int) -> SampleReaders:
    return next(filter(None, (_find_samples(directory / name, depth) for name in names)), {})


def _find_matrix_market_samples(directory: Path) -> SampleReaders:
    samples = group_matrix_files(directory)
    if all("X" in layers for layers in samples.values()):
        samples = _group_layer_directories(directory) or samples
    return _name_samples({name: partial(read_matrix_files, samples[name]) for name in _drop_raw_copies(samples)})


def _group_layer_directories(directory: Path) -> dict[str, dict[str, MatrixFiles]]:
    """Group the matrices of the subdirectories spliced/ and unspliced/, which kb-python writes, as one sample."""
    layers = {}
    for name in ("spliced", "unspliced", "ambiguous"):
        samples = group_matrix_files(directory / name) if (directory / name).is_dir() else {}
        if "X" in samples.get("", ()):
            layers[name] = samples[""]["X"]
    return {"": layers} if {"spliced", "unspliced"} <= layers.keys() else {}


def _find_h5_samples(directory: Path) -> SampleReaders:
    names = _drop_raw_copies([file.name for file in directory.iterdir() if _H5_FILE.fullmatch(file.name)])
    return _name_samples({name: partial(read_cell_ranger_h5, directory / name) for name in names})


def _find_subdirectory_samples(directory: Path, depth: int) -> SampleReaders:
    """Treat each subdirectory that has matrices as a sample."""
    if depth == 0:
        return {}
    names = sorted(child.name for child in directory.iterdir() if child.is_dir() and not child.name.startswith("."))
    genome_parents = [name for name in names if name in GENOME_PARENTS]
    readers = {}
    found_names = []
    for name in genome_parents[:1] or _drop_raw_copies(names):
        child_readers = _find_samples(directory / name, depth - 1)
        if not child_readers:
            continue
        if _UNFILTERED_DIRECTORY.fullmatch(name) and len(child_readers) == 1:
            raise InputError(
                f"{directory} has no filtered matrices. To use unfiltered barcodes, including empty droplets, pass "
                f"{directory / name}."
            )
        found_names.append(name)
        for sample_name, read in child_readers.items():
            readers[name if len(child_readers) == 1 else f"{name}_{sample_name}"] = read
    if directory.name in GENOME_PARENTS and len(found_names) > 1:
        raise InputError(f"{directory} has the genomes {', '.join(found_names)}. Pass the subdirectory of one.")
    return _name_samples(readers)


def _name_samples(readers: SampleReaders) -> SampleReaders:
    """Remove Cell Ranger's format name from the keys of `readers`, unless that makes two of them equal."""
    named_readers = {_FORMAT_NAME.sub("", name).lstrip("._-"): read for name, read in readers.items()}
    return named_readers if len(named_readers) == len(readers) else readers


def _drop_raw_copies(names: Collection[str]) -> list[str]:
    """Return `names` without those of unfiltered matrices that also exist in filtered form."""
    return [name for name in names if not _RAW_TOKEN.search(name) or _RAW_TOKEN.sub("filtered", name) not in names]


def _read_filtered_cells(read_raw: Callable[[], AnnData], read_filtered: Callable[[], AnnData]) -> AnnData:
    adata = read_raw()
    return adata[adata.obs_names.isin(read_filtered().obs_names)].copy()


def _split_aggregated_samples(adata: AnnData, file: Path) -> dict[str, AnnData]:
    """Split the output of `cellranger aggr`, in which the barcode suffix -N refers to row N of the table `file`."""
    sample_names = pd.read_csv(file, dtype=str, keep_default_na=False).filter(["sample_id", "library_id"]).iloc[:, 0]
    row_numbers = adata.obs_names.str.rpartition("-").get_level_values(2)
    masks = {name: row_numbers == str(number) for number, name in enumerate(sample_names, start=1)}
    if sum(mask.sum() for mask in masks.values()) != adata.n_obs:
        raise InputError(f"{file} lists {len(masks)} samples, but not all barcodes end in -1 to -{len(masks)}.")
    return {name: adata[mask].copy() for name, mask in masks.items()}
