"""The example data sets: downloads from a local server, and the simulation."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import anndata as ad
import numpy as np
import pytest

import pseudodiff
from pseudodiff.datasets._public import REMOTE_FILES, RemoteFile


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve a new directory on the loopback interface. Yield the directory and its URL."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    directory = tmp_path / "served"
    directory.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield directory, f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


@pytest.mark.parametrize("name", REMOTE_FILES)
def test_download_is_verified_and_cached(name, server, tmp_path, monkeypatch):
    served_directory, base_url = server
    file = served_directory / "data.h5ad"
    cache_directory = tmp_path / "cache"
    ad.AnnData(np.eye(3)).write_h5ad(file)
    load_dataset = partial(getattr(pseudodiff.datasets, name), folder=cache_directory)

    monkeypatch.setitem(REMOTE_FILES, name, RemoteFile(f"{base_url}/data.h5ad", "0" * 64))
    with pytest.raises(ValueError, match="SHA256"):
        load_dataset()
    assert not list(cache_directory.iterdir())

    monkeypatch.setitem(
        REMOTE_FILES, name, RemoteFile(f"{base_url}/data.h5ad", hashlib.sha256(file.read_bytes()).hexdigest())
    )
    np.testing.assert_array_equal(load_dataset().X, np.eye(3))
    file.unlink()
    np.testing.assert_array_equal(load_dataset().X, np.eye(3))


def test_html_response_is_not_cached(server, tmp_path, monkeypatch):
    served_directory, base_url = server
    (served_directory / "data.h5ad").write_text("<html>Please log in</html>")
    monkeypatch.setitem(REMOTE_FILES, "dentate_gyrus", RemoteFile(f"{base_url}/data.h5ad", None))
    with pytest.raises(OSError, match=r"is not an \.h5ad file"):
        pseudodiff.datasets.dentate_gyrus(folder=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_simulated_is_seeded_and_labeled(simulated):
    same_seed, different_seed = (pseudodiff.datasets.simulated(n_obs=300, n_vars=100, rng=seed) for seed in (2, 1))
    assert (same_seed.layers["unspliced"] != simulated.layers["unspliced"]).nnz == 0
    assert (different_seed.layers["unspliced"] != simulated.layers["unspliced"]).nnz > 0
    stages = simulated.obs.groupby("clusters", observed=True)["true_time"]
    assert list(stages.size()) == [60] * 5
    assert (stages.max().to_numpy()[:-1] <= stages.min().to_numpy()[1:]).all()
    assert list(simulated.obs["lineage"].cat.categories) == ["0"]
    assert 0 < simulated.var["dynamic"].sum() < 100


def test_simulated_uses_prior():
    adata = pseudodiff.datasets.simulated(500, 30, prior=pseudodiff.Prior.clean(islands=1.0))
    assert (adata.obs["lineage"] == "island").any()
    assert ((adata.obs["lineage"] == "island") == (adata.obs["clusters"] == "Island")).all()


def test_simulated_accepts_minimum_size():
    assert pseudodiff.datasets.simulated(2, 2, prior=pseudodiff.Prior(dominant_genes=1.0)).shape == (2, 2)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_user_file_is_neither_returned_nor_overwritten(has_checksum, server, tmp_path, monkeypatch):
    served_directory, base_url = server
    ad.AnnData(np.eye(3)).write_h5ad(served_directory / "data.h5ad")
    checksum = hashlib.sha256((served_directory / "data.h5ad").read_bytes()).hexdigest() if has_checksum else None
    monkeypatch.setitem(REMOTE_FILES, "pancreas", RemoteFile(f"{base_url}/data.h5ad", checksum))
    user_data = ad.AnnData(np.eye(2))
    user_data.write_h5ad(tmp_path / "pancreas.h5ad")
    assert pseudodiff.datasets.pancreas(folder=tmp_path).shape == (3, 3)
    assert ad.read_h5ad(tmp_path / "pancreas.h5ad").shape == (2, 2)

    [download] = tmp_path.glob("pancreas-*.h5ad")
    user_data.write_h5ad(download)
    with pytest.raises(pseudodiff.InputError, match="has changed"):
        pseudodiff.datasets.pancreas(folder=tmp_path)
    assert ad.read_h5ad(download).shape == (2, 2)


def test_file_without_hash_suffix_is_used_without_download(server, tmp_path, monkeypatch):
    file = tmp_path / "pancreas.h5ad"
    ad.AnnData(np.eye(3)).write_h5ad(file)
    monkeypatch.setitem(
        REMOTE_FILES, "pancreas", RemoteFile(f"{server[1]}/missing", hashlib.sha256(file.read_bytes()).hexdigest())
    )
    assert pseudodiff.datasets.pancreas(folder=tmp_path).shape == (3, 3)
