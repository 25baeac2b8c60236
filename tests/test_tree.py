import collections

import pytest
import torch

from fnunsup import State, tree


def test_paths_name_every_kind_of_container():
    nested = State({"a": [1, (2, 3)]}, {7: 4})
    assert tree.paths(nested) == {"params/a/0": 1, "params/a/1/0": 2, "params/a/1/1": 3, "carry/7": 4}
    assert list(tree.paths(nested).values()) == tree.leaves(nested)
    assert tree.replace(nested, {"params/a/1/1": 9}) == State({"a": [1, (2, 9)]}, {7: 4})


def test_a_tokenizers_result_is_a_dict():
    batch = collections.UserDict(input_ids=torch.arange(3))
    assert tree.take((batch,), 1) == ({"input_ids": 1},) and type(tree.take(batch, 1)) is dict


def test_dicts_are_matched_by_key_whatever_their_order():
    assert tree.map(lambda x, y: x - y, {"a": 5, "b": 7}, {"b": 1, "a": 2}) == {"a": 3, "b": 6}


def test_take_undoes_stack():
    stacked = tree.stack([{"w": torch.full((2,), i)} for i in range(3)])
    assert tree.rows(stacked) == 3
    assert tree.take(stacked, 1)["w"].tolist() == [1, 1]


def test_unknown_and_ambiguous_paths_are_refused():
    with pytest.raises(ValueError, match=r"no leaf at \['b'\]"):
        tree.replace({"a": 1}, {"b": 2})
    with pytest.raises(ValueError, match="same path"):
        tree.paths({"a/b": 1, "a": {"b": 2}})
