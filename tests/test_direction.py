"""Tests of `pl.direction` on data with a known pseudotime."""

import numpy as np
import pytest
from anndata import AnnData
from matplotlib.text import Text

import pseudodiff
from pseudodiff._results.pseudotime import write_result

N_CELLS = 400
N_FLAT_GENES = 40
EVIDENCE = {"splicing": 4.0, "shape": -1.5, "proliferation": 0.0, "hints": 0.0}


def create_adata_with_result(unspliced_layers=("unspliced",)):
    """Create counts with a stored result.

    Unspliced counts lead spliced counts in gene 0, and lag them in gene 1. Gene 2 decreases, gene 3 increases, and the
    other genes are flat.
    """
    rng = np.random.default_rng(0)
    pseudotime = np.linspace(0, 1, N_CELLS)

    def sample_counts(shift):
        pulses = [np.exp(-0.5 * ((pseudotime + lead - 0.5) / 0.12) ** 2) for lead in (shift, -shift)]
        dynamic_means = 1 + 30 * np.c_[*pulses, 1 - pseudotime, pseudotime]
        flat_means = np.full((N_CELLS, N_FLAT_GENES), 30)
        return rng.poisson(np.c_[dynamic_means, flat_means]).astype(np.float32)

    adata = AnnData(sample_counts(0), layers={"spliced": sample_counts(0), "unspliced": sample_counts(0.1)})
    adata.var_names = ["$leads_{", "lags", "early", "late", *(f"flat{i}" for i in range(N_FLAT_GENES))]
    summary = {
        "leading": np.ones(4, bool),
        "direction_confidence": 0.95,
        "trajectory_support": 1.0,
        "evidence": EVIDENCE,
        "params": {"spliced": ["spliced"], "unspliced": list(unspliced_layers)},
    }
    samples = np.tile(pseudotime[:, None], 4).astype(np.float32)
    write_result(adata, "pseudotime", samples, summary, start=(1 - pseudotime) ** 4)
    return adata


def get_figure_text(axes):
    figure = axes[0].figure
    figure.canvas.draw()
    return " ".join(text.get_text() for text in figure.findobj(Text))


def test_direction_plot_shows_evidence_root_probability_and_genes():
    axes = pseudodiff.pl.direction(create_adata_with_result(), n_genes=1, show=False)
    evidence_panel, supporting_panel, root_panel, opposing_panel = axes
    assert [bar.get_width() for bar in evidence_panel.patches] == list(EVIDENCE.values())
    assert supporting_panel.get_title().startswith("$leads_{: supports")
    assert "\nunspliced first" in supporting_panel.get_title()
    assert opposing_panel.get_title().startswith("lags: opposes")
    assert "\nspliced first" in opposing_panel.get_title()
    for panel, expected_shift in ((supporting_panel, -0.1), (opposing_panel, 0.1)):
        peak_times = {line.get_label(): line.get_xdata()[line.get_ydata().argmax()] for line in panel.lines}
        assert peak_times["unspliced"] - peak_times["spliced"] == pytest.approx(expected_shift, abs=0.04)
    pseudotime, root_probability = root_panel.collections[0].get_offsets().T
    np.testing.assert_allclose(root_probability, (1 - pseudotime) ** 4, atol=1e-5)
    assert "unspliced" in get_figure_text(axes)


def test_direction_plot_shows_root_probability_on_embedding():
    adata = create_adata_with_result()
    adata.obsm["X_umap"] = np.c_[np.arange(N_CELLS), np.ones(N_CELLS)]
    _, root_panel = pseudodiff.pl.direction(adata, n_genes=0, show=False)
    points = root_panel.collections[0]
    earliest_point_index = points.get_offsets()[:, 0].argmin()
    assert root_panel.get_xlabel() == "UMAP 1"
    assert points.get_facecolors()[:, 1].argmin() == earliest_point_index  # green falls as the probability rises


def test_direction_plot_without_unspliced_counts_shows_monotonic_genes():
    axes = pseudodiff.pl.direction(create_adata_with_result(unspliced_layers=()), n_genes=2, show=False)
    assert [axes[i].get_title() for i in (1, 2, 4, 5)] == ["early: decreasing", "", "late: increasing", ""]
    assert "spliced" not in get_figure_text(axes)


def test_direction_plot_shows_placeholder_for_missing_results():
    adata = create_adata_with_result()
    assert "need 10 cells" in get_figure_text(pseudodiff.pl.direction(adata[:3], n_genes=1, show=False))
    del adata.obs["pseudotime_start"]
    del adata.uns["pseudotime"]["evidence"]
    figure_text = get_figure_text(pseudodiff.pl.direction(adata, n_genes=1, show=False))
    assert figure_text.count("Not stored with this run") == 2


def test_direction_plot_rejects_unknown_basis():
    with pytest.raises(pseudodiff.InputError, match="No embedding 'tsne'"):
        pseudodiff.pl.direction(create_adata_with_result(), basis="tsne")
