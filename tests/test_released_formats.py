"""Checkpoints and results of earlier releases. `released/<commit>/write.py` wrote each release's files."""

import json
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch

import pseudodiff
from pseudodiff._results.pseudotime import read_result

FIRST_RELEASE = Path(__file__).with_name("released") / "0eae6d7"
SECOND_RELEASE = Path(__file__).with_name("released") / "ecdcb52"
ROOT = {"clusters": "Stage 1"}

# Attribute name in a release -> current attribute name. Not imported from the migrations, which it verifies.
RENAMED_BLOCK_ATTRIBUTES = {"mix": "out_proj", "feed": "ffn", "feed_norm": "ffn_norm"}
RENAMED_ATTRIBUTES = {
    "joint": {
        **RENAMED_BLOCK_ATTRIBUTES,
        "edges": "edge_gate",
        "embed_sum": "embed_integral",
        "ends": "node_projection",
        "evidence": "root_score_weights",
        "feed_back": "token_update",
        "genes": "gene_encoder",
        "guesser": "gaussian_head",
        "modulate": "modulation",
        "origin": "root_head",
        "origin_without_lag": "undirected_root_head",
        "pair_views": "pair_bias",
        "probes": "target_projection",
        "reliability": "node_gate",
        "summarise": "summary_mlp",
        "support": "residual_classifier",
        "support_out": "residual_classifier_out",
        "undirected_origin": "undirected_root_head",
        "verdicts": "classifier",
        "weights": "coefficient_head",
    },
    "gene": {
        **RENAMED_BLOCK_ATTRIBUTES,
        "bins": "bin_head",
        "context": "embed_context",
        "favoured": "hypothesis_head",
        "guide": "anchor_selector",
        "pace": "time_warp",
        "reading_head": "hypothesis_head",
        "shared": "base",
        "state": "embed_state",
        "step": "embed_step",
    },
}

each_release = pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE], ids=lambda path: path.name)


@pytest.fixture
def read_adata(tmp_path):
    def read_zipped_zarr(release, name="results"):
        shutil.unpack_archive(release / f"{name}.zip", tmp_path / f"{name}.zarr")
        return anndata.read_zarr(tmp_path / f"{name}.zarr")

    return read_zipped_zarr


def read_expected(release, name):
    with np.load(release / "predictions.npz") as predictions:
        return predictions[name]


def translate_parameter_name(stored_name, kind):
    return ".".join(RENAMED_ATTRIBUTES[kind].get(attribute, attribute) for attribute in stored_name.split("."))


def list_key_paths(value, prefix=""):
    """Return the set of paths, such as "/atlas/times/unit", to the leaves of a nested dictionary."""
    if not isinstance(value, dict):
        return {prefix}
    return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}/{key}")}


@each_release
@pytest.mark.parametrize("kind", ["joint", "gene"])
def test_checkpoint_loads_each_parameter_into_its_own_layer(release, kind):
    path = release / f"{kind}.safetensors"
    loaded = pseudodiff.Model.load(path).network.state_dict()
    stored = safetensors.torch.load_file(path)
    expected = {translate_parameter_name(name, kind): tensor for name, tensor in stored.items()}
    assert len(expected) == len(stored)
    torch.testing.assert_close({name: loaded[name] for name in expected}, expected, rtol=0, atol=0)


@each_release
@pytest.mark.parametrize("kind", ["joint", "gene"])
def test_checkpoint_keeps_hash_and_training_record(release, kind):
    path = release / f"{kind}.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["header"])
    model = pseudodiff.Model.load(path)
    assert model.sha256 == read_expected(release, f"{kind}_hash")
    assert (model.kind, model.parent, model.settings) == (kind, header["parent"], header["settings"])
    for validation, stored_validation in zip(model.history, header["history"], strict=True):
        assert validation["validation"] == stored_validation["validation"]
        # Loss terms have been renamed, so only their values are compared.
        np.testing.assert_array_equal(np.sort([*validation.values()]), np.sort([*stored_validation.values()]))


@pytest.fixture
def unconfined_root(monkeypatch):
    """Both releases sampled the root without a prior on its distance from the root cells."""
    monkeypatch.setattr("pseudodiff._models.joint.root.compute_root_log_prior", lambda features: 0)


@pytest.mark.usefixtures("unconfined_root")
def test_format_1_joint_checkpoint_reproduces_predictions(read_adata, monkeypatch):
    adata = read_adata(FIRST_RELEASE)
    monkeypatch.setattr("pseudodiff._models.joint.sampling.N_SAMPLED_LANDMARK_SETS", 10)  # as in that release
    pseudodiff.tl.pseudotime(adata, root=ROOT, model=FIRST_RELEASE / "joint.safetensors", n_samples=2000)
    # That release drew some uniform samples even with a root, which shrank all means toward 0.5 by the same factor.
    mean = adata.obsm["pseudotime_samples"].mean(1)
    assert np.corrcoef(mean, read_expected(FIRST_RELEASE, "joint_mean"))[0, 1] > 0.99


@pytest.mark.usefixtures("unconfined_root")
def test_format_2_joint_checkpoint_reproduces_samples(read_adata):
    adata = read_adata(SECOND_RELEASE)
    pseudodiff.tl.pseudotime(adata, root=ROOT, model=SECOND_RELEASE / "joint.safetensors", n_samples=20)
    expected = read_expected(SECOND_RELEASE, "joint_samples")
    np.testing.assert_allclose(adata.obsm["pseudotime_samples"], expected, atol=2e-3)


@each_release
def test_gene_checkpoint_reproduces_predictions(read_adata, release):
    adata = read_adata(release)
    adata.layers.update(np.load(release / "moments.npz"))  # tests the checkpoint independently of the neighbor graph
    genes = list(pseudodiff.get.gene_pseudotime(adata))
    pseudodiff.tl.gene_pseudotime(adata, genes, model=release / "gene.safetensors", n_samples=8)
    difference = pseudodiff.get.gene_pseudotime(adata).to_numpy() - read_expected(release, "gene_mean")
    assert np.abs(difference).mean() < 0.02


@each_release
def test_stored_results_are_readable(read_adata, release):
    adata = read_adata(release)
    fates = pseudodiff.get.fates(adata)
    assert list(fates) == ["Stage 4", "Stage 5"]
    np.testing.assert_array_equal(fates, adata.obsm["pseudotime_fates"])
    for statistic in ("mean", "var"):
        table = pseudodiff.get.gene_pseudotime(adata, statistic)
        assert list(table) == list(adata.uns["pseudotime_genes"]["names"])
        np.testing.assert_array_equal(table, adata.obsm[f"pseudotime_gene_{statistic}"])

    has_counts = adata.layers["spliced"].getnnz(axis=1) > 0
    early_samples = adata.obsm["pseudotime_samples"][has_counts & (adata.obs["clusters"] == "Stage 1")]
    late_samples = adata.obsm["pseudotime_samples"][has_counts & (adata.obs["clusters"] == "Stage 5")]
    precedence = pseudodiff.tl.group_order(adata, "clusters").loc["Stage 1", "Stage 5"]
    assert precedence == pytest.approx((early_samples[:, None] < late_samples).mean(), abs=0.02)
    assert len(pseudodiff.tl.rank_genes(adata)) == adata.n_vars


@pytest.mark.parametrize(
    ("release", "has_stored_confidence"), [(FIRST_RELEASE, False), (SECOND_RELEASE, True)], ids=["0eae6d7", "ecdcb52"]
)
def test_new_genes_are_appended_to_stored_gene_results(read_adata, release, has_stored_confidence):
    adata = read_adata(release)
    stored_table = pseudodiff.get.gene_pseudotime(adata)
    new_gene = adata.var_names.difference(stored_table.columns)[0]
    pseudodiff.tl.gene_pseudotime(adata, new_gene, n_samples=4)
    table = pseudodiff.get.gene_pseudotime(adata)
    assert list(table) == [*stored_table, new_gene]
    assert table[stored_table.columns].equals(stored_table)
    has_confidence = pseudodiff.get.gene_pseudotime(adata, "direction_confidence").notna()
    assert list(has_confidence) == [has_stored_confidence, has_stored_confidence, True]


def test_stored_tree_is_readable(read_adata):
    adata = read_adata(SECOND_RELEASE)
    expected = pd.read_csv(SECOND_RELEASE / "tree.csv", index_col=0)
    tree = pseudodiff.get.tree(adata)
    pd.testing.assert_frame_equal(tree[expected.columns], expected, check_dtype=False)
    assert pseudodiff.pl.tree(adata, show=False).has_data()


def test_empty_cells_are_derived_for_results_without_mask(read_adata):
    adata = read_adata(SECOND_RELEASE)
    assert "pseudotime_empty" not in adata.obs
    np.testing.assert_array_equal(read_result(adata, "pseudotime").valid_cell_indices, np.arange(2, adata.n_obs))
    group_order = pseudodiff.tl.group_order(adata, "clusters")
    np.testing.assert_allclose(group_order, read_expected(SECOND_RELEASE, "group_order"), atol=1e-6)


def test_stored_reference_reproduces_mapping(read_adata, monkeypatch):
    # The release read out every query cell as a known non-root cell. Everything else is reproduced.
    monkeypatch.setattr("pseudodiff._inference.mapping.query.ENDPOINT_COVARIATES", slice(0))
    reference = read_adata(SECOND_RELEASE)
    expected = read_adata(SECOND_RELEASE, "mapped")
    query = anndata.AnnData(obs=expected.obs[["clusters"]], var=expected.var, layers=dict(expected.layers))
    pseudodiff.tl.ingest(query, reference)
    for name in ("pseudotime_samples", "pseudotime_fates"):
        np.testing.assert_allclose(query.obsm[name], expected.obsm[name], atol=1e-3, err_msg=name)
    pd.testing.assert_frame_equal(
        query.obs.filter(like="pseudotime").drop(columns=["pseudotime_empty", "pseudotime_tree"]),
        expected.obs.filter(like="pseudotime"),
        check_like=True,
        check_categorical=False,
        atol=1e-3,
    )
    for mapped in (query, expected):
        concatenated = anndata.concat([reference, mapped], uns_merge="first")
        assert len(read_result(concatenated, "pseudotime").valid_cell_indices) == concatenated.n_obs - 2


def test_new_run_writes_every_released_key(read_adata):
    released = read_adata(SECOND_RELEASE)
    adata = anndata.AnnData(obs=released.obs[["clusters"]], var=released.var[[]])
    adata.layers.update({name: released.layers[name] for name in ("spliced", "unspliced")})
    pseudodiff.tl.pseudotime(adata, root=ROOT, n_samples=20)
    pseudodiff.tl.lineages(adata, "clusters", terminal_states=["Stage 4", "Stage 5"])
    pseudodiff.tl.velocity(adata)
    pseudodiff.tl.gene_pseudotime(adata, list(pseudodiff.get.gene_pseudotime(released)), n_samples=8)
    for container in ("obs", "obsm", "obsp", "layers", "uns"):
        released_names = {name for name in getattr(released, container) if str(name).startswith("pseudotime")}
        assert released_names <= set(getattr(adata, container)), container
    for name in ("pseudotime", "pseudotime_lineages", "pseudotime_genes"):
        assert list_key_paths(released.uns[name]) <= list_key_paths(adata.uns[name]), name
