"""The design matrix of one treatment against the control, with one row per replicate."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import orth


@dataclass(frozen=True)
class Design:
    """A linear model with an intercept, covariates and a treatment indicator."""

    is_treated: np.ndarray  # [replicates] bool; False for the control
    covariates: np.ndarray  # [replicates, columns]; may have no columns, or collinear ones

    def __getitem__(self, rows: np.ndarray) -> Design:
        return Design(self.is_treated[rows], self.covariates[rows])

    @property
    def matrix(self) -> np.ndarray:
        """Design matrix [replicates, terms]: an orthonormal basis of intercept and covariates, then the treatment."""
        nuisance_terms = np.c_[np.ones(len(self.is_treated)), self.covariates]
        return np.c_[orth(nuisance_terms, rcond=1e-9), self.is_treated]

    @property
    def group_sizes(self) -> np.ndarray:
        """[2]: the number of treatment replicates and of control replicates."""
        return np.array([self.is_treated.sum(), (~self.is_treated).sum()])

    @property
    def min_group_size(self) -> int:
        return int(self.group_sizes.min())

    @property
    def is_estimable(self) -> bool:
        """Whether the design matrix has full column rank, so that the treatment is not confounded."""
        return self.min_group_size > 0 and np.linalg.matrix_rank(self.matrix, 1e-7) == self.matrix.shape[1]

    @property
    def is_testable(self) -> bool:
        """Whether both groups are replicated and the model has residual degrees of freedom."""
        return self.min_group_size > 1 and self.is_estimable and len(self.is_treated) > self.matrix.shape[1]

    def compute_contrast(self, variance: np.ndarray) -> np.ndarray:
        """Contrast vector [replicates] of the weighted least squares treatment effect, for `variance` [replicates]."""
        sd = np.sqrt(variance)
        return np.linalg.pinv(self.matrix / sd[:, None])[-1] / sd
