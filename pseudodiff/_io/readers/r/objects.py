"""Convert a SingleCellExperiment, a Seurat object or a count matrix in an .rds file to AnnData."""

import logging
from pathlib import Path

import pandas as pd
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import find_gene_features
from pseudodiff._io.readers.r.parser import parse_rds
from pseudodiff._io.readers.r.seurat import convert_seurat
from pseudodiff._io.readers.r.values import RValue

PREFERRED_ASSAYS = ("counts", "X", "spliced", "logcounts")  # for X

logger = logging.getLogger("pseudodiff")


def read_rds(path: Path) -> AnnData:
    """Read the counts, cell and gene metadata, and embeddings of the R object in `path`."""
    root = RValue(parse_rds(path))
    if "assays" in root and "meta.data" in root:
        adata = convert_seurat(root, path)
    elif "assays" in root and "colData" in root:
        adata = _convert_experiment(root, path)
    elif (counts := root.to_counts()) is not None:
        obs = pd.DataFrame(index=_name_entries(root.get_dimnames(1), counts.shape[0]))
        var = pd.DataFrame(index=_name_entries(root.get_dimnames(0), counts.shape[1]))
        adata = AnnData(counts, obs=obs, var=var)
    else:
        remedies = {"seurat": "Run UpdateSeuratObject() on it in R.", "vec": "Save each element in its own file."}
        description = "a list" if root.class_name == "vec" else f"an R object of class {root.class_name!r}"
        raise InputError(
            f"{path} holds {description}, not a Seurat object of version 3 to 5, a SingleCellExperiment or a count "
            f"matrix. {remedies.get(root.class_name, '')}".strip()
        )
    is_gene = find_gene_features(adata)
    return adata if is_gene.all() else adata[:, is_gene].copy()


def _convert_experiment(experiment: RValue, path: Path) -> AnnData:
    """Convert a SummarizedExperiment or a subclass. The first of `PREFERRED_ASSAYS` is X, and the others are layers."""
    assays = experiment["assays"]["data"].get_items()
    if not assays:
        raise InputError(f"{path} has no readable assay. If it is from Bioconductor before 3.10, run updateObject().")
    main_name = next((name for name in PREFERRED_ASSAYS if name in assays), next(iter(assays)))
    layers = {name: counts for name, assay in assays.items() if (counts := assay.to_counts()) is not None}
    if external_names := [name for name in assays if name not in layers]:
        message = (
            f"{path} does not hold the values of the assays {', '.join(external_names)}, which are of class "
            f"{assays[external_names[0]].class_name!r}. In R, convert them with as(assay, 'dgCMatrix')."
        )
        if main_name in external_names:
            raise InputError(message)
        logger.warning("%s", message)
    counts = layers[main_name].copy() if main_name == "spliced" else layers.pop(main_name)
    n_cells, n_genes = counts.shape

    cell_table = experiment["colData"]
    barcodes = cell_table.get_items().get("Barcode", RValue(None)).data  # DropletUtils leaves the cells unnamed
    obs = cell_table.to_table(_name_entries(cell_table["rownames"].data or barcodes, n_cells))
    ranges = experiment["rowRanges"]
    gene_names = experiment["NAMES"].data or ranges["partitioning"]["NAMES"].data or ranges["ranges"]["NAMES"].data
    gene_table = (ranges if "rowRanges" in experiment else experiment)["elementMetadata"]
    var = gene_table.to_table(_name_entries(gene_names, n_genes))

    reductions = experiment["int_colData"].get_items().get("reducedDims", experiment["reducedDims"])
    embeddings = {f"X_{name.lower()}": value.to_array() for name, value in reductions.get_items().items()}
    obsm = {name: array for name, array in embeddings.items() if array is not None}
    return AnnData(counts, obs=obs, var=var, obsm=obsm, layers=layers)


def _name_entries(names: list[str], count: int) -> list[str]:
    """Return `names`, or R's row numbers from 1 to `count` if there are none."""
    return list(names) if len(names) else [str(number) for number in range(1, count + 1)]
