"""The parts of a tree that the user specifies."""

from dataclasses import dataclass

import numpy as np

from pseudodiff._stats.lineages.tree import NO_PARENT, compute_ancestor_matrix


@dataclass(frozen=True)
class TreeConstraints:
    """Constraints on a tree of groups. In each matrix, the row is the parent and the column is the child."""

    parent: np.ndarray  # [groups] the first given parent, or NO_PARENT
    is_given: np.ndarray  # [groups, groups] bool; a group has several given parents where lineages converge
    is_forbidden: np.ndarray  # [groups, groups] bool
    is_terminal: np.ndarray  # [groups] bool
    is_root: np.ndarray  # [groups] bool; all false if the root is to be inferred

    @property
    def is_permitted(self) -> np.ndarray:
        """[groups, groups] bool: the edges that may be added to the given ones."""
        is_self_loop = np.eye(len(self.parent), dtype=bool)
        return ~(self.is_forbidden | self.is_terminal[:, None] | self.is_root | is_self_loop)

    @property
    def is_candidate_parent(self) -> np.ndarray:
        """[groups + 1, groups] bool: the possible first parents of each group. The last row is no parent."""
        is_candidate = np.vstack([self.is_permitted, np.ones(len(self.parent), bool)])
        is_given_parent = np.arange(len(is_candidate))[:, None] == self.parent
        return np.where(self.parent == NO_PARENT, is_candidate, is_given_parent)

    def find_top_ancestors(self, is_selected: np.ndarray) -> np.ndarray:
        """[groups] bool: the groups without a given parent that are selected, or are given ancestors of such groups."""
        return compute_ancestor_matrix(self.parent)[:, is_selected].any(1) & (self.parent == NO_PARENT)

    def select_root(self, pseudotime: np.ndarray) -> int:
        """The earliest known root by `pseudotime` [groups], else the top ancestor of the earliest transient group."""
        earliest = np.lexsort((pseudotime, self.is_terminal, ~self.is_root))[0]
        return int(self.find_top_ancestors(np.arange(len(pseudotime)) == earliest).argmax())

    def select_groups(self, is_selected: np.ndarray) -> TreeConstraints:
        """The constraints on a subset of the groups, which must contain their given parents."""
        new_index = np.append(is_selected.cumsum() - 1, NO_PARENT)
        pairs = np.ix_(is_selected, is_selected)
        return TreeConstraints(
            parent=new_index[self.parent[is_selected]],
            is_given=self.is_given[pairs],
            is_forbidden=self.is_forbidden[pairs],
            is_terminal=self.is_terminal[is_selected],
            is_root=self.is_root[is_selected],
        )
