"""Column names for data that is a tree.

Its features are the leaf "x", the first of a tuple such as (x, condition), or all of a dict of like tables.
"""

from typing import TypeAlias

from fnunsup import _columns, tree
from fnunsup.tree import Tree

# By the path of a leaf, and for the features also under `FEATURES`.
Columns: TypeAlias = dict[str, _columns.Names]
FEATURES, CONDITION = "", "1"


def columns_of(data: Tree) -> Columns:
    """Of the leaves that are DataFrames, and of the features."""
    found = {path: _columns.names_of(x) for path, x in tree.paths(data).items()}
    found[FEATURES] = _columns.names_of(data) or next(map(found.get, _features(data)), None)
    return {role: names for role, names in found.items() if names}


def fitted_columns(params: Tree) -> Columns:
    found = {FEATURES: _columns.names_of(params), CONDITION: _columns.condition_of(params)}
    return {role: names for role, names in found.items() if names}


def feature_names(data: Tree) -> _columns.Names | None:
    return columns_of(data).get(FEATURES)


def in_order(data: Tree, columns: Columns, name: str, source: str = "params") -> Tree:
    """`data`, with its DataFrames in the order of `columns`, which are those of the argument `source`."""
    if not columns:
        return data
    packed = _columns.names_of(data) if isinstance(data, tuple) else None  # as from `hmm.pack`
    if packed and columns.get(FEATURES, packed) != packed:
        raise ValueError(f"`{name}` must be packed from the columns of `{source}`, in their order")
    leaves, replaced = tree.edit(data)
    wanted = dict.fromkeys(_features(data), columns.get(FEATURES)) | columns
    return replaced({path: _columns.aligned(x, wanted.get(path), name, source) for path, x in leaves.items()})


def in_fitted_order(data: Tree, params: Tree, name: str) -> Tree:
    return in_order(data, fitted_columns(params), name)


def _features(data: Tree) -> list[str]:
    paths = list(tree.paths(data))
    if isinstance(data, dict) and _columns.names_of(data):
        return paths
    return ["x"] if "x" in paths else [] if isinstance(data, dict) else paths[:1]
