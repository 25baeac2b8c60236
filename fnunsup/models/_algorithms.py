"""What the network methods add around `descend`."""

from collections.abc import Callable

from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params
from fnunsup.train.protocol import Algorithm, Info, Init, State
from fnunsup.tree import Tree


def with_check(algorithm: Algorithm, check: Callable[[Tree], object]) -> Algorithm:
    """`algorithm`, after `check(data)` on all the training rows, whether or not it starts from given params."""

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        check(data)
        return algorithm.init(key, data, params)

    return algorithm._replace(init=start)


def with_average(descent: Algorithm, init: Init, follow: Callable[[Tree, Key, Tree], Tree]) -> Algorithm:
    """Each step of `descent`, then `follow(params, key, batch)`, which moves an average. Metrics keep their names."""
    both = alternate(init, descent=descent, average=map_params(follow))

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        state, info = both.step(key, state, batch)
        return state, {name.removeprefix("descent/"): value for name, value in info.items()}

    return both._replace(step=step, evaluate=descent.evaluate)
