"""Error rates, power and runtime of the contrasts between conditions, on cells randomly assigned to replicates.

python benchmarks/contrasts.py DATA_DIRECTORY [--parts abundance null effects rerun condition_key peers speed]

Pseudotime is inferred once per data set, and the assignment is repeated many times. In `rerun`, pseudotime and lineages
are inferred again after the assignment, so that the simulated effects can bias them. `peers` compares with baseline
methods, and requires `pydeseq2` and `tradeSeq-python`.
"""

import argparse
import itertools
import logging
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad
from common import describe_environment, measure_cpu_time, print_frame
from scipy.sparse import csr_matrix

import pseudodiff

FDR_THRESHOLD = 0.05
# Between-replicate standard deviations, on the log scale.
GENE_SD = 0.12
COMPOSITION_SD = 0.2
SIZE_SD = 0.3
N_TARGET_GENES = 20
MIN_TARGET_EXPRESSION = 1.0  # mean count in the last third of pseudotime
ONSET_TOLERANCE = 0.15
GROUP_SIZES = (2, 3, 4)  # replicates per condition
CONTRASTS = ("abundance", "fates", "genes")
EFFECTS_BY_CONTRAST = {"abundance": ("stage", "lineage"), "fates": ("lineage",), "genes": ("genes",)}


@dataclass
class Dataset:
    """Cells with inferred pseudotime, and the `obs` columns `group`, `is_enriched`, `is_late` and `is_depleted`."""

    adata: AnnData
    pseudotime_options: dict
    composition_sd: float = COMPOSITION_SD

    def infer_trajectory(self, adata: AnnData, condition_key: str | None = None) -> None:
        pseudodiff.tl.pseudotime(adata, condition_key=condition_key, **self.pseudotime_options)
        pseudodiff.tl.lineages(adata, "group")

    def annotate_effects(self, is_enriched: pd.Series, is_late: pd.Series, depleted_lineage: str) -> None:
        """Mark the cells that each simulated effect applies to."""
        obs = self.adata.obs
        obs["is_enriched"] = is_enriched
        obs["is_late"] = is_late
        obs["is_depleted"] = obs["group"] == depleted_lineage
        self.adata.uns["depleted_lineage"] = depleted_lineage
        if "spliced" in self.adata.layers:
            self.adata.X = None


def simulate_dataset() -> Dataset:
    prior = pseudodiff.Prior.clean(branching=1.0, max_lineages=3, nuisance=1.0, cell_cycle=1.0, piles=1.0)
    adata = pseudodiff.datasets.simulated(2400, 500, rng=0, prior=prior)
    obs = adata.obs
    true_pseudotime = obs["true_time"]
    is_terminal = true_pseudotime > 0.7
    progenitor_labels = np.where(true_pseudotime > 0.3, "Mid", "Root")
    obs["group"] = np.where(is_terminal, "Tip " + obs["lineage"].astype(str), progenitor_labels)
    dataset = Dataset(adata, {"root": {"group": "Root"}})
    dataset.infer_trajectory(adata)
    second_largest_lineage = obs["group"][is_terminal].value_counts().index[1]
    dataset.annotate_effects(obs["group"] == "Mid", true_pseudotime > 2 / 3, second_largest_lineage)
    return dataset


def load_pancreas(data_directory: Path) -> Dataset:
    adata = read_h5ad(data_directory / "pancreas.h5ad")
    adata.obs["group"] = adata.obs["clusters"]
    dataset = Dataset(adata, {})
    dataset.infer_trajectory(adata)
    is_enriched = adata.obs["clusters"].isin(["Ngn3 high EP", "Pre-endocrine"])
    dataset.annotate_effects(is_enriched, adata.obs["pseudotime_mean"] > 2 / 3, "Alpha")
    return dataset


def load_worm_neurons(data_directory: Path) -> Dataset:
    adata = read_h5ad(data_directory / "expression" / "worm_neuron_packer.h5ad")
    adata.obs["group"] = adata.obs["cell_type"]
    dataset = Dataset(adata, {"root": {"clusters": "300_minutes"}})
    dataset.infer_trajectory(adata)
    pseudotime = adata.obs["pseudotime_mean"]
    dataset.annotate_effects(pseudotime.between(*pseudotime.quantile([0.3, 0.6])), pseudotime > 2 / 3, "ADL")
    return dataset


def get_counts(adata: AnnData) -> csr_matrix:
    return csr_matrix(adata.layers.get("spliced", adata.X))


def assign_replicates(dataset: Dataset, n_replicates: int, rng: np.random.Generator) -> np.ndarray:
    """Replicate index [cells]. Replicates vary in size, in cell type composition and by a trend in pseudotime."""
    obs = dataset.adata.obs
    group_index = pd.factorize(obs["group"])[0]
    size_effect = rng.normal(0, SIZE_SD, n_replicates)
    group_effect = rng.normal(0, dataset.composition_sd, (group_index.max() + 1, n_replicates))
    pseudotime_slope = rng.normal(0, 2 * dataset.composition_sd, n_replicates)
    logits = size_effect + group_effect[group_index]
    logits += np.outer(obs["pseudotime_mean"].to_numpy() - 0.5, pseudotime_slope)
    return (logits + rng.gumbel(size=logits.shape)).argmax(1)


def simulate_experiment(
    dataset: Dataset, group_size: int, effect: str, rng: np.random.Generator, *, rerun: bool = False
) -> AnnData:
    """Simulate `group_size` replicates each of a control and a mutant, with gene-wise replicate effects.

    `effect` is "stage" (twofold enrichment of a stage), "lineage" (loss of a lineage), "genes" (twofold downregulation
    at late pseudotime), "arrest" (loss of the late cells) or "none".
    """
    obs = dataset.adata.obs
    n_replicates = 2 * group_size
    replicate_index = assign_replicates(dataset, n_replicates, rng)
    removal_masks = {"stage": ~obs["is_enriched"] & (rng.random(len(obs)) < 0.5), "lineage": obs["is_depleted"]}
    removal_masks["arrest"] = obs["is_late"]
    is_retained = ~((replicate_index >= group_size) & np.asarray(removal_masks.get(effect, False)))
    adata = dataset.adata[is_retained].copy()
    replicate_index = replicate_index[is_retained]
    is_mutant = replicate_index >= group_size
    adata.obs["condition"] = pd.Categorical(np.where(is_mutant, "mutant", "control"))
    adata.obs["replicate"] = pd.Categorical(replicate_index % group_size)

    is_late = adata.obs["is_late"].to_numpy()
    adata.var["is_expressed"] = np.ravel(get_counts(adata)[is_late].mean(0)) >= MIN_TARGET_EXPRESSION
    is_target = np.zeros(adata.n_vars, bool)
    if effect == "genes":
        is_target[rng.choice(np.flatnonzero(adata.var["is_expressed"]), N_TARGET_GENES, replace=False)] = True
    adata.var["is_target"] = is_target
    replicate_factors = rng.lognormal(0, GENE_SD, (n_replicates, adata.n_vars))

    def scale_counts(counts: csr_matrix) -> csr_matrix:
        counts = csr_matrix(counts)
        cell_index = np.repeat(np.arange(adata.n_obs), np.diff(counts.indptr))
        gene_index = counts.indices
        is_downregulated = (is_mutant & is_late)[cell_index] & is_target[gene_index]
        factor = replicate_factors[replicate_index[cell_index], gene_index] * np.where(is_downregulated, 0.5, 1)
        n_changed = rng.binomial(counts.data.astype(int), np.minimum(np.abs(factor - 1), 1))
        counts.data += np.sign(factor - 1) * n_changed  # molecules are removed or duplicated
        counts.eliminate_zeros()
        return counts

    if adata.X is None:
        for layer in ("spliced", "unspliced") if rerun else ("spliced",):  # the contrasts read no unspliced counts
            adata.layers[layer] = scale_counts(adata.layers[layer])
    else:
        adata.X = scale_counts(adata.X)
    return adata


def run_contrast(adata: AnnData, contrast: str) -> pd.DataFrame:
    return getattr(pseudodiff.tl, f"compare_{contrast}")(adata, "condition", sample_key="replicate")


def score_contrast(adata: AnnData, contrast: str, effect: str) -> dict[str, float]:
    """`any_discovery` and, if `effect` applies to `contrast`, the `false_discovery_proportion` and the `recall`."""
    table = run_contrast(adata, contrast)
    discoveries = table[table["q_value"] < FDR_THRESHOLD]
    scores = {"any_discovery": float(len(discoveries) > 0)}
    if effect not in EFFECTS_BY_CONTRAST[contrast]:
        return scores
    control = adata.obs[adata.obs["condition"] == "control"]
    sign = np.sign(discoveries["log_fold_change"].to_numpy())
    if contrast == "abundance":
        window_index = np.searchsorted(table["end"].iloc[:-1], control["pseudotime_mean"])
        is_affected = control["is_enriched" if effect == "stage" else "is_depleted"]
        affected_fraction = is_affected.groupby(window_index).mean().reindex(table.index)
        factor = (1 + affected_fraction if effect == "stage" else 1 - affected_fraction).to_numpy()
        true_change = (factor / np.median(factor[window_index]))[discoveries.index]  # relative to the median cell
        is_true_positive = np.where(sign > 0, true_change >= 1.1, true_change <= 1 / 1.1)
        if effect == "stage":  # localized if the majority of a significant window's cells belong to the stage
            scores["recall"] = float((is_true_positive & (affected_fraction[discoveries.index] >= 0.5)).any())
    elif contrast == "fates":  # the proportions of the other fates increase
        is_depleted = discoveries.index == adata.uns["depleted_lineage"]
        is_true_positive = sign == np.where(is_depleted, -1, 1)
        scores["recall"] = float((is_true_positive & is_depleted).any())
    else:
        is_true_positive = adata.var["is_target"][discoveries.index].to_numpy()
        true_onset = control["pseudotime_mean"].quantile(1 - control["is_late"].mean())
        has_correct_onset = np.abs(discoveries["onset"].to_numpy() - true_onset) <= ONSET_TOLERANCE
        scores["recall"] = is_true_positive.sum() / N_TARGET_GENES
        scores["onset_recall"] = (is_true_positive & has_correct_onset).sum() / N_TARGET_GENES
    return scores | {"false_discovery_proportion": (~is_true_positive).sum() / max(len(discoveries), 1)}


def run_experiments(
    datasets: dict[str, Dataset], designs: Iterable[tuple[str, int, int]], *, rerun: bool
) -> pd.DataFrame:
    """Scores with one row per experiment and contrast. A design is `(effect, group_size, n_repeats)`."""
    rows = []
    for (name, dataset), (effect, group_size, n_repeats) in itertools.product(datasets.items(), list(designs)):
        for repeat in range(n_repeats):
            rng = np.random.default_rng([repeat, group_size, *effect.encode()])
            adata = simulate_experiment(dataset, group_size, effect, rng, rerun=rerun)
            if rerun:
                dataset.infer_trajectory(adata)
            labels = {"dataset": name, "effect": effect, "group_size": group_size}
            contrasts = CONTRASTS if pseudodiff.get.fates(adata).shape[1] > 1 else ("abundance", "genes")
            for contrast in contrasts:
                rows.append(labels | {"contrast": contrast} | score_contrast(adata, contrast, effect))
    return pd.DataFrame(rows)


def benchmark_abundance(datasets: dict[str, Dataset], n_repeats: int) -> None:
    """Error rate and power of the abundance test with four replicates per condition."""
    rows = []
    for name, dataset in datasets.items():
        small_dataset = replace(dataset, adata=dataset.adata[:, :10].copy())  # the test reads no expression
        for effect, repeat in itertools.product(("none", "stage"), range(n_repeats)):
            adata = simulate_experiment(small_dataset, 4, effect, np.random.default_rng([repeat, *effect.encode()]))
            labels = {"dataset": name, "effect": effect, "group_size": 4, "contrast": "abundance"}
            rows.append(labels | score_contrast(adata, "abundance", effect))
    print_scores(pd.DataFrame(rows))


def print_scores(scores: pd.DataFrame) -> None:
    is_null = scores["effect"] == "none"
    metrics = {}  # label -> (row mask, column)
    for contrast in CONTRASTS:
        is_contrast = scores["contrast"] == contrast
        has_effect = scores["effect"].isin(EFFECTS_BY_CONTRAST[contrast])
        metrics[f"{contrast}: any discovery, no effect"] = is_contrast & is_null, "any_discovery"
        metrics[f"{contrast}: any discovery, unrelated effect"] = is_contrast & ~is_null & ~has_effect, "any_discovery"
        metrics[f"{contrast}: false discovery rate"] = is_contrast & has_effect, "false_discovery_proportion"
    has_four_replicates = scores["group_size"] == 4
    for contrast, subject in zip(CONTRASTS, ("enriched stage", "depleted lineage", "downregulated genes"), strict=True):
        metrics[f"4 vs 4: recall of {subject}"] = has_four_replicates & (scores["contrast"] == contrast), "recall"
    metrics["4 vs 4: recall with correct onset"] = has_four_replicates, "onset_recall"
    table = {}
    for label, (row_mask, column) in metrics.items():
        values = scores[row_mask].set_index("dataset").reindex(columns=[column])[column].dropna()
        if len(values):
            table[label] = {**values.groupby("dataset", sort=False).mean(), "all": values.mean(), "n": str(len(values))}
    print_frame(pd.DataFrame.from_dict(table, orient="index"))


def benchmark_condition_key(datasets: dict[str, Dataset], n_repeats: int) -> None:
    """Print the fraction of 4 vs 4 experiments with a discovery, with and without `condition_key`."""
    rows = []
    for (name, dataset), effect, repeat in itertools.product(
        datasets.items(), ("none", "arrest", "lineage"), range(n_repeats)
    ):
        adata = simulate_experiment(dataset, 4, effect, np.random.default_rng(repeat), rerun=True)
        for condition_key in (None, "condition"):
            dataset.infer_trajectory(adata, condition_key)
            if effect == "lineage":
                is_found = pseudodiff.get.fates(adata).shape[1] > 1 and score_contrast(adata, "fates", effect)["recall"]
            else:
                is_significant = run_contrast(adata, "abundance")["q_value"] < FDR_THRESHOLD
                is_found = is_significant.iloc[-1] if effect == "arrest" else is_significant.any()
            rows.append(
                {"dataset": name, "effect": effect, "condition_key": str(condition_key), "found": float(is_found)}
            )
    print_frame(pd.DataFrame(rows).pivot_table("found", ["effect", "dataset"], "condition_key"))


def run_deseq2(adata: AnnData) -> pd.DataFrame:
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    replicate_cells = adata.obs.groupby(["condition", "replicate"], observed=True).indices
    counts = get_counts(adata)
    sums = [np.ravel(counts[cell_indices].sum(0)) for cell_indices in replicate_cells.values()]
    pseudobulk = pd.DataFrame(sums, columns=adata.var_names)
    pseudobulk = pseudobulk.loc[:, pseudobulk.sum() >= 10].astype(int).rename(index=str)
    metadata = pd.DataFrame({"condition": [condition for condition, _ in replicate_cells]}).rename(index=str)
    fit = DeseqDataSet(counts=pseudobulk, metadata=metadata, design="~condition", quiet=True, n_cpus=1)
    fit.deseq2()
    statistics = DeseqStats(fit, contrast=["condition", "mutant", "control"], quiet=True, n_cpus=1)
    statistics.summary()
    return statistics.results_df


def run_tradeseq(adata: AnnData, gene_indices: np.ndarray) -> pd.Series:
    """P-values on pseudodiff's pseudotime with one lineage: the fastest setting, and the best for a global change."""
    from tradeseq import condition_test, fit_gam

    counts = get_counts(adata)
    layers = {"counts": counts[:, gene_indices].toarray()}
    subset = AnnData(obs=adata.obs[["condition"]], var=adata.var.iloc[gene_indices, :0], layers=layers)
    subset.obsm["pseudotime"] = adata.obs[["pseudotime_mean"]].to_numpy()
    subset.obsm["cell_weights"] = np.ones((len(subset), 1))
    fit_gam(subset, conditions_key="condition", offset=np.log(np.ravel(counts.sum(1))), verbose=False)
    return condition_test(subset)["pvalue"]


def compute_recall_at_fdr(p_values: pd.Series, is_target: pd.Series) -> float:
    """Recall of the longest top-ranked gene list whose false discovery proportion is at most `FDR_THRESHOLD`."""
    shuffled = p_values.reindex(is_target.index).fillna(1).sample(frac=1, random_state=0)  # breaks ties at random
    n_true_positives = is_target[shuffled.sort_values(kind="stable").index].cumsum().to_numpy()
    false_discovery_proportion = 1 - n_true_positives / np.arange(1, len(n_true_positives) + 1)
    return n_true_positives[false_discovery_proportion <= FDR_THRESHOLD].max(initial=0) / is_target.sum()


def benchmark_baselines(datasets: dict[str, Dataset], n_repeats: int, panel_size: int) -> None:
    """tradeSeq fits a panel of the target genes and other expressed genes. Its runtime is extrapolated to all genes."""
    rows = []
    for (name, dataset), repeat in itertools.product(datasets.items(), range(n_repeats)):
        rng = np.random.default_rng(repeat)
        adata = simulate_experiment(dataset, 4, "genes", rng)
        is_target = adata.var["is_target"]
        null_genes = rng.permutation(np.flatnonzero(adata.var["is_expressed"] & ~is_target))
        panel = np.sort(np.r_[np.flatnonzero(is_target), null_genes[: panel_size - N_TARGET_GENES]])
        table, pseudodiff_seconds = measure_cpu_time(run_contrast, adata, "genes")
        deseq2_table, deseq2_seconds = measure_cpu_time(run_deseq2, adata)
        tradeseq_p_values, tradeseq_seconds = measure_cpu_time(run_tradeseq, adata, panel)
        ranking = pd.Series(np.linspace(0, 1, len(table)), table.index)
        deseq2_recall = max(compute_recall_at_fdr(deseq2_table[column], is_target) for column in ("pvalue", "padj"))
        rows.append(
            {
                "dataset": name,
                "all genes: pseudodiff": compute_recall_at_fdr(ranking, is_target),
                "all genes: PyDESeq2": deseq2_recall,
                "panel: pseudodiff": compute_recall_at_fdr(table["p_value"], is_target.iloc[panel]),
                "panel: tradeSeq": compute_recall_at_fdr(tradeseq_p_values, is_target.iloc[panel]),
                "CPU s: pseudodiff": pseudodiff_seconds,
                "CPU s: PyDESeq2": deseq2_seconds,
                "CPU s: tradeSeq, panel": tradeseq_seconds,
                "CPU s: tradeSeq, extrapolated": tradeseq_seconds / len(panel) * table["p_value"].notna().sum(),
            }
        )
    print_frame(pd.DataFrame(rows).groupby("dataset", sort=False).mean().T, float_format=".2f")


def benchmark_runtime(dataset: Dataset, n_cells: int) -> None:
    """Runtime on `dataset`, and on `n_cells` of its cells sampled with replacement."""
    original = simulate_experiment(dataset, 4, "none", np.random.default_rng(0))
    original.obsp.clear()  # the size of a graph is quadratic in the number of duplicates
    upsampled = original[np.random.default_rng(0).integers(original.n_obs, size=n_cells)].copy()
    upsampled.obs_names = np.arange(n_cells).astype(str)
    upsampled.uns["pseudotime"]["params"]["n_cells"] = n_cells
    rows = {}
    for adata, contrast in itertools.product((original, upsampled), CONTRASTS):
        start = time.perf_counter()
        cpu_seconds = measure_cpu_time(run_contrast, adata, contrast)[1]
        wall_seconds = time.perf_counter() - start
        rows[f"{contrast}, {adata.n_obs:,} cells"] = {"seconds": wall_seconds, "CPU seconds": cpu_seconds}
    print_frame(pd.DataFrame(rows).T, float_format=".2f")


def main() -> None:
    parts = ("abundance", "null", "effects", "rerun", "condition_key", "peers", "speed")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="with pancreas.h5ad and expression/worm_neuron_packer.h5ad")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--nulls", type=int, default=34, help="null experiments per data set and design")
    parser.add_argument("--repeats", type=int, default=2, help="multiplier of the number of non-null experiments")
    parser.add_argument("--composition", type=float, default=COMPOSITION_SD, help="SD of a cell type's log proportion")
    parser.add_argument("--panel", type=int, default=120, help="number of genes that tradeSeq fits")
    parser.add_argument("--cells", type=int, default=300_000, help="number of cells in the runtime benchmark")
    options = parser.parse_args()
    logging.getLogger("pseudodiff").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    print(describe_environment(), end="\n\n")
    datasets = {
        "simulated": simulate_dataset(),
        "pancreas": load_pancreas(options.data_directory),
        "worm": load_worm_neurons(options.data_directory),
    }
    for dataset in datasets.values():
        dataset.composition_sd = options.composition
    effects = ("stage", "lineage", "genes")
    n_repeats = options.repeats
    if "abundance" in options.parts:
        benchmark_abundance(datasets, 50 * n_repeats)
    if "null" in options.parts:
        designs = [("none", size, options.nulls) for size in GROUP_SIZES]
        print_scores(run_experiments(datasets, designs, rerun=False))
    if "effects" in options.parts:
        designs = [(effect, size, n_repeats * (5 if size == 4 else 1)) for effect in effects for size in GROUP_SIZES]
        print_scores(run_experiments(datasets, designs, rerun=False))
    if "rerun" in options.parts:
        designs = [(effect, 4, n_repeats) for effect in ("none", *effects)]
        print_scores(run_experiments(datasets, designs, rerun=True))
    if "condition_key" in options.parts:
        benchmark_condition_key(datasets, n_repeats)
    if "peers" in options.parts:
        benchmark_baselines(datasets, (n_repeats + 1) // 2, options.panel)
    if "speed" in options.parts:
        benchmark_runtime(datasets["pancreas"], options.cells)


if __name__ == "__main__":
    main()
