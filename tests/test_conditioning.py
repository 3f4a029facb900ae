"""Parsing of cell selections, masks, time points, batches and embeddings."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import torch

import pseudodiff
from pseudodiff import InputError
from pseudodiff._errors import LabelSelection, Parameter
from pseudodiff._inference.context import select_context_set
from pseudodiff._input.conditioning import parse_conditioning, parse_mask
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import resolve_layers
from pseudodiff._input.lookup import get_gene_indices, resolve_cell_mask
from pseudodiff._input.sampling import subsample_context_rows
from pseudodiff._input.timepoints import rank_timepoints
from pseudodiff._models.joint.cells import Conditioning

IS_FIRST_TWO = np.arange(6) < 2


@pytest.fixture
def small_adata():
    obs = pd.DataFrame(
        {
            "type": pd.Categorical(["stem", "stem", "a", "a", "b", "b"]),
            "leiden": list("001122"),
            "day": [0.0, 0.0, 1.0, 1.0, 2.0, np.nan],
            "early": IS_FIRST_TWO,
        },
        index=list("uvwxyz"),
    )
    obsm = {"with_nan": np.where(IS_FIRST_TWO, np.nan, np.arange(6))[:, None], "constant": np.ones((6, 2))}
    return ad.AnnData(obs=obs, var=pd.DataFrame(index=[f"Ins{i}" for i in range(20)]), obsm=obsm)


@pytest.mark.parametrize(
    "spec",
    [
        ["u", "v"],
        {"v", "u"},
        pd.Index(["u", "v", "u"]),
        IS_FIRST_TWO,
        list(IS_FIRST_TWO),
        pd.Series(IS_FIRST_TWO[::-1], index=list("zyxwvu")),
        pd.Series(IS_FIRST_TWO, dtype="boolean"),
        "early",
        {"type": "stem"},
        {"leiden": 0},
        {"day": "0"},
        {"type": ["stem", "a"], "day": 0},
    ],
)
def test_equivalent_cell_specs_give_same_mask(small_adata, spec):
    np.testing.assert_array_equal(resolve_cell_mask(small_adata, spec), IS_FIRST_TWO)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": "absent"}, "`root`: No cell named 'absent'"),
        ({"root": "stem"}, "pass {'type': 'stem'}"),
        ({"root": 3}, r"obs_names\[i\]"),
        ({"root": []}, "empty"),
        ({"root": {"kind": "stem"}}, "No adata.obs column 'kind'.*'type'"),
        ({"root": {"type": "Stem"}}, "'Stem'.*'stem'"),
        ({"root": {"type": "a", "day": 0}}, "matches no cell"),
        ({"root": np.ones(6, bool)}, "every cell"),
        ({"terminal": IS_FIRST_TWO[:3]}, "`terminal`: The mask has shape"),
        ({"root": "early", "terminal": "u"}, "also in `root`"),
        ({"time_key": "type"}, "Cannot infer the order"),
        ({"time_key": "hour"}, "`time_key`: No adata.obs column"),
        ({"batch_key": "day"}, "1 cells have no batch"),
        ({"batch_key": "type"}, "3 distinct values"),
        ({"use_rep": "X_scVI"}, "`use_rep`: No embedding"),
        ({"use_rep": "with_nan"}, "NaN or infinite for 2 cells"),
        ({"use_rep": "constant"}, "constant across cells"),
    ],
)
def test_invalid_conditioning_raises(small_adata, options, message):
    with pytest.raises(InputError, match=message):
        parse_conditioning(small_adata, np.ones(6, bool), **options)


def test_conditioning_is_validated_on_unmasked_cells_only(small_adata):
    assert parse_conditioning(small_adata, ~IS_FIRST_TWO, use_rep="with_nan").embedding.shape == (6, 1)
    with pytest.raises(InputError, match="`mask_obs` excludes all 1 selected cells"):
        parse_conditioning(small_adata, ~IS_FIRST_TWO, root="u")


@pytest.mark.parametrize(
    ("mask", "message"), [("day", "only True and False"), ([0, 1, 2, 3, 4, 5], "only True"), ([False] * 6, "keep")]
)
def test_invalid_mask_raises(small_adata, mask, message):
    with pytest.raises(InputError, match=message):
        parse_mask(small_adata, "obs", mask)


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ({"root": "early", "terminal": "u"}, (Parameter("terminal"), Parameter("root"))),
        ({"root": "stem"}, (Parameter("root"), LabelSelection("type", "stem"))),
    ],
)
def test_conditioning_errors_declare_their_parameters(small_adata, options, parameters):
    with pytest.raises(InputError) as raised:
        parse_conditioning(small_adata, np.ones(6, bool), **options)
    assert raised.value.parameters == parameters


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_unknown_or_duplicate_names_raise(small_adata):
    np.testing.assert_array_equal(get_gene_indices(small_adata, ["Ins3", "Ins1", "Ins3"]), [3, 1, 3])
    with pytest.raises(InputError, match="Closest matches: 'Ins2'"):
        get_gene_indices(small_adata, "INS2")
    small_adata.obs_names = list("uuwxyz")
    assert resolve_cell_mask(small_adata, "w").sum() == 1
    with pytest.raises(InputError, match="obs_names_make_unique"):
        resolve_cell_mask(small_adata, "u")


@pytest.mark.parametrize(
    "labels",
    [
        [10, 2, None, 9.5],
        pd.array([10, 2, None, 9], "Int64"),
        ["day 10", "Day 2", "nan", "day9"],
        ["E10", "E8.25", None, "E9.5"],
        ["day-10", "day-2", "", "day-9"],
        ["day 0", "day -3", None, "day -1"],
        ["10 days", "1 day", "NA", "2 days"],
        pd.Categorical(["late", "early", None, "mid"], ["early", "mid", "late", "unused"], ordered=True),
        pd.to_datetime(["2021-01-01", "2020-03-01", None, "2020-12-01"]),
    ],
)
def test_timepoints_are_converted_to_midranks(labels):
    np.testing.assert_allclose(rank_timepoints(pd.Series(labels)), [5 / 6, 1 / 6, np.nan, 3 / 6])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["E18", "P0"], "Cannot infer the order"),
        (["12h", "2d"], "Cannot infer the order"),
        (["d1_rep2", "d2_rep1"], "Cannot infer the order"),
        (["d1", "adult"], "Cannot infer the order"),
        (pd.Categorical(["d2", "d10"], ordered=True), "alphabetically"),
        ([3, 3, None], "fewer than two"),
        ([3, np.inf], "infinite"),
    ],
)
def test_unorderable_timepoints_raise(labels, message):
    with pytest.raises(InputError, match=message):
        rank_timepoints(pd.Series(labels))


@pytest.mark.parametrize("seed", range(3))
def test_context_subsample_contains_root_terminal_and_all_batches(seed):
    cell_indices = torch.arange(50_000)
    conditioning = Conditioning(
        root=cell_indices == 7, terminal=cell_indices == 9, batch=(cell_indices - 49_990).clamp(min=0)
    )
    rows = subsample_context_rows(cell_indices.numpy() % 100 != 0, conditioning, 500, seed)
    assert len(np.unique(rows)) == 500
    assert (rows % 100 != 0).all()
    assert {7, 9} <= set(rows)
    assert set(conditioning.batch[rows].tolist()) == set(range(10))
    assert abs(np.median(rows) - 25_000) < 4000


def test_context_set_reaches_full_size_when_most_cells_are_empty(simulated):
    padded_layers = {name: np.kron(simulated.layers[name].toarray(), np.eye(5, 1)) for name in ("spliced", "unspliced")}
    adata = ad.AnnData(padded_layers["spliced"], layers=padded_layers)
    context_set = select_context_set(CountReader(adata, resolve_layers(adata)), seed=0, max_cells=100)
    assert len(context_set.rows) == 100
    assert (context_set.rows % 5 == 0).all()
    expected = padded_layers["unspliced"][np.ix_(context_set.rows, context_set.input_transform.gene_indices)]
    np.testing.assert_array_equal(context_set.cells.unspliced, expected)


def test_empty_root_cells_raise_and_empty_batch_is_accepted(simulated):
    is_empty = np.arange(300) < 10
    for name in ("spliced", "unspliced"):
        simulated.layers[name] = simulated.layers[name].toarray() * ~is_empty[:, None]
    with pytest.raises(InputError, match="`root`: The selected cells have no counts"):
        pseudodiff.tl.pseudotime(simulated, root=is_empty)
    simulated.obs["batch"] = np.where(is_empty, 1, np.arange(300) % 2 * 2)
    pseudodiff.tl.pseudotime(simulated, batch_key="batch", n_samples=4)
    assert simulated.obs["pseudotime_mean"].notna().all()
