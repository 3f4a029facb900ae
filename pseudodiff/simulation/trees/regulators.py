"""An alternative expression model, in which each stage resets most regulators and so retains little of its past."""

import numpy as np

from pseudodiff.simulation.trees.ground_truth import GroundTruth, sample_log_uniform

N_TIME_STEPS = 50
N_NUISANCE_FACTORS = 3


def simulate_transient_expression(truth: GroundTruth, rng: np.random.Generator) -> np.ndarray:
    """New counts [cells, genes] for the cells of `truth`, driven by transient and persistent regulators."""
    n_regulators = round(sample_log_uniform(4, 30, rng))
    n_genes = round(sample_log_uniform(80, 500, rng))
    trajectories = _simulate_regulators(truth, n_regulators, rng)

    step, fraction = np.divmod(truth.pseudotime.clip(0, 0.999) * N_TIME_STEPS, 1)
    before = trajectories[step.astype(int), truth.lineage]
    after = trajectories[step.astype(int) + 1, truth.lineage]
    regulators = before + fraction[:, None] * (after - before)
    regulators[~truth.is_connected] = 1.5 * rng.normal(size=n_regulators)
    n_cells = len(regulators)
    nuisance = sample_log_uniform(0.05, 0.5, rng) * rng.normal(size=(n_cells, N_NUISANCE_FACTORS))

    shape = (n_regulators + N_NUISANCE_FACTORS, n_genes)
    loadings = rng.normal(size=shape) * (rng.random(shape) < 2 / n_regulators)
    amplitude = sample_log_uniform(0.7, 3, rng)
    rate = np.exp(amplitude * np.tanh(np.c_[regulators, nuisance] @ loadings - rng.uniform(0, 1, n_genes)))
    abundance = rng.lognormal(0, 1, n_genes)
    overdispersion = rng.lognormal(0, sample_log_uniform(0.1, 0.7, rng), rate.shape)
    rate *= abundance * overdispersion
    size_factors = rng.lognormal(0, 0.3, (n_cells, 1))
    rate *= size_factors * sample_log_uniform(1, 20, rng) / rate.mean()
    return rng.poisson(rate).astype(np.float32)


def _simulate_regulators(truth: GroundTruth, n_regulators: int, rng: np.random.Generator) -> np.ndarray:
    """Regulator activities [N_TIME_STEPS + 1, lineages, regulators].

    They relax toward a target that jumps at random times and at branch points. Across jumps, the target of a persistent
    regulator is a random walk, and that of a transient one is an AR(1) process.
    """
    n_lineages = truth.n_lineages
    transient_autocorrelation = rng.uniform(0, 0.8)
    jump_rate = sample_log_uniform(1.5, 8, rng)
    relaxation_rate = sample_log_uniform(4, 25, rng)
    is_time_course = truth.day.max() >= 0
    is_persistent = rng.random(n_regulators) < rng.uniform(0.3 if is_time_course else -0.4, 0.7)
    autocorrelation = np.where(is_persistent, 1, transient_autocorrelation)
    innovation_sd = np.where(is_persistent, 1 / np.sqrt(jump_rate), np.sqrt(1 - transient_autocorrelation**2))

    target = np.tile(rng.normal(size=n_regulators) * ~is_persistent, (n_lineages, 1))
    states = [target]
    clade_size = np.full(n_lineages, n_lineages)
    for pseudotime in np.linspace(0, 1, N_TIME_STEPS):
        is_same_path = truth.branch_time > pseudotime
        representative = is_same_path.argmax(1)  # lineages on one path use the random draws of the first of them
        has_random_jump = (rng.random(n_lineages) < jump_rate / N_TIME_STEPS)[representative]
        has_branched = is_same_path.sum(1) < clade_size
        has_jump = has_random_jump | has_branched | (pseudotime == 0)
        new_target = autocorrelation * target + innovation_sd * rng.normal(size=target.shape)[representative]
        target = np.where(has_jump[:, None], new_target, target)
        clade_size = is_same_path.sum(1)
        states.append(states[-1] + (target - states[-1]) * relaxation_rate / N_TIME_STEPS)
    return np.array(states)
