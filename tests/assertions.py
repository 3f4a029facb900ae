"""Assertions that several test modules share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy.sparse as sp

ANNDATA_ATTRIBUTES = ("X", "obs", "var", "layers", "obsm", "varm", "obsp", "varp", "uns")
RAW_ATTRIBUTES = ("X", "var", "varm")


def assert_adata_equal(actual, expected):
    """Assert that two in-memory AnnData objects have the same keys, dtypes and values. NaN equals NaN.

    To check that a call does not modify `adata`, pass an `adata.copy()` from before the call as `expected`.
    """
    for attribute in ANNDATA_ATTRIBUTES:
        _assert_element_equal(getattr(actual, attribute), getattr(expected, attribute), attribute)
    assert (actual.raw is None) == (expected.raw is None), "only one object has `raw`"
    if expected.raw is not None:
        for attribute in RAW_ATTRIBUTES:
            _assert_element_equal(getattr(actual.raw, attribute), getattr(expected.raw, attribute), f"raw.{attribute}")


def _assert_element_equal(actual, expected, path):
    if isinstance(expected, Mapping):
        assert set(actual) == set(expected), f"the keys of {path} differ: {set(actual) ^ set(expected)}"
        for key in expected:
            _assert_element_equal(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True, obj=path)
    elif sp.issparse(expected):
        assert type(actual) is type(expected), f"{path} is a {type(actual)}, expected {type(expected)}"
        _assert_element_equal(actual.toarray(), expected.toarray(), path)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, err_msg=path, strict=True)
    else:
        np.testing.assert_equal(actual, expected, err_msg=path)
