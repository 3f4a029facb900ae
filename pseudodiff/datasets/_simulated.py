"""Simulated data with ground-truth pseudotime."""

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy.sparse import csr_matrix

from pseudodiff._errors import InputError
from pseudodiff._memory import require_memory
from pseudodiff._options import RandomSource, resolve_seed, validate_integer
from pseudodiff.simulation import Prior, Simulation, simulate

N_STAGES = 5
MAX_CELLS = 10**8
MAX_GENES = 10**5
BYTES_PER_COUNT = 64  # the simulator holds several dense arrays at once


def simulated(
    n_obs: int = 1000, n_vars: int = 300, rng: RandomSource = 0, *, prior: Prior | None = None, unspliced: bool = True
) -> AnnData:
    """Simulate cells along a trajectory with ground-truth pseudotime. Works offline.

    Parameters
    ----------
    n_obs
        Number of cells.
    n_vars
        Number of genes.
    rng
        A seed, a NumPy generator, or `None` for a different simulation on each call.
    prior
        The simulator's settings. The default, `Prior.clean()`, is one lineage with standard kinetics.
    unspliced
        `False` omits the layers, and returns only the expression in `X`.

    Returns
    -------
    An AnnData object with raw counts in `layers["spliced"]` (also in `X`) and `layers["unspliced"]`, and

    `obs["true_time"]`
        Each cell's ground-truth pseudotime, from 0 to 1.
    `obs["lineage"]`
        Each cell's lineage, as a category: "0", "1", ... or "island" for cells in a disconnected cluster.
    `obs["clusters"]`
        "Stage 1" to "Stage 5", equal-sized groups in order of pseudotime, or "Island".
    `obs["day"]`
        Only in a time course: the collection day, from 0.
    `var["dynamic"]`
        Whether the gene's transcription depends on pseudotime.
    """
    n_obs = validate_integer("n_obs", n_obs, 2, MAX_CELLS)
    n_vars = validate_integer("n_vars", n_vars, 2, MAX_GENES)
    if not isinstance(prior, Prior | None):
        raise InputError(f"`prior` must be a pseudodiff.Prior, not {type(prior).__name__}.", parameters=["prior"])
    description = f"{n_obs:,} cells x {n_vars:,} genes"
    require_memory(n_obs * n_vars * BYTES_PER_COUNT, description, "Lower `n_obs` or `n_vars`.")
    generator = torch.Generator().manual_seed(resolve_seed(rng))
    simulation = simulate(
        prior or Prior.clean(), n_sets=1, n_cells=n_obs, n_genes=n_vars, generator=generator, unspliced=unspliced
    )
    return convert_to_anndata(simulation)


def convert_to_anndata(simulation: Simulation) -> AnnData:
    """Convert the first data set of a simulated batch."""
    n_vars = simulation.spliced.shape[2]
    obs = _build_cell_annotations(simulation)
    gene_names = [f"gene_{index}" for index in range(n_vars)]
    var = pd.DataFrame({"dynamic": simulation.is_dynamic[0].numpy()}, index=gene_names)
    spliced = csr_matrix(simulation.spliced[0].numpy())
    if simulation.unspliced is None:
        return AnnData(spliced, obs=obs, var=var)
    layers = {"spliced": spliced, "unspliced": csr_matrix(simulation.unspliced[0].numpy())}
    return AnnData(spliced.copy(), obs=obs, var=var, layers=layers)


def _build_cell_annotations(simulation: Simulation) -> pd.DataFrame:
    """Build `obs` for the first data set of a simulated batch."""
    pseudotime = simulation.pseudotime[0].numpy()  # [cells]
    lineage = simulation.lineage[0].numpy()  # [cells]
    n_obs = len(pseudotime)
    is_disconnected = lineage < 0
    pseudotime_rank = pseudotime.argsort().argsort()
    stage_number = pseudotime_rank * N_STAGES // n_obs + 1
    stage_labels = np.char.add("Stage ", stage_number.astype(str))
    obs = pd.DataFrame(
        {
            "true_time": pseudotime,
            "lineage": pd.Categorical(np.where(is_disconnected, "island", lineage.astype(str))),
            "clusters": pd.Categorical(np.where(is_disconnected, "Island", stage_labels)),
        },
        index=[f"cell_{index}" for index in range(n_obs)],
    )
    is_time_course = simulation.day[0, 0] >= 0
    if is_time_course:
        obs["day"] = simulation.day[0].numpy()
    return obs
