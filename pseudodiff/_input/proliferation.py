"""Score the expression of S and G2/M phase marker genes in each cell."""

import numpy as np
import torch
from anndata import AnnData
from scipy.sparse import csr_matrix

from pseudodiff._input.lookup import read_gene_identifiers
from pseudodiff._preprocessing.sparse import multiply_csr

# Genes with little expression in quiescent cells, and with the same symbol in human and mouse.
CELL_CYCLE_GENES = frozenset(
    """
    ANLN ASF1B ASPM ATAD2 AURKA AURKB BIRC5 BRIP1 BUB1 BUB1B CCNA2 CCNB1 CCNB2 CCNE2 CDC20 CDC25C CDC45 CDC6 CDCA2
    CDCA3 CDCA7 CDCA8 CDK1 CDKN3 CDT1 CENPA CENPE CENPF CHAF1B CKAP2 CKAP2L CKS1B CKS2 CLSPN DLGAP5 DSCC1 DTL E2F8 ECT2
    ESCO2 EXO1 FEN1 FOXM1 GINS2 GMNN GTSE1 HELLS HJURP HMGB2 HMMR KIF11 KIF20B KIF23 KIF2C MCM2 MCM3 MCM4 MCM5 MCM6
    MCM7 MKI67 MYBL2 NCAPD2 NDC80 NEK2 NUF2 NUSAP1 PBK PCLAF PCNA PLK1 POLA1 PRC1 RAD51 RAD51AP1 RRM1 RRM2 SMC4 SPC25
    TACC3 TK1 TOP2A TPX2 TTK TYMS UBE2C UHRF1
    """.split()  # noqa: SIM905 - a list literal would be formatted as one line per gene
)
MIN_CELL_CYCLE_GENES = 5


def find_cell_cycle_genes(adata: AnnData, gene_symbols: str | None = None) -> np.ndarray:
    """Return the mask [genes] of `CELL_CYCLE_GENES`, in every genome of `adata`."""
    identifiers = read_gene_identifiers(adata, gene_symbols)
    is_cell_cycle_gene = np.zeros(adata.n_vars, bool)
    for names in (identifiers.var_names, *identifiers.symbol_columns):
        is_cell_cycle_gene[names.index] |= identifiers.strip_names(names).str.upper().isin(CELL_CYCLE_GENES).to_numpy()
    return is_cell_cycle_gene


def compute_proliferation_score(counts: csr_matrix, is_cell_cycle_gene: np.ndarray) -> np.ndarray | None:
    """Compute the proliferation score: the weighted fraction of a cell's counts that comes from cell cycle genes.

    `counts` is [cells, genes] and `is_cell_cycle_gene` is [genes]. Returns float32 [cells], clipped at the 99th
    percentile and divided by the mean, or None if there are fewer than `MIN_CELL_CYCLE_GENES` such genes.
    """
    if is_cell_cycle_gene.sum() < MIN_CELL_CYCLE_GENES:
        return None
    n_cells = counts.shape[0]
    gene_means = np.ones(n_cells, np.float32) @ counts / n_cells
    gene_weights = (gene_means + 1e-6) ** -0.5  # so that no single abundant gene dominates
    weights = np.stack([gene_weights * is_cell_cycle_gene, gene_weights], 1)  # [genes, 2]
    cell_cycle_total, total = multiply_csr(counts, torch.tensor(weights, dtype=torch.float32)).numpy().T
    fraction = cell_cycle_total / (total + 1e-6)
    clipped = fraction.clip(max=np.quantile(fraction, 0.99))
    return (clipped / (fraction.mean() + 1e-9)).astype(np.float32)
