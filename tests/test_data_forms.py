"""Every supported input format gives the baseline result, and invalid input raises an error that names the cause."""

import logging
import pickle
import random
import warnings
from types import SimpleNamespace

import anndata as ad
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from assertions import assert_adata_equal
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr

import pseudodiff
from pseudodiff import InputError
from pseudodiff._input.storage import prepare_row_access, to_csr
from pseudodiff._options import check_n_samples

N_SAMPLES = 20


def infer_pseudotime(adata, **options):
    pseudodiff.tl.pseudotime(adata, **{"n_samples": N_SAMPLES} | options)
    return adata.obs["pseudotime_mean"].to_numpy()


def build_adata(x=None, **layers):
    n_obs, n_vars = next(iter(layers.values())).shape
    obs = pd.DataFrame(index=np.arange(n_obs).astype(str))
    var = pd.DataFrame(index=np.arange(n_vars).astype(str))
    return ad.AnnData(x, obs=obs, var=var, layers=layers)


def with_uns(adata, **entries):
    adata.uns.update(entries)
    return adata


def build_pair(spliced, unspliced):
    return build_adata(spliced=spliced, unspliced=unspliced)


def normalize_depth(counts):
    totals = counts.sum(1, keepdims=True)
    return counts / totals * np.median(totals)


def with_duplicate_entries(counts):
    half = sp.csr_matrix(counts / 2)
    return sp.csr_matrix((np.repeat(half.data, 2), np.repeat(half.indices, 2), 2 * half.indptr), counts.shape)


def with_explicit_zeros(counts):
    matrix = sp.csr_matrix(counts + 1)
    matrix.data -= 1
    return matrix


def get_stored_values(matrix):
    return matrix.data if sp.issparse(matrix) else matrix


@pytest.fixture(scope="module")
def counts(simulated_once):
    return tuple(simulated_once.layers[name].toarray() for name in ("spliced", "unspliced"))


@pytest.fixture(scope="module")
def baseline(counts):
    return infer_pseudotime(build_pair(*counts))


@pytest.fixture(scope="module")
def high_depth():
    """High-depth counts with a narrow posterior, so that sampling noise does not hide the effect of an input format."""
    adata = pseudodiff.datasets.simulated(400, 300, prior=pseudodiff.Prior.clean(depth=(5, 10)))
    counts = [adata.layers[name].toarray() for name in ("spliced", "unspliced")]
    pseudotime = infer_pseudotime(adata, n_samples=100)
    return SimpleNamespace(counts=counts, baseline=pseudotime, true_pseudotime=adata.obs["true_time"].to_numpy())


STORAGE_FORMATS = {
    "csr_matrix": sp.csr_matrix,
    "csc_matrix": sp.csc_matrix,
    "csr_array": sp.csr_array,
    "csc_array": sp.csc_array,
    "fortran": np.asfortranarray,
    "float64": lambda x: x.astype(np.float64),
    "float16": lambda x: x.astype(np.float16),
    "int64": lambda x: x.astype(np.int64),
    "sparse uint16": lambda x: sp.csr_matrix(x.astype(np.uint16)),
    "duplicate entries": with_duplicate_entries,
    "explicit zeros": with_explicit_zeros,
    "normalized": normalize_depth,
    "sparse normalized": lambda x: sp.csc_matrix(normalize_depth(x)),
    "log2": lambda x: np.log2(1 + x),
}


@pytest.mark.parametrize("matrix_format", STORAGE_FORMATS)
def test_storage_format_does_not_change_result_and_is_not_modified(matrix_format, counts, baseline):
    adata = build_pair(*map(STORAGE_FORMATS[matrix_format], counts))
    before = adata.copy()
    np.testing.assert_array_equal(infer_pseudotime(adata), baseline)
    for name in ("spliced", "unspliced"):
        np.testing.assert_array_equal(get_stored_values(adata.layers[name]), get_stored_values(before.layers[name]))


@pytest.mark.parametrize(
    "matrix_format", [sp.coo_matrix, sp.coo_array, sp.lil_matrix, sp.dok_array, sp.bsr_matrix, np.asmatrix]
)
@pytest.mark.filterwarnings("ignore")
def test_rows_are_read_from_formats_of_other_anndata_versions(matrix_format, counts):
    matrix = prepare_row_access(matrix_format(counts[0]), "spliced")
    np.testing.assert_array_equal(to_csr(matrix[5:50]).toarray(), counts[0][5:50])


# Each builds an AnnData object and the call's options from spliced counts `s` and unspliced counts `u`.
LAYOUTS = {
    "one normalized": lambda s, u: (build_pair(normalize_depth(s), u), {}),
    "X scaled": lambda s, u: (build_adata(s - s.mean(0), spliced=s, unspliced=u), {}),
    "X log1p": lambda s, u: (build_adata(np.log1p(s), spliced=s, unspliced=u), {}),
    "velocyto": lambda s, u: (build_adata(s + u + s[::-1], spliced=s, unspliced=u, ambiguous=s[::-1]), {}),
    "kb-python": lambda s, u: (build_adata(mature=s - s // 3, ambiguous=s // 3, nascent=u), {}),
    "kb-python normalized": lambda s, u: (
        build_adata(mature=normalize_depth(s - s // 3), ambiguous=s // 3, nascent=normalize_depth(u)),
        {},
    ),
    "capitalized": lambda s, u: (build_adata(Spliced=s, Unspliced=u), {}),
    "pyroe": lambda s, u: (build_adata(s, unspliced=u), {}),
    "zellkonverter": lambda s, u: (with_uns(build_adata(u, spliced=s), X_name="unspliced"), {}),
    "simpleaf": lambda s, u: (
        with_uns(build_adata(normalize_depth(s), spliced=s - s // 3, ambiguous=s // 3, unspliced=u), quant_info="{}"),
        {},
    ),
    "zellkonverter's counts": lambda s, u: (with_uns(build_adata(s, unspliced=u), X_name="counts"), {}),
    "counts concatenated with log1p": lambda s, u: (
        build_pair(*(np.r_[x[:40], np.log1p(normalize_depth(x))[40:]] for x in (s, u))),
        {},
    ),
    "STARsolo": lambda s, u: (build_adata(s, spliced=s, unspliced=u, ambiguous=s[::-1]), {}),
    "alevin-fry": lambda s, u: (build_adata(s, unspliced=u), {"spliced": "X"}),
    "dynamo": lambda s, u: (
        build_adata(X_spliced=normalize_depth(s), X_unspliced=normalize_depth(u), M_s=u, M_u=s),
        {},
    ),
    "dynamo labeling": lambda s, u: (build_adata(su=s - s // 2, sl=s // 2, uu=u - u // 2, ul=u // 2), {}),
    "custom names": lambda s, u: (
        build_adata(cytoplasm=s, nucleus=u),
        {"spliced": "cytoplasm", "unspliced": "nucleus"},
    ),
    "summed layers": lambda s, u: (build_adata(a=s - s // 2, b=s // 2, unspliced=u), {"spliced": ["a", "b"]}),
    "unspliced inferred from spliced": lambda s, u: (
        build_adata(spliced=u, unspliced=s, Ms=s, Mu=u),
        {"spliced": "Ms"},
    ),
    "empty genes": lambda s, u: (build_pair(*(np.hstack([0 * x, x]) for x in (s, u))), {}),
    "masked genes": lambda s, u: (build_pair(np.hstack([s, u]), np.hstack([u, s])), {"mask_var": np.arange(200) < 100}),
    "view": lambda s, u: (build_pair(np.vstack([s, u]), np.vstack([u, s]))[:300], {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_layer_layout_does_not_change_result(layout, counts, baseline):
    adata, options = LAYOUTS[layout](*counts)
    np.testing.assert_array_equal(infer_pseudotime(adata, **options), baseline)


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_duplicate_names_and_empty_graph_do_not_change_result(counts, baseline):
    adata = build_pair(*counts)
    adata.obs_names = ["cell"] * adata.n_obs
    adata.var_names = ["gene"] * adata.n_vars
    adata.obsp["connectivities"] = sp.csr_matrix((adata.n_obs, adata.n_obs))
    np.testing.assert_array_equal(infer_pseudotime(adata), baseline)


def test_fractional_counts_preserve_order(high_depth):
    rng = np.random.default_rng(0)
    adata = build_pair(*(layer * rng.uniform(0.9, 1.1, layer.shape) for layer in high_depth.counts))
    assert spearmanr(infer_pseudotime(adata, n_samples=100), high_depth.baseline)[0] >= 0.98


@pytest.mark.parametrize("names", [("Ms", "Mu"), ("M_s", "M_u")])
def test_moments_without_counts_preserve_order(names, high_depth):
    log_expression = np.log1p(normalize_depth(high_depth.counts[0]))
    left_vectors, singular_values, _ = np.linalg.svd(log_expression - log_expression.mean(0), full_matrices=False)
    points = (left_vectors * singular_values)[:, :10]
    neighbor_indices = np.linalg.norm(points[:, None] - points, axis=2).argsort(1)[:, :15]
    moments = {
        name: normalize_depth(x)[neighbor_indices].mean(1) for name, x in zip(names, high_depth.counts, strict=True)
    }
    assert spearmanr(infer_pseudotime(build_adata(**moments), n_samples=100), high_depth.baseline)[0] >= 0.98


def test_duplicated_cells_preserve_order(high_depth):
    adata = build_pair(*(np.vstack([layer, layer]) for layer in high_depth.counts))
    for half in infer_pseudotime(adata, n_samples=100).reshape(2, -1):
        assert spearmanr(half, high_depth.baseline)[0] >= 0.98


def test_empty_cells_have_high_variance(high_depth):
    adata = build_pair(*(np.vstack([x, 0 * x[:20]]) for x in high_depth.counts))
    assert spearmanr(infer_pseudotime(adata, n_samples=100)[:400], high_depth.baseline)[0] >= 0.98
    assert (adata.obs["pseudotime_var"][400:] > 0.04).all()  # the uniform distribution has variance 0.083


def test_genes_with_nan_are_excluded_and_logged(counts, baseline, caplog):
    spliced, unspliced = (np.hstack([layer, layer[:, :7]]) for layer in counts)
    unspliced[:100, 100:] = np.nan
    with caplog.at_level(logging.INFO, "pseudodiff"):
        np.testing.assert_array_equal(infer_pseudotime(build_pair(spliced, sp.csr_matrix(unspliced))), baseline)
    assert "Excluded 7 genes" in caplog.text


def test_masked_cells_are_nan_and_do_not_change_result(counts, baseline):
    cell_mask = np.arange(350) < 300
    adata = build_pair(*(np.vstack([layer, np.full((50, 100), np.nan)]) for layer in counts))
    result = infer_pseudotime(adata, mask_obs=cell_mask)
    np.testing.assert_array_equal(result[cell_mask], baseline)
    assert np.isnan(result[~cell_mask]).all()


def test_backed_file_gives_baseline_and_is_not_modified(counts, baseline, tmp_path):
    build_adata(sp.csc_matrix(counts[0]), unspliced=counts[1]).write_h5ad(tmp_path / "data.h5ad")
    before = (tmp_path / "data.h5ad").read_bytes()
    backed = ad.read_h5ad(tmp_path / "data.h5ad", backed="r")
    np.testing.assert_array_equal(infer_pseudotime(backed, spliced="X"), baseline)
    with pytest.raises(InputError, match="view of a backed file"):
        infer_pseudotime(backed[:200], spliced="X")
    assert pseudodiff.tl.pseudotime(backed[:200], spliced="X", copy=True).obs["pseudotime_mean"].notna().sum() == 200
    assert (tmp_path / "data.h5ad").read_bytes() == before


@pytest.mark.parametrize("make_unspliced", [np.zeros_like, np.copy, normalize_depth])
def test_root_orients_pseudotime_without_informative_unspliced_counts(make_unspliced, high_depth):
    spliced = high_depth.counts[0]
    pseudotime = infer_pseudotime(build_pair(spliced, make_unspliced(spliced)), root=high_depth.true_pseudotime < 0.05)
    assert spearmanr(pseudotime, high_depth.true_pseudotime)[0] > 0.9


def replace_last_entry(counts, value):
    modified = counts.copy()
    modified[-1, -1] = value
    return modified


# Keyed by the pattern of the expected error message; the values are as in `LAYOUTS`.
INVALID_INPUTS = {
    "'unspliced' contains negative": lambda s, u: (build_pair(s, replace_last_entry(u, -1)), {}),
    "'spliced' contains infinite": lambda s, u: (build_pair(replace_last_entry(s, np.inf), u), {}),
    "real numbers": lambda s, u: (build_pair(s.astype(complex), u), {}),
    "identical to the spliced.*root": lambda s, u: (build_pair(s, s.copy()), {}),
    "'unspliced' is all zero.*root": lambda s, u: (build_pair(s, 0 * u), {}),
    "'spliced' is all zero": lambda s, u: (build_pair(0 * s, u), {}),
    "at least 30 cells, and there are 29": lambda s, u: (build_pair(s[:29], u[:29]), {}),
    "30 cells with counts, and there are 0": lambda s, u: (build_pair(0 * s, 0 * u), {}),
    "30 cells with different counts.*are 3": lambda s, u: (build_pair(s[:3].repeat(50, 0), u[:3].repeat(50, 0)), {}),
    "at least 10 genes": lambda s, u: (build_pair(s[:, :9], u[:, :9]), {}),
    "10 usable genes.*100 hold NaN": lambda s, u: (build_pair(np.vstack([s[1:], np.nan * s[:1]]), u), {}),
    "'counts', 'other'.*root=.*STARsolo": lambda s, u: (build_adata(counts=s, other=u), {}),
    "No layer 'splice'.*'spliced'": lambda s, u: (build_pair(s, u), {"spliced": "splice"}),
    "cannot be combined with `spliced`": lambda s, u: (build_pair(s, u), {"layer": "spliced", "spliced": "spliced"}),
    "X is empty": lambda s, u: (build_pair(s, u), {"spliced": "X"}),
    "n_samples.*10,000": lambda s, u: (build_pair(s, u), {"n_samples": 10**12}),
    "n_samples.*from 2": lambda s, u: (build_pair(s, u), {"n_samples": 1}),
    "rng": lambda s, u: (build_pair(s, u), {"rng": -1}),
    "No device 'tpu'": lambda s, u: (build_pair(s, u), {"device": "tpu"}),
    "key_added": lambda s, u: (build_pair(s, u), {"key_added": "a/b"}),
    "no checkpoint": lambda s, u: (build_pair(s, u), {"model": "mistyped.safetensors"}),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_raises_and_is_not_modified(message, counts):
    adata, options = INVALID_INPUTS[message](*counts)
    before = pickle.dumps(adata.copy())
    with pytest.raises(InputError, match=message):
        infer_pseudotime(adata, **options)
    assert pickle.dumps(adata.copy()) == before


def test_n_samples_exceeding_memory_raises():
    with pytest.raises(InputError, match=r"GB of memory.*Lower `n_samples`"):
        check_n_samples(10_000, 10**10)


@settings(deadline=None, derandomize=True, max_examples=25)
@given(
    st.integers(1, 120),
    st.integers(1, 60),
    st.sampled_from([0.003, 0.05, 1, 100, 1e6]),
    st.sampled_from([bool, np.uint8, np.int32, np.float32, np.float64]),
    st.sampled_from([np.asarray, sp.csr_matrix, sp.csc_array]),
    st.sampled_from([0, 0, 0.7, 1]),
)
def test_random_counts_give_valid_samples_or_raise_below_minimum_size(
    extra_cells, extra_genes, depth, dtype, matrix_format, duplicate_fraction
):
    shape = (25 + extra_cells, 7 + extra_genes)
    sampled_counts = np.random.default_rng(0).poisson(depth, (2, *shape))
    sampled_counts[:, : int(duplicate_fraction * shape[0])] = sampled_counts[:, :1]
    adata = build_pair(*(matrix_format(x.astype(dtype)) for x in sampled_counts))
    stored = np.hstack(list(sampled_counts.astype(dtype)))
    n_usable_genes = ((stored > 0).sum(0).reshape(2, -1).max(0) >= 3).sum()
    n_distinct_cells = len(np.unique(stored[stored.any(1)], axis=0))
    if n_usable_genes < 10 or n_distinct_cells < 30:
        with pytest.raises(InputError, match="needs at least"):
            infer_pseudotime(adata, n_samples=4)
        assert "pseudotime" not in adata.uns
    else:
        infer_pseudotime(adata, n_samples=4)
        samples = adata.obsm["pseudotime_samples"]
        assert ((samples >= 0) & (samples <= 1)).all()
        assert np.isfinite(adata.obs["pseudotime_var"]).all()


def test_call_modifies_only_its_slots_and_no_global_state(simulated):
    def get_global_state():
        generators = random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()
        return generators, torch.get_num_threads(), list(warnings.filters), dict(matplotlib.rcParams.copy())

    original = simulated.copy()
    pseudodiff.tl.pseudotime(simulated, copy=True)  # third-party imports may add warning filters
    before = get_global_state()
    infer_pseudotime(simulated, rng=None)
    assert get_global_state() == before
    assert list(simulated.uns) == ["pseudotime"]
    assert list(simulated.obsm) == ["pseudotime_samples"]
    for suffix in ("mean", "var", "start", "run", "landmark", "empty"):
        del simulated.obs[f"pseudotime_{suffix}"]
    del simulated.uns["pseudotime"]
    del simulated.obsm["pseudotime_samples"]
    assert_adata_equal(simulated, original)


def test_stored_seed_reproduces_result(simulated):
    first = infer_pseudotime(simulated, rng=np.random.default_rng(1))
    np.testing.assert_array_equal(infer_pseudotime(simulated, rng=simulated.uns["pseudotime"]["params"]["rng"]), first)
    assert (infer_pseudotime(simulated, rng=np.random.default_rng(2)) != first).any()


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore")
def test_results_round_trip_through_file(suffix, simulated, tmp_path):
    obs = simulated.obs
    obs["type"] = obs["clusters"].cat.rename_categories({"Stage 1": "Monocyte/Macrophage"})
    obs["batch"] = np.arange(300) % 2
    obs["keep"] = np.arange(300) > 10
    simulated.obsm["X_custom"] = np.log1p(simulated.X[:, :20].toarray())
    infer_pseudotime(
        simulated,
        root={"type": "Monocyte/Macrophage"},
        terminal={"type": ["Stage 5"]},
        time_key="clusters",
        batch_key="batch",
        use_rep="X_custom",
        mask_obs="keep",
        mask_var="dynamic",
        rng=None,
    )
    with ad.settings.override(allow_write_nullable_strings=True):
        getattr(simulated, f"write_{suffix}")(tmp_path / f"data.{suffix}")
    loaded = getattr(ad, f"read_{suffix}")(tmp_path / f"data.{suffix}")
    np.testing.assert_array_equal(loaded.obsm["pseudotime_samples"], simulated.obsm["pseudotime_samples"])
    np.testing.assert_equal(loaded.uns["pseudotime"], simulated.uns["pseudotime"])
    pseudodiff.tl.velocity(loaded)
    infer_pseudotime(loaded)
    assert "pseudotime_velocity" not in loaded.layers
    assert "time_key" not in loaded.uns["pseudotime"]["params"]
