"""A typical call of every public function that takes data, and its run time in a `measurement.Worker`."""

import io
import math
import sys
import tempfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import matplotlib.pyplot as plt
from anndata import AnnData, read_h5ad, read_zarr
from common import LAYERS
from large_inputs import ensure_annotations_file, ensure_counts_file
from measurement import Worker, measure_seconds

import pseudodiff
from pseudodiff import get, pl, tl

GENES = ["gene_0", "gene_1"]
DESIGN = {"groupby": "condition", "sample_key": "sample"}
N_WARM_UP_CELLS = 300
PSEUDOTIME_CALL = "tl.pseudotime"


def wrap_plot(plot: Callable, *args, **options) -> Callable[[AnnData], None]:
    """Return a function that calls `plot` and renders the figure, so that its run time includes rendering."""

    def render_plot(adata: AnnData) -> None:
        plot(adata, *args, **options, show=False)
        plt.savefig(io.BytesIO(), format="png")
        plt.close("all")

    return render_plot


def write_report(adata: AnnData) -> None:
    with tempfile.TemporaryDirectory() as directory:
        pseudodiff.report(adata, Path(directory) / "report.html", groupby="clusters")


def map_onto_self(adata: AnnData) -> None:
    query = AnnData(var=adata.var, layers={name: adata.layers[name] for name in LAYERS})
    tl.ingest(query, adata)


def remove_neighbor_graph(adata: AnnData) -> AnnData:
    return AnnData(obs=adata.obs, var=adata.var, layers=adata.layers, obsm=adata.obsm, uns=adata.uns)


# The slowest calls are last, because a timeout kills the worker and discards its loaded data.
CALLS = {
    PSEUDOTIME_CALL: tl.pseudotime,
    "tl.group_order": partial(tl.group_order, groupby="clusters"),
    "tl.compare": partial(tl.compare, **DESIGN),
    "tl.rank_genes": tl.rank_genes,
    "tl.transition_matrix": tl.transition_matrix,
    "pl.embedding": wrap_plot(pl.embedding),
    "pl.phase_uncertainty": wrap_plot(pl.phase_uncertainty, GENES),
    "pl.gene_trends": wrap_plot(pl.gene_trends, GENES),
    "get.gene_trends": partial(get.gene_trends, genes=GENES),
    "pl.heatmap": wrap_plot(pl.heatmap),
    "pl.group_order": wrap_plot(pl.group_order, "clusters"),
    "train, 2 steps": lambda adata: pseudodiff.train(adata, steps=2),
    "tl.gene_pseudotime, 2 genes": partial(tl.gene_pseudotime, genes=GENES),
    "get.gene_pseudotime": get.gene_pseudotime,
    "tl.lineages": partial(tl.lineages, groupby="clusters"),
    "get.fates": get.fates,
    "get.tree": get.tree,
    "pl.tree": wrap_plot(pl.tree),
    "tl.driver_genes": lambda adata: tl.driver_genes(adata, get.fates(adata).columns[0]),
    "tl.compare_abundance": partial(tl.compare_abundance, **DESIGN),
    "tl.compare_fates": partial(tl.compare_fates, **DESIGN),
    "tl.compare_genes": partial(tl.compare_genes, **DESIGN),
    "pl.compare": wrap_plot(pl.compare, **DESIGN),
    "pl.direction": wrap_plot(pl.direction),
    "report": write_report,
    "tl.ingest": map_onto_self,
    "tl.lineages, no groups": tl.lineages,
    "tl.to_cellrank": partial(tl.to_cellrank, overwrite=True),
    "tl.velocity": tl.velocity,
    "datasets.simulated, 300 genes": lambda adata: pseudodiff.datasets.simulated(adata.n_obs, 300),
    "tl.transition_matrix, no stored graph": lambda adata: tl.transition_matrix(remove_neighbor_graph(adata)),
    "pp.recipe": lambda adata: pseudodiff.pp.recipe(adata, copy=True),
}
PREREQUISITES = {
    "get.gene_pseudotime": "tl.gene_pseudotime, 2 genes",
    "get.fates": "tl.lineages",
    "get.tree": "tl.lineages",
    "pl.tree": "tl.lineages",
    "tl.driver_genes": "tl.lineages",
    "tl.compare_fates": "tl.lineages",
    "tl.to_cellrank": "tl.lineages",
}


@lru_cache(maxsize=2)  # the warm-up input and the current input
def load_input(cache_directory: Path, n_cells: int) -> AnnData:
    adata = read_zarr(ensure_counts_file(cache_directory, n_cells))
    annotations = read_h5ad(ensure_annotations_file(cache_directory, n_cells))
    adata.X = adata.layers["spliced"]  # required by CellRank
    adata.obs = annotations.obs
    adata.obsm = annotations.obsm
    adata.obsp = annotations.obsp
    return adata


def prepare_call(name: str, cache_directory: Path, n_cells: int) -> None:
    """Load the input, and run the call on a small input to trigger imports and compilation."""
    plt.switch_backend("agg")
    warm_up_input = load_input(cache_directory, N_WARM_UP_CELLS)
    measured_input = load_input(cache_directory, n_cells)
    for adata in [warm_up_input] if name == PSEUDOTIME_CALL else [warm_up_input, measured_input]:
        if "pseudotime" not in adata.uns:
            tl.pseudotime(adata)
    CALLS[name](warm_up_input)


def measure_call(name: str, cache_directory: Path, n_cells: int) -> float:
    return measure_seconds(CALLS[name], load_input(cache_directory, n_cells))


def measure_calls(
    names: list[str], cache_directory: Path, cell_counts: list[int], timeout: float
) -> dict[tuple[str, int], float]:
    """Return the wall time in seconds by (name, n_cells).

    It is infinite if the call timed out at that or a smaller size, and NaN if it failed or lacks its prerequisite.
    """
    required_names = {*names, *map(PREREQUISITES.get, names)}
    ordered_names = [name for name in CALLS if name in required_names]
    durations: dict[tuple[str, int], float] = {}
    names_over_timeout = set()
    with Worker() as worker:
        for n_cells in sorted(cell_counts):
            for name in ordered_names:
                if name in names_over_timeout:
                    duration = math.inf
                elif name in PREREQUISITES and not math.isfinite(durations[PREREQUISITES[name], n_cells]):
                    duration = math.nan
                else:
                    duration = _measure_in_worker(worker, name, cache_directory, n_cells, timeout)
                    print(f"{name} on {n_cells:,} cells: {duration:.2f} s", file=sys.stderr)
                durations[name, n_cells] = duration
                if math.isinf(duration):
                    names_over_timeout.add(name)
    return durations


def _measure_in_worker(worker: Worker, name: str, cache_directory: Path, n_cells: int, timeout: float) -> float:
    call_timeout = None if name == PSEUDOTIME_CALL else timeout
    try:
        worker.call(prepare_call, name, cache_directory, n_cells)
        return worker.call(measure_call, name, cache_directory, n_cells, timeout=call_timeout)
    except Exception as error:  # for example insufficient memory, which must not abort the remaining calls
        print(f"{name} failed on {n_cells:,} cells: {error!r}", file=sys.stderr)
        worker.stop()
        return math.nan
