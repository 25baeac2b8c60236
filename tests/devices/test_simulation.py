import numpy as np
import pytest
import torch

MISTAKES = {
    "a factory without a device": lambda x: x + torch.ones(3),
    "an index from the device": lambda x: torch.ones(3)[x.long()],
    "scattered values from the host": lambda x: x.__setitem__(torch.arange(3), torch.ones(3)),
    "stacked scalars": lambda x: torch.stack([x[0], torch.tensor(1.0)]),
    "scalars under vmap": lambda x: torch.func.vmap(torch.mul)(x, torch.ones(3)),
    "a gradient": lambda x: torch.func.grad(torch.sum)(x) * torch.ones(3),
    "numpy": lambda x: x[1:].numpy(),
    "asarray": np.asarray,
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_second_device_refuses_what_the_cpu_allows(name, second_device):
    x = torch.ones(3, device=second_device)
    MISTAKES[name](x.cpu())
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MISTAKES[name](x)


def test_a_move_leaves_the_original_where_it_was(second_device):
    x = torch.ones(3)
    moved = (x.to(second_device) * torch.tensor(2.0))[torch.arange(2)]
    assert (x.device, moved.device, moved.cpu().device) == (torch.device("cpu"), second_device, torch.device("cpu"))
