"""diffusers' U-Net as the denoiser of `models.diffusion`."""

import pytest
import torch

import fnunsup as fu
from fnunsup import nn, random
from fnunsup.models import diffusion, noise_schedules
from tests.helpers import assert_close, assert_equal, normal

KEY, X = random.key(0), normal(0, 6, 1, 4, 4)


def test_the_net_gets_the_index_into_the_schedule_or_a_thousand_times_the_time_of_a_flow():
    clock = nn.Net(lambda key: {"w": torch.ones(())}, lambda params, inputs, key=None: inputs[1][:, None])
    for options, t, wanted in (
        ({}, torch.arange(1000), torch.arange(1000.0)),
        ({"schedule": noise_schedules.cosine(7)}, torch.arange(7), torch.arange(7.0)),
        ({"target": "flow"}, torch.tensor([0, 0.25, 1]), torch.tensor([0, 250.0, 1000])),
    ):
        model = diffusion.from_diffusers(clock, (1,), **options)
        denoise = diffusion.denoiser(model, diffusion.init(model, KEY, normal(0, 5, 1)))
        assert_close(denoise(torch.zeros(len(t), 1), t)[:, 0], wanted, rtol=1e-6)
    with pytest.raises(TypeError, match=r"from_module\(unet, output='sample'\)"):
        diffusion.from_diffusers(torch.nn.Identity(), (1,))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers")
def test_a_swept_unet_is_the_module_at_the_same_timesteps_and_classes():
    from diffusers import UNet2DModel

    def build():
        blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["UpBlock2D"] * 2}
        sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
        return UNet2DModel(4, 1, 1, num_class_embeds=3, dropout=0.1, **blocks, **sizes)

    model = diffusion.from_diffusers(nn.from_module(build, output="sample"), (1, 4, 4), classes=2)
    labels, t, options = torch.arange(6) % 2, torch.tensor([0, 1, 17, 500, 998, 999]), {"steps": 2, "progress": False}
    algorithm = diffusion.algorithm(model, fu.optim.sgd(0.01))
    params = fu.sweep(lambda: algorithm, (X, labels), seeds=2, **options)[1].params
    assert_close(params.net, fu.fit(random.key(1), algorithm, (X, labels), **options).params.net)
    unet = nn.to_module(build, params.average).eval()
    assert_close(diffusion.denoiser(model, params, labels)(X, t), unet(X, t, labels).sample)
    assert_close(diffusion.denoiser(model, params, guidance=0)(X, t), unet(X, t, torch.full((6,), 2)).sample)
    assert_equal(*(diffusion.sample(model, params, KEY, 2, 1, steps=2) for _ in range(2)))
