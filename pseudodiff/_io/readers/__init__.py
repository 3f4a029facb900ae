"""Readers for the input formats of `pseudodiff.read` and the command line."""

SUPPORTED_FORMATS = (
    ".h5ad, .zarr, .loom, .rds (Seurat or SingleCellExperiment), Cell Ranger's .h5, "
    "or a directory of Cell Ranger, STARsolo, kb-python or GEO matrices"
)
