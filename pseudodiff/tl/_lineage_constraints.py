"""Validate the parameters of `tl.lineages` that constrain the tree."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pseudodiff._errors import InputError, Parameter
from pseudodiff._input.lookup import build_not_found_error, to_list
from pseudodiff._stats.lineages.constraints import TreeConstraints
from pseudodiff._stats.lineages.tree import NO_PARENT, compute_ancestor_matrix

type EdgeSpec = Iterable[Sequence[Any]] | pd.DataFrame


def get_group_names(groups: pd.Categorical | None, groupby: str | None) -> list[str]:
    """The categories of `groups` as distinct strings."""
    names = [] if groups is None else list(map(str, groups.categories))
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        parameter = Parameter("groupby", groupby)
        raise InputError(
            f"Two groups of {parameter} convert to the same string, {duplicate!r}. Give them different names.",
            parameters=[parameter],
        )
    return names


def parse_constraints(
    names: list[str],
    is_root: np.ndarray,
    *,
    edges: EdgeSpec | None = None,
    forbidden_edges: EdgeSpec | None = None,
    terminal_states: str | Sequence[Any] | None = None,
) -> TreeConstraints:
    """The constraints on the groups `names`, of which those in `is_root` [groups] are the run's `root`."""
    n_groups = len(names)
    parent = np.full(n_groups, NO_PARENT)
    is_given = np.zeros((n_groups, n_groups), bool)
    for source, target in reversed(_parse_edges(edges, "edges", names)):
        parent[target] = source
        is_given[source, target] = True
    is_forbidden = np.zeros_like(is_given)
    for source, target in _parse_edges(forbidden_edges, "forbidden_edges", names):
        is_forbidden[source, target] = True
    is_terminal = np.isin(np.arange(n_groups), _parse_terminal_states(terminal_states, names))
    constraints = TreeConstraints(parent, is_given, is_forbidden, is_terminal, is_root)
    _check_consistency(constraints, names)
    return constraints


def _parse_edges(edges: EdgeSpec | None, parameter: str, names: list[str]) -> list[list[int]]:
    """The indices in `names` of the parent and the child of each edge."""
    if edges is None:
        return []
    if isinstance(edges, pd.DataFrame):
        has_named_columns = {"parent", "child"} <= set(edges.columns)
        edges = (edges[["parent", "child"]] if has_named_columns else edges).dropna().to_numpy().tolist()
    pairs = [to_list(edge) for edge in to_list(edges)]
    for pair in pairs:
        if len(pair) != 2:
            raise InputError(
                f"`{parameter}` must be a list of (parent, child) pairs, got the element {pair!r}.",
                parameters=[parameter],
            )
    return [_get_group_indices(pair, parameter, names) for pair in pairs]


def _parse_terminal_states(terminal_states: str | Sequence[Any] | None, names: list[str]) -> list[int]:
    if terminal_states is None:
        return []
    labels = to_list(terminal_states)
    if not labels:
        raise InputError(
            f"`terminal_states` must name one or more groups, got {terminal_states!r}.", parameters=["terminal_states"]
        )
    return _get_group_indices(labels, "terminal_states", names)


def _get_group_indices(labels: list[Any], parameter: str, names: list[str]) -> list[int]:
    if not names:
        raise InputError(f"`{parameter}` names groups, so it requires `groupby`.", parameters=[parameter, "groupby"])
    for label in labels:
        if str(label) not in names:
            error = build_not_found_error("group of cells with a pseudotime is named", label, names)
            raise InputError(f"`{parameter}`: {error}", parameters=[parameter])
    return [names.index(str(label)) for label in labels]


def _check_consistency(constraints: TreeConstraints, names: list[str]) -> None:
    """Raise InputError if no tree satisfies `constraints`."""
    is_ancestor = compute_ancestor_matrix(constraints.parent, constraints.is_given)
    conflicts = (
        (constraints.is_forbidden, "is also in `forbidden_edges`"),
        (is_ancestor.T, "is part of a cycle"),
        (constraints.is_terminal[:, None], "gives a child to a group in `terminal_states`"),
        (constraints.is_root, "gives a parent to a group in the run's `root`"),
    )
    for is_conflict, description in conflicts:
        for source, target in np.argwhere(constraints.is_given & is_conflict):
            raise InputError(
                f"The edge {(names[source], names[target])!r} in `edges` {description}.",
                parameters=["edges", "forbidden_edges", "terminal_states", "root"],
            )
    for group in np.flatnonzero(constraints.is_root & constraints.is_terminal):
        raise InputError(
            f"The group {names[group]!r} is in both `terminal_states` and the run's `root`.",
            parameters=["terminal_states", "root"],
        )
