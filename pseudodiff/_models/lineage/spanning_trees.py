"""The distribution over spanning arborescences in which a tree's weight is the product of its edge weights.

Edge matrices have shape [..., nodes + 1, nodes]. The row is the parent and the column is the child. The last row is a
virtual parent of the root and of disconnected nodes.
"""

import torch
from torch import Tensor

from pseudodiff._models.lineage.network import PairPredictions


def compute_edge_weights(predictions: PairPredictions, is_root: Tensor) -> Tensor:
    """The edge weights, normalized over the parents of each node. `is_root` is a mask of shape [..., nodes]."""
    n_nodes = is_root.shape[-1]
    logits = torch.cat([predictions.parent_logit, predictions.disconnected_logit[..., None, :]], -2).double()
    is_self_loop = torch.eye(n_nodes + 1, n_nodes, dtype=torch.bool, device=logits.device)
    weights = (logits.masked_fill(is_self_loop, -torch.inf).softmax(-2) + 1e-9) * ~is_self_loop
    is_virtual_parent = torch.arange(n_nodes + 1, device=logits.device) == n_nodes
    return torch.where(is_root[..., None, :], is_virtual_parent[:, None], weights)


def build_laplacian(weights: Tensor) -> Tensor:
    """The Laplacian [..., nodes, nodes]. By the matrix-tree theorem, its determinant is the weight of all trees."""
    return torch.diag_embed(weights.sum(-2)) - weights[..., :-1, :]


def compute_edge_marginals(weights: Tensor) -> Tensor:
    """The marginal probability [nodes + 1, nodes] of each edge: the weight fraction of the trees that contain it."""
    inverse = torch.linalg.inv(build_laplacian(weights))
    padded_transpose = torch.nn.functional.pad(inverse.T, (0, 0, 0, 1))
    return (weights * (inverse.diagonal() - padded_transpose)).clamp(0, 1)
