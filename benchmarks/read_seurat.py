"""Measure the CPU time and memory of `pseudodiff.read` on a Seurat object of 50,000 cells.

Usage: python benchmarks/read_seurat.py FILE.rds. A missing file is first written by Rscript with SeuratObject 5.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil

import pseudodiff

# 20,000 genes, of which each cell has 1,000 in the counts and in the normalized data.
R_SCRIPT = """
library(Matrix); library(SeuratObject); set.seed(0)
n_cells <- 50000L
cells <- paste0("cell", seq_len(n_cells))
rows <- rep(0:999 * 20L, n_cells) + rep(sample(0:19, n_cells, TRUE), each = 1000)
counts <- new("dgCMatrix", i = rows, p = 0:n_cells * 1000L, x = rep(rgeom(1e6, 0.6) + 1, 50), Dim = c(20000L, n_cells),
              Dimnames = list(paste0("gene", 1:20000), cells))
object <- CreateSeuratObject(CreateAssay5Object(counts = counts, data = log1p(counts)))
pca <- matrix(rnorm(50 * n_cells), n_cells, dimnames = list(cells, paste0("PC_", 1:50)))
object[["pca"]] <- CreateDimReducObject(pca, key = "PC_", assay = "RNA")
saveRDS(object, gzfile(commandArgs(TRUE), compression = 1))
cat("Size in R:", format(object.size(object), "MB", standard = "SI"), "\\n")
"""


def main() -> None:
    path = Path(sys.argv[1])
    if not path.exists():
        subprocess.run(["Rscript", "-", path], input=R_SCRIPT, text=True, check=True)
    read = pseudodiff.read  # the import is not measured
    baseline_bytes = psutil.Process().memory_info().rss
    start_time = time.process_time()
    adata = read(path)
    cpu_seconds = time.process_time() - start_time
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in KiB on Linux
    print(f"{adata.shape}: {cpu_seconds:.1f} CPU seconds, {(peak_bytes - baseline_bytes) / 1e6:,.0f} MB at the peak")


if __name__ == "__main__":
    main()
