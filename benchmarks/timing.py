"""Power, coverage and runtime of `tl.compare_timing`, and accuracy of the patterns of `tl.compare_genes`.

python benchmarks/timing.py [--parts delay patterns speed] [--repeats 20]

Each experiment has three replicates per condition, and its pseudotime is inferred with `condition_key`. The baseline is
dynamic time warping of smoothed expression curves, as in cellAlign. It requires `dtw-python`.
"""

import argparse
import logging
import warnings

import numpy as np
import pandas as pd
from anndata import AnnData
from common import measure_cpu_time
from dtw import dtw
from scipy.sparse import csr_matrix

import pseudodiff

HOURS = np.array([0, 6, 12, 24, 36, 48])
N_REPLICATES = 3
N_GENES = 300
N_GENES_PER_PATTERN = 15
SPEED_SD = 0.05  # between replicates, on the log scale
GENE_SD = 0.12
CELL_SD_HOURS = 3
MAX_AGE_HOURS = 56
FDR_THRESHOLD = 0.05
CONFIDENCE_LEVEL = 0.9
DESIGN = {"sample_key": "replicate", "reference": "control"}


def simulate_experiment(
    rng: np.random.Generator, *, delay: float = 0, is_longitudinal: bool = True, has_patterns: bool = False
) -> AnnData:
    """Simulate a time course whose mutant takes `1 + delay` times as long. Cell numbers vary between collections."""
    collections = pd.MultiIndex.from_product([["control", "mutant"], range(N_REPLICATES), HOURS])
    collections = collections.to_frame(index=False, name=["condition", "replicate", "hours"])
    if not is_longitudinal:
        collections["replicate"] = collections.index
    obs = collections.loc[collections.index.repeat(rng.integers(20, 80, len(collections)))].reset_index(drop=True)
    replicate_index = obs.groupby(["condition", "replicate"]).ngroup().to_numpy()
    is_mutant = (obs["condition"] == "mutant").to_numpy()
    speed = rng.lognormal(0, SPEED_SD, len(collections))[replicate_index] / np.where(is_mutant, 1 + delay, 1)
    age = (obs["hours"].to_numpy() * speed + rng.normal(0, CELL_SD_HOURS, len(obs)))[:, None] / MAX_AGE_HOURS

    pattern = np.full(N_GENES, "none", object)
    if has_patterns:
        pattern[: 3 * N_GENES_PER_PATTERN] = np.repeat(["shifted", "scaled", "shape"], N_GENES_PER_PATTERN)
    center = np.where(pattern == "none", rng.uniform(-0.1, 1, N_GENES), rng.uniform(0.25, 0.6, N_GENES))
    sign = rng.choice([-1, 1], N_GENES)
    offset = (
        age - center - np.outer(is_mutant, (pattern == "shifted") * sign * rng.uniform(0.08, 0.2, N_GENES))
    ) / 0.12
    is_pulse = (rng.random(N_GENES) < 0.5) ^ np.outer(is_mutant, pattern == "shape")
    activity = np.where(is_pulse, np.exp(-0.5 * offset**2), 1 / (1 + np.exp(2 * offset * rng.choice([-1, 1], N_GENES))))
    scale = np.exp2(np.outer(is_mutant, (pattern == "scaled") * sign * rng.uniform(0.7, 1.5, N_GENES)))
    replicate_factors = rng.lognormal(0, GENE_SD, (len(collections), N_GENES))[replicate_index]
    rate = (0.3 + rng.lognormal(1.2, 0.5, N_GENES) * activity) * scale * replicate_factors
    var = pd.DataFrame({"pattern": pattern}).rename(index=str)
    adata = AnnData(csr_matrix(rng.poisson(rate), dtype="f4"), obs.rename(index=str), var)
    pseudodiff.tl.pseudotime(adata, root={"hours": 0}, condition_key="condition", n_samples=20)
    return adata


def smooth_expression(adata: AnnData, axis: np.ndarray, grid: np.ndarray, bandwidth: float) -> list[np.ndarray]:
    """Return the kernel-smoothed log expression [grid, genes] along `axis` [cells], for the control and the mutant."""
    counts = adata.X.toarray()
    expression = np.log1p(counts / counts.sum(1, keepdims=True) * counts.sum(1).mean())
    kernel = np.exp(-0.5 * ((grid[:, None] - axis) / bandwidth) ** 2)
    kernels = [kernel * (adata.obs["condition"] == name).to_numpy() for name in ("control", "mutant")]
    return [weights @ expression / weights.sum(1, keepdims=True) for weights in kernels]


def estimate_delay_by_dtw(adata: AnnData, reference_times: np.ndarray) -> np.ndarray:
    """Align the mutant's curves to the control's with an open end, and interpolate the delay at `reference_times`."""
    grid = np.linspace(0, HOURS[-1], 200)
    control, mutant = smooth_expression(adata, adata.obs["hours"].to_numpy(), grid, bandwidth=5)
    path = dtw(mutant, control, open_end=True)
    arrival_times = pd.Series(grid[path.index1]).groupby(grid[path.index2]).mean()
    return np.interp(reference_times, arrival_times.index, arrival_times) - reference_times


def classify_genes_by_dtw(adata: AnnData) -> pd.Series:
    """Call a gene shifted if warping its curve leaves a smaller distance than scaling it does."""
    curves = smooth_expression(adata, adata.obs["pseudotime_mean"].to_numpy(), np.linspace(0, 1, 200), bandwidth=0.05)
    patterns = []
    for control, mutant in np.expm1(curves).transpose(2, 0, 1):
        scaled_distance = np.abs(mutant - control * mutant.sum() / control.sum()).mean()
        patterns.append("shifted" if dtw(mutant, control).normalizedDistance < scaled_distance else "scaled")
    return pd.Series(patterns, adata.var_names)


def score_delay(seed: int, delay: float, *, is_longitudinal: bool) -> dict[str, float]:
    adata = simulate_experiment(np.random.default_rng(seed), delay=delay, is_longitudinal=is_longitudinal)
    options = {"time_key": "hours", "level": CONFIDENCE_LEVEL, **DESIGN}
    table, seconds = measure_cpu_time(pseudodiff.tl.compare_timing, adata, "condition", **options)
    table = table.dropna(subset="delay")
    true_delay = delay * table["reference_time"]
    dtw_delay, dtw_seconds = measure_cpu_time(estimate_delay_by_dtw, adata, table["reference_time"].to_numpy())
    return {
        "any discovery": (table["q_value"] < FDR_THRESHOLD).any(),
        "coverage": true_delay.between(table["delay_low"], table["delay_high"]).mean(),
        "error (hours)": (table["delay"] - true_delay).abs().mean(),
        "DTW error (hours)": (dtw_delay - true_delay).abs().mean(),
        "CPU seconds": seconds,
        "DTW CPU seconds": dtw_seconds,
    }


def score_patterns(seed: int) -> dict[str, float]:
    adata = simulate_experiment(np.random.default_rng(seed), has_patterns=True)
    table, seconds = measure_cpu_time(pseudodiff.tl.compare_genes, adata, "condition", **DESIGN)
    dtw_patterns, dtw_seconds = measure_cpu_time(classify_genes_by_dtw, adata)
    truth = adata.var["pattern"][adata.var["pattern"] != "none"]
    accuracy = (table["pattern"][truth.index].astype(str) == truth).groupby(truth).mean()
    dtw_accuracy = (dtw_patterns[truth.index] == truth).groupby(truth).mean().drop("shape").add_prefix("DTW ")
    return {**accuracy, **dtw_accuracy, "CPU seconds": seconds, "DTW CPU seconds": dtw_seconds}


def benchmark_runtime(n_cells: int) -> None:
    adata = simulate_experiment(np.random.default_rng(0))
    adata = adata[np.random.default_rng(0).integers(adata.n_obs, size=n_cells), :20].copy()
    adata.obs_names = np.arange(n_cells).astype(str)
    adata.uns["pseudotime"]["params"]["n_cells"] = n_cells
    print(f"real_time: {measure_cpu_time(pseudodiff.tl.real_time, adata, 'hours')[1]:.2f} CPU seconds")
    for tool in (pseudodiff.tl.compare_timing, pseudodiff.tl.compare, pseudodiff.tl.compare_abundance):
        seconds = measure_cpu_time(tool, adata, "condition", time_key="hours", **DESIGN)[1]
        print(f"{tool.__name__}: {seconds:.2f} CPU seconds")


def main() -> None:
    parts = ("delay", "patterns", "speed")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=20, help="experiments per design")
    parser.add_argument("--cells", type=int, default=300_000, help="number of cells in the runtime benchmark")
    options = parser.parse_args()
    logging.getLogger("pseudodiff").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Observation names are not unique")
    seeds = range(options.repeats)
    if "delay" in options.parts:
        scores = {
            (design, delay): pd.DataFrame(score_delay(seed, delay, is_longitudinal=is_longitudinal) for seed in seeds)
            for design, is_longitudinal in (("longitudinal", True), ("one time point", False))
            for delay in (0, 0.25)
        }
        print(pd.DataFrame({name: table.mean() for name, table in scores.items()}).round(3).to_string())
    if "patterns" in options.parts:
        print(pd.DataFrame(map(score_patterns, seeds)).mean().round(3).to_string())
    if "speed" in options.parts:
        benchmark_runtime(options.cells)


if __name__ == "__main__":
    main()
