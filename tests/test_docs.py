"""Run the code of the README and the tutorials on a synthetic bifurcation with the labels of the pancreas data."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from anndata import AnnData, read_h5ad
from pandas import Categorical, DataFrame

import pseudodiff

REPOSITORY_ROOT = Path(__file__).parents[1]
DOCUMENTED_GENES = ["Rbfox3", "Gse1", "Cpe", "Neurog3", "Arx", "Gcg", "Ins2", "Fev"]
N_CELLS = 400
N_GENES = 120

run_page = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / "tutorial_figures.py"))["run_page"]


@pytest.fixture(scope="module")
def synthetic_pancreas():
    """Gaussian expression peaks along a bifurcation. Avoids the simulator, whose output changes with its prior."""
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    is_beta = rng.random(N_CELLS) < 0.5
    role = np.resize(["shared", "shared", "Alpha", "Beta", "constant"], N_GENES)
    peak_pseudotime = np.where(role == "shared", rng.uniform(-0.1, 0.9, N_GENES), rng.uniform(0.8, 1.1, N_GENES))
    lineage = np.where(is_beta, "Beta", "Alpha")
    is_expressed = (role == "shared") | (role == lineage[:, None])

    def sample_counts(phase_lead, scale):
        activation = np.exp(-0.5 * ((pseudotime[:, None] + phase_lead - peak_pseudotime) / 0.17) ** 2)
        mean_counts = scale * np.where(role == "constant", 10, 0.5 + 20 * activation * is_expressed)
        return rng.poisson(mean_counts).astype(np.float32)

    labels = np.select([pseudotime < 0.3, pseudotime < 0.7], ["Ductal", "Pre-endocrine"], lineage)
    return AnnData(
        obs=DataFrame(
            {"true_time": pseudotime, "clusters": Categorical(labels, ["Ductal", "Pre-endocrine", "Alpha", "Beta"])}
        ).rename(index=str),
        var=DataFrame(
            {"dynamic": role != "constant", "role": role},
            DOCUMENTED_GENES + [f"gene_{index}" for index in range(len(DOCUMENTED_GENES), N_GENES)],
        ),
        layers={"spliced": sample_counts(0, 1), "unspliced": sample_counts(0.08, 0.4)},
        obsm={"X_umap": np.c_[pseudotime, (pseudotime - 0.5).clip(0) * np.where(is_beta, 1, -1)]},
    )


def assert_figures_exist_and_show_data(figures):
    assert figures
    for path, figure in figures.items():
        assert path.is_file()
        red, _, blue = np.asarray(figure.convert("RGB"), int).T
        assert (abs(red - blue) > 40).sum() > 500, f"{path.name} has axes but no data"


def test_readme_example_recovers_pseudotime(synthetic_pancreas):
    variables, figures = run_page(REPOSITORY_ROOT / "README.md", synthetic_pancreas)
    obs = variables["adata"].obs
    assert obs["pseudotime_mean"].corr(obs["true_time"], method="spearman") > 0.8
    assert_figures_exist_and_show_data(figures)


def test_expression_tutorial_infers_pseudotime_from_root(synthetic_pancreas):
    variables, figures = run_page(REPOSITORY_ROOT / "docs" / "expression.md", synthetic_pancreas)
    adata = variables["adata"]
    assert "unspliced" not in adata.layers
    assert adata.obs["pseudotime_mean"].corr(adata.obs["true_time"]) > 0.8
    assert set(variables["links"]["child"]) == {"Pre-endocrine", "Alpha", "Beta"}
    assert_figures_exist_and_show_data(figures)


def test_programs_tutorial_finds_dynamic_genes_and_modules(synthetic_pancreas):
    variables, figures = run_page(REPOSITORY_ROOT / "docs" / "programs.md", synthetic_pancreas)
    for name in ("dynamic", "modules"):
        assert synthetic_pancreas.var.loc[variables[name].index, "dynamic"].mean() >= 0.9
    assert_figures_exist_and_show_data(figures)


def test_tutorial_recovers_tree_fates_and_drivers(synthetic_pancreas, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables, figures = run_page(REPOSITORY_ROOT / "docs" / "tutorial.md", synthetic_pancreas)
    order, fates, genes = (variables[name] for name in ("order", "fates", "genes"))

    assert list(order.index[:2]) == ["Ductal", "Pre-endocrine"]
    assert variables["links"].set_index("child")["parent"].to_dict() == {
        "Pre-endocrine": "Ductal",
        "Alpha": "Pre-endocrine",
        "Beta": "Pre-endocrine",
    }
    assert (synthetic_pancreas.var.loc[variables["drivers"].index[:20], "role"] == "Alpha").all()
    assert sorted(fates) == ["Alpha", "Beta"]
    committed_labels = synthetic_pancreas.obs["clusters"][lambda label: label.isin(fates.columns)]
    assert (fates.loc[committed_labels.index].idxmax(axis=1) == committed_labels.astype(str)).mean() > 0.8
    assert synthetic_pancreas.var.loc[genes.index[:20], "dynamic"].mean() >= 0.9
    assert_figures_exist_and_show_data(figures)

    saved = read_h5ad("pancreas_timed.h5ad")
    assert saved.obsm["pseudotime_samples"].shape == (synthetic_pancreas.n_obs, 100)
    assert pseudodiff.get.fates(saved).equals(fates)

    # Each terminal state has the color of its cell type.
    cell_type_colors, state_colors = (
        {
            text.get_text(): handle.get_color()
            for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
        }
        for ax in pseudodiff.pl.embedding(saved, color=["clusters", "pseudotime_terminal_states"], show=False)
        for legend in [ax.get_legend()]
    )
    plt.close()
    assert [state_colors[name] for name in fates] == [cell_type_colors[name] for name in fates]
