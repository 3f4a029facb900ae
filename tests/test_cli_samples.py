"""`pseudodiff run` with several inputs keeps their annotations, and maps each input as its own batch."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import pseudodiff
from pseudodiff.cli.arguments import attach_label_values, build_parser
from pseudodiff.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
SPLIT_INDEX = 120


def run_command(directory, samples, *options):
    """Write `samples` as a.h5ad and b.h5ad, run the command on them, and read its output."""
    paths = [directory / f"{name}.h5ad" for name in "ab"[: len(samples)]]
    with ad.settings.override(allow_write_nullable_strings=True):
        for sample, path in zip(samples, paths, strict=True):
            sample.write_h5ad(path)
    output_path = directory / "output.h5ad"
    assert main(["run", *map(str, paths), "-o", str(output_path), *map(str, options)]) == 0
    return ad.read_h5ad(output_path)


def split_samples(adata):
    return adata[:SPLIT_INDEX].copy(), adata[SPLIT_INDEX:].copy()


def assign_ordered_column(adata, key, categories):
    adata.obs[key] = pd.Categorical(np.resize(categories, adata.n_obs), categories, ordered=True)


@pytest.fixture(scope="module")
def merged(simulated_once, tmp_path_factory):
    first, second = split_samples(simulated_once)
    second = second[:, ::-1].copy()
    for number, sample in enumerate((first, second), start=1):
        sample.obsp["connectivities"] = number * sp.eye(sample.n_obs, k=1, format="csr")
        sample.var["n_cells"] = number
        sample.obs["sample"] = f"mouse{number}"
        sample.obs["input"] = f"{number} ng"
        sample.uns["protocol"] = {"kit": "v3", "cycles": number}
        sample.uns["quant_info"] = f'{{"num_quantified_cells": {sample.n_obs}}}'
        sample.raw = sample
    first.layers["ambiguous"] = first.X.copy()
    second.layers["ambiguous"] = second.X.copy()
    first.obsp["distances"] = sp.eye(first.n_obs, format="csr")
    second.var["gene_ids"] = second.var_names + "_id"
    first.uns["note"] = "only in a"
    assign_ordered_column(first, "stage", ["mid", "late"])
    assign_ordered_column(second, "stage", ["early", "mid"])
    assign_ordered_column(first, "dose", ["low", "high"])
    return run_command(tmp_path_factory.mktemp("samples"), [first, second], "--n-samples", 4)


def test_graphs_become_block_diagonal(merged):
    expected = sp.block_diag([sp.eye(120, k=1), 2 * sp.eye(180, k=1)])
    assert (merged.obsp["connectivities"] != expected).nnz == 0
    assert merged.obsp["distances"].diagonal().tolist() == [1] * 120 + [0] * 180


def test_var_columns_are_kept_and_aligned(merged):
    assert list(merged.var["gene_ids"]) == list(merged.var_names + "_id")
    for var in (merged.var, merged.raw.var):
        assert var[["n_cells-a", "n_cells-b"]].drop_duplicates().to_numpy().tolist() == [[1, 2]]
        assert "dynamic" in var


def test_uns_entries_are_kept(merged):
    assert merged.uns["note"] == "only in a"
    assert merged.uns["protocol"] == {"kit": "v3"}
    assert [merged.uns["inputs"][name]["protocol"]["cycles"] for name in "ab"] == [1, 2]


def test_existing_sample_and_input_columns_are_not_overwritten(merged):
    labels = merged.obs[["sample", "input", "input_2"]].drop_duplicates().to_numpy().tolist()
    assert labels == [["mouse1", "1 ng", "a"], ["mouse2", "2 ng", "b"]]


def test_ordered_categories_keep_their_order(merged):
    for key, expected in (("stage", ["early", "mid", "late"]), ("dose", ["low", "high"])):
        assert merged.obs[key].cat.ordered
        assert list(merged.obs[key].cat.categories) == expected
    assert list(merged.obs["stage"].iloc[[0, 1, 120]]) == ["mid", "late", "early"]


def test_simpleaf_ambiguous_counts_are_used(merged):
    assert list(merged.uns["pseudotime"]["params"]["spliced"]) == ["spliced", "ambiguous"]


@pytest.mark.parametrize("second_order", [["b", "a"], ["c", "d"]])
def test_conflicting_or_disjoint_category_orders_are_not_guessed(second_order, simulated, tmp_path, caplog):
    first, second = split_samples(simulated)
    assign_ordered_column(first, "stage", ["a", "b"])
    assign_ordered_column(second, "stage", second_order)
    assert not run_command(tmp_path, [first, second], "--n-samples", 4).obs["stage"].cat.ordered
    assert "order of the categories of stage" in caplog.text


def test_columns_of_mixed_types_become_text(simulated, tmp_path):
    first, second = split_samples(simulated)
    first.obs = first.obs.assign(batch=1, cluster=pd.Categorical([3] * 120), is_singlet=True)
    second.obs = second.obs.assign(batch="two", cluster="3")
    obs = run_command(tmp_path, [first, second], "--n-samples", 4).obs.iloc[[0, -1]]
    assert list(obs["batch"]) == ["1", "two"]
    assert list(obs["cluster"]) == ["3", "3"]
    assert obs["is_singlet"].tolist() == [True, pd.NA]


def test_each_input_is_mapped_as_a_separate_batch(simulated, tmp_path):
    reference = pseudodiff.tl.pseudotime(simulated, n_samples=4, copy=True)
    pseudodiff.tl.lineages(reference, "clusters")
    reference.write_h5ad(tmp_path / "reference.h5ad")
    samples = split_samples(simulated)
    batch_factors = sp.diags(np.random.default_rng(0).integers(1, 5, simulated.n_vars).astype(np.float32))
    for name in ("spliced", "unspliced"):
        samples[1].layers[name] = samples[1].layers[name] @ batch_factors
    output = run_command(tmp_path, samples, "--reference", tmp_path / "reference.h5ad")

    mapped_samples = [pseudodiff.tl.ingest(sample, reference, copy=True) for sample in samples]
    expected = ad.concat(mapped_samples, uns_merge="first")
    for key in ("pseudotime_mean", "pseudotime_novelty"):
        np.testing.assert_allclose(output.obs[key], expected.obs[key], atol=1e-6)
    np.testing.assert_allclose(pseudodiff.get.fates(output), pseudodiff.get.fates(expected), atol=1e-6)


def test_summary_and_report_count_the_same_cells(simulated, tmp_path, capsys):
    is_nonempty = sp.diags((np.arange(simulated.n_obs) >= 7).astype(np.float32))
    for name in ("spliced", "unspliced"):
        simulated.layers[name] = is_nonempty @ simulated.layers[name]
    run_command(tmp_path, [simulated], "--n-samples", 20, "--report", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in (capsys.readouterr().out, report):
        assert "293 cells" in text


@pytest.mark.parametrize("label", ["-/-", "-Dox"])
def test_control_label_may_start_with_a_hyphen(label, simulated, tmp_path, capsys):
    simulated.obs["genotype"] = np.resize(["+/+", "+/-"], simulated.n_obs)
    simulated.write_h5ad(tmp_path / "in.h5ad")
    options = ["--condition", "genotype", "--control", label, "--tables", str(tmp_path / "tables")]
    assert main(["run", str(tmp_path / "in.h5ad"), *options]) == 2
    assert f"No cell with genotype = {label!r}" in capsys.readouterr().err


def test_terminal_state_may_start_with_a_hyphen():
    argv = attach_label_values(["run", "in.h5ad", "--terminal-states", "-Dox"])
    assert build_parser().parse_args(argv).terminal_states == ["-Dox"]
