"""Column names for data that is a tree, such as the pair (x, y). Its features are the leaf "x", or else the first."""

from fnunsup import _columns, tree
from fnunsup.tree import Tree


def feature_names(data: Tree) -> _columns.Names | None:
    return _columns.names_of(tree.paths(data).get(features_path(data)))


def in_fitted_order(data: Tree, params: Tree, name: str) -> Tree:
    """`data`, with the columns of its features in the order that `params` were fitted on."""
    if (names := _columns.names_of(params)) is None or feature_names(data) is None:
        return data
    path = features_path(data)
    return tree.replace(data, {path: _columns.aligned(tree.paths(data)[path], names, name)})


def features_path(data: Tree) -> str:
    paths = tree.paths(data)
    return "x" if "x" in paths else next(iter(paths), "")
