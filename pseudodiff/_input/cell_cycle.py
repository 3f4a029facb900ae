"""Marker genes of the cell cycle, by the phase at which their expression peaks."""

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._input.lookup import NO_MATCH, match_genes

# Phase 0 is cell division. The groups are model-labeled: G1/S, S, G2, M and M/G1. Histones have old and new symbols.
MARKERS_BY_PEAK_PHASE = {
    0.35: """CCNE1 CCNE2 CDC25A CDC6 CDCA7 CDT1 CHAF1B DTL E2F1 GINS2 HELLS MCM2 MCM3 MCM4 MCM5 MCM6 MCM7 MSH2 PCNA SLBP
        UHRF1 UNG WDR76""",
    0.5: """ASF1B ATAD2 BLM BRCA1 BRIP1 CDC45 CLSPN DSCC1 E2F8 ESCO2 EXO1 FEN1 GMNN H4C3 HIST1H4C MYBL2 PCLAF POLA1
        RAD51 RAD51AP1 RFC2 RPA2 RRM1 RRM2 TK1 TYMS USP1""",
    0.7: """ANLN AURKB CCNA2 CCNF CDC25C CDCA2 CDCA3 CDCA8 CDK1 CKAP2L HJURP HMGB2 KIF11 KIF23 KIFC1 NDC80 NUSAP1 PBK
        SMC4 SPC25 TOP2A UBE2C""",
    0.8: """ASPM AURKA BIRC5 BUB1 BUB1B CCNB1 CENPA CENPE CENPF CKAP2 CKS2 DLGAP5 ECT2 GTSE1 HMMR KIF20B KIF2C KPNA2
        MKI67 NEK2 NUF2 PLK1 PRC1 TACC3 TPX2 TTK""",
    0.9: "ARL6IP1 CCNB2 CDC20 CDKN3 PTTG1",
}
G2_START_PHASE = 0.6
MIN_MARKERS_PER_STAGE = 3


def find_marker_peak_phases(adata: AnnData, gene_symbols: str | None) -> np.ndarray:
    """Return the peak phase [genes] of the cell cycle markers, and NaN for all other genes."""
    markers = {name: phase for phase, names in MARKERS_BY_PEAK_PHASE.items() for name in names.split()}
    indices = match_genes(adata, markers, gene_symbols)
    is_matched = indices != NO_MATCH
    peak_phase = np.full(adata.n_vars, np.nan)
    peak_phase[indices[is_matched]] = np.array(list(markers.values()))[is_matched]
    return peak_phase


def check_marker_counts(peak_phase: np.ndarray) -> None:
    """Raise InputError unless `peak_phase` [genes] has enough markers of both S and G2/M."""
    n_s_markers = (peak_phase < G2_START_PHASE).sum()
    n_g2m_markers = (peak_phase >= G2_START_PHASE).sum()
    if min(n_s_markers, n_g2m_markers) < MIN_MARKERS_PER_STAGE:
        raise InputError(
            f"`genes='cell_cycle'` needs at least {MIN_MARKERS_PER_STAGE} expressed markers each of S and G2/M, and "
            f"there are {n_s_markers} and {n_g2m_markers}. Pass the object with all of its genes, name the column of "
            "human or mouse symbols with `gene_symbols`, or pass a list of genes.",
            parameters=["gene_symbols"],
        )
