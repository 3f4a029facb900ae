# Writes the .rds files in this directory from spliced.csv and unspliced.csv, which hold the counts of
# pseudodiff.datasets.simulated(60, 30, rng=2) as genes by cells. Usage: Rscript write.R KIND
#   seurat3  Seurat 3.2.3          seurat4     SeuratObject 4.1.3
#   seurat5  SeuratObject 5.4.0    experiment  SingleCellExperiment 1.20.0
library(Matrix)
kind <- commandArgs(TRUE)
read_counts <- function(file) as(as.matrix(read.csv(file, row.names = 1, check.names = FALSE)) * 1, "CsparseMatrix")
spliced <- read_counts("spliced.csv")
unspliced <- read_counts("unspliced.csv")
cells <- colnames(spliced)
metadata <- data.frame(
  stage = factor(rep(c("late", "early", NA), 20), c("early", "unused", "late"), ordered = TRUE),
  donor = rep(c("Zoë", iconv("Renée", "UTF-8", "latin1"), NA), 20),
  lane = rep(c(1L, 2L, NA), 20),
  lane_label = as.character(rep(c(1L, 2L, NA), 20)),
  is_singlet = rep(c(TRUE, FALSE, NA), 20),
  collected = as.Date("2024-03-01") - 0:2,
  row.names = cells
)
embedding <- matrix(as.numeric(1:120), 60, dimnames = list(cells, c("UMAP_1", "UMAP_2")))
antibodies <- as(matrix(1, 3, 60, dimnames = list(paste0("CD", 1:3), cells)), "CsparseMatrix")

add_assays <- function(object, create_assay) {
  object[["spliced"]] <- create_assay(counts = spliced)
  object[["unspliced"]] <- create_assay(counts = unspliced[30:1, ])
  object[["ADT"]] <- create_assay(counts = antibodies)
  object[["umap"]] <- CreateDimReducObject(embedding, key = "UMAP_", assay = "RNA")
  DefaultAssay(object) <- "ADT"
  object
}

if (kind == "seurat3") {
  library(Seurat)
  object <- CreateSeuratObject(spliced + unspliced, meta.data = metadata)
  object <- FindVariableFeatures(NormalizeData(object), selection.method = "dispersion") # stores compiled functions
  saveRDS(add_assays(object, CreateAssayObject), "seurat3.rds")
} else if (kind == "seurat4") {
  library(SeuratObject)
  object <- CreateSeuratObject(spliced + unspliced, meta.data = metadata)
  object@misc <- list(raw = as.raw(1:3), compiled = rowMeans, call = quote(stop("must not be evaluated")))
  saveRDS(add_assays(object, CreateAssayObject), "seurat4.rds", version = 2, compress = "bzip2")
} else if (kind == "seurat5") {
  library(SeuratObject)
  object <- CreateSeuratObject(spliced + unspliced, meta.data = metadata)
  object <- add_assays(object, CreateAssay5Object)
  for (name in c("RNA", "spliced")) object[[name]] <- split(object[[name]], f = rep(c("b", "a"), 30))
  saveRDS(object, "seurat5.rds")
  by_type <- list("Gene Expression" = spliced, "Antibody Capture" = antibodies)
  saveRDS(CreateSeuratObject(by_type), "seurat5_feature_types.rds")
} else if (kind == "experiment") {
  library(SingleCellExperiment)
  assays <- list(
    unspliced = as(rbind(unspliced, antibodies), "TsparseMatrix"),
    counts = rbind(spliced + unspliced, antibodies),
    spliced = as.matrix(rbind(spliced, antibodies))
  )
  features <- DataFrame(Type = rep(c("Gene Expression", "Antibody Capture"), c(30, 3)))
  object <- SingleCellExperiment(assays, colData = metadata, rowData = features, reducedDims = list(UMAP = embedding))
  object$plate <- Rle(c("p1", "p2"), c(20, 40))
  saveRDS(object, "experiment.rds", compress = "xz")
  saveRDS(spliced, "matrix.rds", compress = FALSE)
  saveRDS(lm(dist ~ speed, cars), "linear_model.rds")
}
