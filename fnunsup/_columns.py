"""Column names, which travel with fitted params and put later tables in the fitted order.

The names belong to the class of the params: a subclass of the declared named tuple, with the same fields.
So they pass through `vmap`, `grad`, `tree.map` and `_replace`, and are no leaf. Arrays have no names, and are
taken by position.
"""

import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, TypeAlias, TypeVar, cast

Names: TypeAlias = tuple[str | int, ...]
F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def names_of(value: Any) -> Names | None:
    """The columns of a DataFrame, or of a dict of like DataFrames, or those that params were fitted on."""
    if isinstance(value, dict) and all(map(_is_frame, value.values())):
        distinct = set(map(names_of, value.values()))
        return distinct.pop() if len(distinct) == 1 else None
    if isinstance(type(value), _Named):
        return type(value).fitted_columns
    return _plain(value.columns) if _is_frame(value) else None


def condition_of(params: Any) -> Names | None:
    """The columns of the condition that params were fitted with."""
    return type(params).condition_columns if isinstance(type(params), _Named) else None


def named(params: T, names: Iterable[Any] | None, condition: Iterable[Any] | None = None) -> T:
    """`params` with these names, or with none. Only a named tuple can carry them."""
    if not (isinstance(params, tuple) and hasattr(params, "_fields")):
        return params
    both = [None if own is None else _plain(own) for own in (names, condition)]
    kind = _subclass(declared(params), *both) if any(both) else declared(params)
    return params if kind is type(params) else cast(T, tuple.__new__(kind, params))


def declared(params: Any) -> Any:
    """The class of `params` as its module declares it."""
    return type(params).__base__ if isinstance(type(params), _Named) else type(params)


def aligned(x: Any, names: Names | None, argument: str = "x", source: str = "params") -> Any:
    """`x` with its columns in the order of `names`, which are those of the argument `source`."""
    if isinstance(x, dict) and names_of(x):
        return {key: aligned(table, names, argument, source) for key, table in x.items()}
    if names and hasattr(x, "iloc") and x.ndim == 1 and len(x) == len(names) and set(_plain(x.index)) == set(names):
        return aligned(x.to_frame().T, names, argument, source).iloc[0]  # one row of a table
    if names is None or not _is_frame(x) or (own := _plain(x.columns)) == names:
        return x
    place = {name: i for i, name in enumerate(own)}
    if place.keys() == set(names) and len(place) == len(own) == len(names):
        return x.iloc[:, [place[name] for name in names]]
    for numbered, other in (own, names), (names, own):  # pandas numbers the columns of an array that had no names
        if numbered == tuple(range(len(numbered))) and any(isinstance(name, str) for name in other):
            return x
    faults = {
        "lacks": [name for name in names if name not in place],
        "also has": sorted(place.keys() - set(names), key=place.__getitem__),
    }
    listed = " and ".join(f"{verb} {reprlib.repr(columns)}" for verb, columns in faults.items() if columns)
    raise ValueError(
        f"`{argument}` must have the columns of `{source}`, but {listed or 'repeats a name, in another order'}; "
        f"select or rename its columns, or pass {argument}.to_numpy() to match them by position"
    )


def check_row_order(x: Any, weights: Any, name: str = "weights") -> None:
    """Refuse a Series that has the row labels of the DataFrame `x` in another order.

    The labels are right if one of the two was sorted later, and the positions if the Series was made from an array.
    """
    if not (_is_frame(x) and hasattr(weights, "iloc")) or (own := weights.index).equals(x.index):
        return
    if len(own) == len(x) and set(own) == set(x.index):
        raise ValueError(
            f"`{name}` has the row labels of the table in another order; pass {name}.reindex(table.index) to match "
            f"them by label, or {name}.to_numpy() to match them by position"
        )


def matched(*arguments: str) -> Callable[[F], F]:
    """Decorate a function of params or tables. The first of `arguments` that has names orders the later ones.

    One called "condition" is put in the order of the condition that the first, params, were fitted with.
    Any `weights` go through `check_row_order`.
    """

    def decorate(fn: F) -> F:
        places = _places(fn, arguments)

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            names, source = None, ""
            for argument, place in places.items():
                if (at := place if place in given else argument) not in given:
                    continue
                check_row_order(given[at], kwargs.get("weights"))
                if argument == "condition":
                    params = given.get(places[arguments[0]], given.get(arguments[0]))
                    given[at] = aligned(given[at], condition_of(params), argument, "the condition in training")
                elif names is None:
                    names, source = names_of(given[at]), argument
                else:
                    given[at] = aligned(given[at], names, argument, source)
            return fn(*(given[i] for i in range(len(args))), **{name: given[name] for name in kwargs})

        return cast(F, call)

    return decorate


def fitted_on(argument: str) -> Callable[[F], F]:
    """Decorate a function that gives params. They get the names of `argument`, or else of params that it was given.

    Any `weights` go through `check_row_order`.
    """

    def decorate(fn: F) -> F:
        (place,) = _places(fn, [argument]).values()

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            sources = [given.get(place, given.get(argument)), *(x for x in given.values() if not _is_frame(x))]
            check_row_order(sources[0], kwargs.get("weights"))
            names, params = next(filter(None, map(names_of, sources)), None), fn(*args, **kwargs)
            return named(params, names) if names else params

        return cast(F, call)

    return decorate


class _Named(type):
    """Trees have one structure if their classes are equal. So params with names and without can be mapped together."""

    fitted_columns: Names | None
    condition_columns: Names | None

    def __eq__(cls, other: object) -> bool:
        if isinstance(other, _Named):
            return all(
                getattr(cls, x) == getattr(other, x) for x in ("__base__", "fitted_columns", "condition_columns")
            )
        return other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


@functools.lru_cache(maxsize=256)
def _subclass(kind: Any, names: Names | None, condition: Names | None) -> Any:
    def reduce(params: Any) -> tuple[Any, ...]:  # for pickle and copy, which cannot find this class by its name
        return named, (named(params, None), names, condition)

    same = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    columns = {"fitted_columns": names, "condition_columns": condition}
    return _Named(kind.__name__, (kind,), {**same, **columns, "__slots__": (), "__reduce__": reduce})


def _places(fn: Callable[..., Any], arguments: Iterable[str]) -> dict[str, int | None]:
    """The position of each argument, or None if it is given only by keyword."""
    parameters = inspect.signature(fn).parameters
    positional = [name for name, own in parameters.items() if own.kind is own.POSITIONAL_OR_KEYWORD]
    return {name: positional.index(name) if parameters[name].name in positional else None for name in arguments}


def _is_frame(x: Any) -> bool:
    return hasattr(x, "iloc") and x.ndim == 2


def _plain(columns: Iterable[Any]) -> Names:
    """As whole numbers and text, which a file can hold."""
    return tuple(
        str(name) if isinstance(name, str) or not isinstance(name, Integral) else int(name) for name in columns
    )
