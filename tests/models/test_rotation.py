import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fnunsup as fu
from fnunsup import nn, objectives
from fnunsup.models import rotation
from fnunsup.testing import check_objective
from tests.helpers import normal

KEY = fu.random.key(0)


def test_the_loss_is_the_cross_entropy_of_each_turn():
    def loss(weight, x):
        return objectives.rotation_prediction(lambda x: x.flatten(1) @ weight, x)

    def reference(weight, x):
        total = 0
        for turns in range(4):
            total += F.cross_entropy(x.flatten(1) @ weight, torch.full((len(x),), turns), reduction="none") / 4
            x = x.mT.flip(2)
        return total

    check_objective(loss, normal(0, 18, 4), normal(1, 7, 2, 3, 3), reference=reference)
    with pytest.raises(ValueError, match="square images"):
        loss(normal(0, 6, 4), normal(1, 7, 1, 2, 3))


def test_it_learns_which_way_is_up_and_carries_batch_statistics():
    x = 0.3 * normal(0, 200, 1, 3, 3) + torch.tensor([[2.0], [1], [0]])
    model = rotation.with_head(nn.sequential(nn.flatten, nn.batch_norm(9)), 9)
    algorithm = rotation.algorithm(model, fu.optim.adam(0.05))
    run = fu.fit(KEY, algorithm, x[50:], held_out=x[:50], steps=50, batch_size=32, progress=False)
    assert run.final("val/accuracy") == 1
    assert run.params.encoder[1]["buffers"]["mean"].tolist() == pytest.approx([1] * 9, abs=0.05)
    for turns in range(4):
        assert (rotation.predict(model, run.params, np.rot90(x[:50].numpy(), turns, (2, 3))) == turns).all()
