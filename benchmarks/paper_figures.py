"""Reproduce the paper's three figures, and print the statistics that docs/paper.md reports with them.

pip install --no-deps pyslingshot==0.2.0 pcurvepy2==0.2.1
python benchmarks/paper_figures.py DATA
"""

from pathlib import Path
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from common import create_parser, describe_environment, load_dataset, print_table
from gene_truth import simulate_held_out_genes
from PIL import Image
from pyslingshot import Slingshot
from pyslingshot.util import mahalanobis
from scipy.signal import find_peaks
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff._models.gene.sampling import sample_gene
from pseudodiff._models.model import load_model
from pseudodiff.simulation.single_gene import GeneSimulation

IMAGE_DIRECTORY = Path(__file__).resolve().parents[1] / "docs" / "images"
ROOT_CLUSTER = "Ductal"
LOOP_GENE = "Rbfox3"
INDUCED_GENE = "Cpe"
KINETIC_CLASSES = ("induction", "repression", "one burst", "two bursts")


def save_figure(figure: plt.Figure, path: Path) -> None:
    """Save `figure` as a PNG with a 256-color palette, and close it."""
    figure.savefig(path, dpi=100)
    plt.close(figure)
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def classify_kinetics(gene: GeneSimulation) -> str | None:
    """Return the entry of `KINETIC_CLASSES` that describes the gene's true unspliced curve, if any."""
    unspliced = gene.curve[:, 1] / gene.curve[:, 1].max()
    n_bursts = len(find_peaks(np.pad(unspliced, (0, 1)), prominence=0.4)[0])
    if unspliced[0] > 0.5:
        return "repression" if n_bursts == 0 and unspliced[-1] < 0.2 else None
    if n_bursts == 1:
        return "induction" if unspliced[-1] > 0.7 else "one burst"
    return "two bursts" if n_bursts == 2 else None


def draw_true_curve(ax: plt.Axes, curve: np.ndarray) -> None:
    """Draw `curve` [grid, 2] with an arrowhead at its end."""
    ax.plot(*curve.T, color="red", linewidth=1)
    distance_to_end = np.linalg.norm((curve - curve[-1]) / np.ptp(curve, axis=0), axis=1)
    arrow_tail = curve[distance_to_end > 0.05][-1]
    ax.annotate("", curve[-1], arrow_tail, arrowprops={"arrowstyle": "-|>", "color": "red", "shrinkB": 0})


def plot_figure_1(path: Path) -> None:
    """Plot the first held-out gene of each kinetic class. Genes are not selected by the model's accuracy."""
    genes = simulate_held_out_genes(200, 800, seed=1)
    network = load_model(None, "gene").network
    figure = plt.figure(figsize=(10, 5.2), layout="constrained")
    for subfigure, kinetic_class in zip(figure.subfigures(2, 2).flat, KINETIC_CLASSES, strict=True):
        gene = next(gene for gene in genes if classify_kinetics(gene) == kinetic_class)
        mean = sample_gene(network, gene.values, n_samples=100, seed=0).samples.mean(1)
        correlation = spearmanr(mean, gene.pseudotime)[0]
        axes = subfigure.subplots(1, 2, sharex=True, sharey=True)
        titles = (f"{kinetic_class}: ground truth", f"predicted, Spearman {correlation:.2f}")
        for ax, pseudotime, title in zip(axes, (gene.pseudotime, mean), titles, strict=True):
            markers = ax.scatter(*gene.values.T, c=pseudotime, s=6, vmin=0, vmax=1, linewidths=0)
            ax.set_title(title, fontsize="medium")
            ax.set(xlabel="spliced", xticks=[], yticks=[])
        axes[0].set_ylabel("unspliced")
        draw_true_curve(axes[0], gene.curve)
        subfigure.colorbar(markers, ax=axes, label="pseudotime", ticks=[0, 1], shrink=0.8)
    save_figure(figure, path)


def plot_figure_2(adata: AnnData, path: Path) -> None:
    ax = pseudodiff.pl.phase_uncertainty(adata, LOOP_GENE, per_gene=True, zoom=True, show=False)
    save_figure(ax.figure.figure, path)


def run_slingshot(adata: AnnData) -> Slingshot:
    """Fit Slingshot on the UMAP, given the cell types and the root cluster."""
    clusters = adata.obs["clusters"].cat
    one_hot = np.eye(len(clusters.categories))[clusters.codes]
    slingshot = Slingshot(adata.obsm["X_umap"], one_hot, start_node=clusters.categories.get_loc(ROOT_CLUSTER))
    # pyslingshot uses a 1 x 1 array as a scalar, which is an error in current NumPy.
    with patch("pyslingshot.slingshot.mahalanobis", lambda *args: mahalanobis(*args).item()):
        slingshot.fit(num_epochs=3)
    return slingshot


def plot_figure_3(adata: AnnData, slingshot: Slingshot, path: Path) -> None:
    figure, (umap_ax, cluster_ax, pseudotime_ax) = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
    clusters = adata.obs["clusters"]
    palette = dict(zip(clusters.cat.categories, plt.colormaps["tab10"].colors, strict=False))
    umap_ax.scatter(*adata.obsm["X_umap"].T, c=[palette[name] for name in clusters], s=5, linewidths=0)
    for curve in slingshot.curves:
        umap_ax.plot(*curve.points_interp[curve.order].T, color="black", linewidth=1.3)
    umap_ax.set_title("Slingshot's lineages")
    umap_ax.set_axis_off()
    options = {"per_gene": True, "show": False}
    pseudodiff.pl.phase_uncertainty(adata, INDUCED_GENE, color="clusters", palette=palette, ax=cluster_ax, **options)
    pseudodiff.pl.phase_uncertainty(adata, INDUCED_GENE, ax=pseudotime_ax, **options)
    save_figure(figure, path)


def print_correlations(adata: AnnData, slingshot: Slingshot) -> None:
    clusters = adata.obs["clusters"].cat
    joint_pseudotime = adata.obs["pseudotime_mean"].rename("joint model")
    pseudotimes = pd.concat([joint_pseudotime, pseudodiff.get.gene_pseudotime(adata)], axis=1)
    rows = []
    for lineage, curve in zip(slingshot.lineages, slingshot.curves, strict=True):
        cell_mask = np.isin(clusters.codes, lineage.clusters)
        slingshot_pseudotime = curve.pseudotimes_interp[cell_mask]
        correlations = [spearmanr(pseudotimes[name][cell_mask], slingshot_pseudotime)[0] for name in pseudotimes]
        rows.append([", ".join(clusters.categories[lineage.clusters]), cell_mask.sum(), *correlations])
    print_table(["Slingshot's lineage", "Cells", *pseudotimes], rows, float_format=".2f")


def print_beta_alpha_precedence(adata: AnnData) -> None:
    mean, low, high = (
        pseudodiff.tl.group_order(adata, "clusters", stat=stat).loc["Beta", "Alpha"] for stat in ("mean", "low", "high")
    )
    print(f"P(a beta cell precedes an alpha cell) = {mean:.2f}, 95% interval {low:.2f} to {high:.2f}")
    for gene, pseudotime in pseudodiff.get.gene_pseudotime(adata).items():
        beta = pseudotime[adata.obs["clusters"] == "Beta"].to_numpy()
        alpha = pseudotime[adata.obs["clusters"] == "Alpha"].to_numpy()
        print(f"  by the mean gene pseudotime of {gene}: {np.mean(beta[:, None] < alpha):.2f}")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--out", dest="output_directory", type=Path, default=IMAGE_DIRECTORY)
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    plot_figure_1(output_directory / "paper_figure_1.png")

    adata = load_dataset(arguments.data_directory, "pancreas")
    pseudodiff.tl.gene_pseudotime(adata, [LOOP_GENE, INDUCED_GENE])
    plot_figure_2(adata, output_directory / "paper_figure_2.png")
    slingshot = run_slingshot(adata)
    plot_figure_3(adata, slingshot, output_directory / "paper_figure_3.png")

    pseudodiff.tl.pseudotime(adata)
    print_correlations(adata, slingshot)
    print_beta_alpha_precedence(adata)
    print(describe_environment("pyslingshot"))


if __name__ == "__main__":
    main()
