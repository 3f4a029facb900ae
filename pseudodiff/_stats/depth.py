"""The dependence of the sampling variance of normalized expression on sequencing depth."""

import numpy as np
import scipy.sparse as sp


def estimate_count_units(expression: sp.csr_matrix) -> np.ndarray:
    """[cells]: the value of one count in normalized `expression` [cells, genes], which is inverse to the cell's depth.

    The Poisson variance of a value is its expectation times this unit. The estimate is the cell's smallest positive
    value, and is 0 for an empty cell.
    """
    is_nonempty = np.diff(expression.indptr) > 0
    positive_values = np.where(expression.data > 0, expression.data, np.inf)
    units = np.zeros(expression.shape[0])
    units[is_nonempty] = np.minimum.reduceat(positive_values, expression.indptr[:-1][is_nonempty])
    return np.nan_to_num(units, posinf=0)
