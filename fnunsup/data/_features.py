"""Column names for data that is a tree. Its features are the leaf "x", or else the first; a pair is (x, condition)."""

from typing import TypeAlias

from fnunsup import _columns, tree
from fnunsup.tree import Tree

# By the role of a leaf: `FEATURES`, or else its path.
Columns: TypeAlias = dict[str, _columns.Names]
FEATURES, CONDITION = "", "1"


def columns_of(data: Tree) -> Columns:
    """Of the leaves that are DataFrames, or of data that has names as a whole."""
    if names := _columns.names_of(data):
        return {FEATURES: names}
    found = zip(_roles(data), map(_columns.names_of, tree.leaves(data)), strict=True)
    return {role: names for role, names in found if names}


def fitted_columns(params: Tree) -> Columns:
    found = {FEATURES: _columns.names_of(params), CONDITION: _columns.condition_of(params)}
    return {role: names for role, names in found.items() if names}


def feature_names(data: Tree) -> _columns.Names | None:
    return columns_of(data).get(FEATURES)


def in_order(data: Tree, columns: Columns, name: str, source: str = "params") -> Tree:
    """`data`, with its DataFrames in the order of `columns`, which are those of the argument `source`."""
    if not columns:
        return data
    if _columns.names_of(data) and FEATURES in columns:
        if isinstance(data, tuple) and _columns.names_of(data) != columns[FEATURES]:  # as from `hmm.pack`
            raise ValueError(f"`{name}` must be packed from the columns of `{source}`, in their order")
        return _columns.aligned(data, columns[FEATURES], name, source)
    leaves, rebuild = tree.flatten(data)
    roles = _roles(data)
    return rebuild(
        [_columns.aligned(x, columns.get(role), name, source) for x, role in zip(leaves, roles, strict=True)]
    )


def in_fitted_order(data: Tree, params: Tree, name: str) -> Tree:
    return in_order(data, fitted_columns(params), name)


def _roles(data: Tree) -> list[str]:
    paths = list(tree.paths(data))
    return [FEATURES if path == ("x" if "x" in paths else paths[0]) else path for path in paths]
