"""Data sets larger than the context set: results must not depend on the storage format, chunking or Dask workers."""

import os

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from anndata.experimental import read_elem_lazy, read_lazy
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff import InputError
from pseudodiff._io.writers import write_anndata
from pseudodiff._preprocessing.graph import build_knn_graph
from pseudodiff.cli.main import main

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")
N_CELLS = 9000
LAYER_NAMES = ("spliced", "unspliced")
INFERENCE_OPTIONS = {"n_samples": 6, "mask_obs": "is_selected", "batch_key": "batch"}


def infer_samples(adata, **options):
    pseudodiff.tl.pseudotime(adata, **INFERENCE_OPTIONS, **options)
    return adata.obsm["pseudotime_samples"]


def replace_layers(adata, create_layer):
    """A new AnnData with the annotations of `adata` and the layers `create_layer(name)`."""
    return ad.AnnData(obs=adata.obs.copy(), var=adata.var, layers={name: create_layer(name) for name in LAYER_NAMES})


@pytest.fixture(scope="module")
def large_adata():
    adata = pseudodiff.datasets.simulated(n_obs=N_CELLS, n_vars=60, prior=pseudodiff.Prior.clean(depth=(10, 20)))
    adata.obs["is_selected"] = np.arange(N_CELLS) % 50 != 0
    adata.obs["batch"] = np.arange(N_CELLS) % 3
    return adata


@pytest.fixture(scope="module")
def expected_samples(large_adata):
    """The pseudotime samples from in-memory layers."""
    return infer_samples(large_adata.copy())


@pytest.fixture(scope="module")
def zarr_path(large_adata, tmp_path_factory):
    path = tmp_path_factory.mktemp("large_data") / "input.zarr"
    with ad.settings.override(allow_write_nullable_strings=True):
        large_adata.write_zarr(path)
    return path


@pytest.fixture(scope="module")
def dask_cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        yield cluster


def test_cells_outside_context_set_get_pseudotime(large_adata, expected_samples):
    is_selected = large_adata.obs["is_selected"].to_numpy()
    assert np.isnan(expected_samples[~is_selected]).all()
    result = pseudodiff.tl.pseudotime(large_adata, **INFERENCE_OPTIONS, copy=True)
    pseudotime = result.obs["pseudotime_mean"].to_numpy()
    for cell_indices in np.array_split(np.flatnonzero(is_selected), 9):
        assert spearmanr(pseudotime[cell_indices], large_adata.obs["true_time"].iloc[cell_indices])[0] > 0.8


@pytest.mark.parametrize(
    ("array_type", "chunks"),
    [(sp.csr_matrix, (700, -1)), (sp.csr_array, (-1, -1)), (sp.csc_matrix, (-1, 25)), (np.asarray, (5000, 40))],
)
def test_result_is_independent_of_dask_chunks(array_type, chunks, large_adata, expected_samples):
    def create_dask_layer(name):
        dense = large_adata.layers[name].toarray()
        return da.from_array(dense, chunks=chunks).map_blocks(array_type, meta=array_type(dense[:0, :0]))

    np.testing.assert_array_equal(infer_samples(replace_layers(large_adata, create_dask_layer)), expected_samples)


def test_lazy_zarr_matches_in_memory(zarr_path, expected_samples):
    pytest.importorskip("xarray")
    np.testing.assert_array_equal(infer_samples(read_lazy(zarr_path)), expected_samples)


def test_downstream_tools_accept_lazy_anndata(simulated, tmp_path):
    pytest.importorskip("xarray")
    pseudodiff.tl.pseudotime(simulated, n_samples=6)
    simulated.obsp["connectivities"] = build_knn_graph(simulated.obs[["true_time"]].to_numpy())
    write_anndata(simulated, tmp_path / "result.zarr")

    def run_downstream_tools(adata):
        pseudodiff.tl.velocity(adata)
        outputs = [adata.layers["pseudotime_velocity"], pseudodiff.tl.rank_genes(adata)["effect_size"]]
        pseudodiff.tl.lineages(adata, "clusters", terminal_states="Stage 5")
        outputs += [pseudodiff.tl.group_order(adata, "clusters"), pseudodiff.get.fates(adata)]
        pseudodiff.tl.pseudotime(adata, n_samples=6)
        assert "pseudotime_terminal_states" not in adata.obs.columns
        return outputs

    lazy_outputs = run_downstream_tools(read_lazy(tmp_path / "result.zarr"))
    for actual, expected in zip(lazy_outputs, run_downstream_tools(simulated), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_on_disk_and_dask_layers_match_in_memory(large_adata, zarr_path, expected_samples):
    layers = zarr.open_group(zarr_path, mode="r")["layers"]
    adata = replace_layers(large_adata, lambda name: ad.io.sparse_dataset(layers[name]))
    np.testing.assert_array_equal(infer_samples(adata), expected_samples)
    adata.layers["spliced"] = read_elem_lazy(layers["spliced"])
    np.testing.assert_array_equal(infer_samples(adata), expected_samples)


@pytest.mark.parametrize("array_type", [sp.csr_matrix, np.asarray])
def test_backed_x_matches_in_memory(array_type, large_adata, expected_samples, tmp_path):
    layers = {"unspliced": large_adata.layers["unspliced"]}
    adata = ad.AnnData(array_type(large_adata.X.toarray()), obs=large_adata.obs.copy(), layers=layers)
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "input.h5ad")
    backed_adata = ad.read_h5ad(tmp_path / "input.h5ad", backed="r")
    np.testing.assert_array_equal(infer_samples(backed_adata, spliced="X"), expected_samples)


def test_invalid_values_in_last_rows_are_detected(large_adata):
    adata = replace_layers(large_adata, lambda name: large_adata.layers[name].toarray())
    adata.layers["spliced"][np.arange(8981, 8991), np.arange(10)] = np.nan
    samples_without_nan_genes = infer_samples(large_adata.copy(), mask_var=np.arange(60) >= 10)
    np.testing.assert_array_equal(infer_samples(adata), samples_without_nan_genes)
    adata.layers["spliced"][-1, -1] = -1
    with pytest.raises(InputError, match="negative"):
        infer_samples(replace_layers(large_adata, lambda name: da.from_array(adata.layers[name], chunks=1000)))


def test_command_line_runs_on_dask_cluster(dask_cluster, zarr_path, large_adata, expected_samples, tmp_path):
    options = ["--n-samples", "6", "--mask-obs", "is_selected", "--batch-key", "batch"]
    outputs = ["-o", str(tmp_path / "out.h5ad"), "--figure", str(tmp_path / "out.png")]
    assert main(["run", str(zarr_path), *outputs, "--scheduler", dask_cluster.scheduler_address, *options]) == 0
    result = ad.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_allclose(result.obsm["pseudotime_samples"], expected_samples, atol=1e-4)
    assert (result.layers["unspliced"] != large_adata.layers["unspliced"]).nnz == 0
    assert dask_cluster.scheduler.n_tasks > 0


def test_inference_recovers_from_dask_worker_crash(dask_cluster, large_adata, expected_samples, tmp_path):
    read_log_path = tmp_path / "reads.log"  # one character per read of the chunk (4, 0)

    def stop_worker_on_second_read(chunk, block_id=None):
        if block_id == (4, 0):
            with read_log_path.open("a") as log:
                log.write("x")
            if read_log_path.read_text() == "xx":
                os._exit(1)
        return chunk

    def create_dask_layer(name):
        return da.from_array(large_adata.layers[name].toarray(), chunks=(1000, -1))

    adata = replace_layers(large_adata, create_dask_layer)
    spliced = adata.layers["spliced"]
    adata.layers["spliced"] = spliced.map_blocks(stop_worker_on_second_read, meta=np.empty((0, 0), spliced.dtype))
    with distributed.Client(dask_cluster):
        np.testing.assert_allclose(infer_samples(adata), expected_samples, atol=1e-4)
    assert len(read_log_path.read_text()) > 2
