"""Schedules, and every step of every sampler, against Hugging Face's diffusers."""

import importlib

import pytest
import torch

import fnunsup as fu
from fnunsup.models import samplers
from fnunsup.models.noise_schedules import cosine, linear, timesteps, zero_terminal_snr
from tests.helpers import normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:diffusers")]

KEY, START = fu.random.key(0), normal(0, 4, 3, dtype=torch.float64)
SCHEDULES = {
    "linear": (linear(), {}),
    "cosine": (cosine(), {"beta_schedule": "squaredcos_cap_v2"}),
    "zero": (zero_terminal_snr(linear()), {"rescale_betas_zero_snr": True}),
}
TARGETS = {"eps": "epsilon", "x0": "sample", "v": "v_prediction"}
PAIRS = [(name, target) for name in SCHEDULES for target in TARGETS if (name, target) != ("zero", "eps")]


def peer(name, schedule=None, **options):
    """A scheduler of diffusers; its own ᾱ is float32, so steps are compared on ours."""
    scheduler = getattr(importlib.import_module("diffusers"), name)(**options)
    if schedule is not None:
        scheduler.alphas_cumprod = schedule
    return scheduler


def network(x, t):
    return 0.9 * x + 0.3 * (x + t[:, None] / 300).sin()


def noise(step):
    return fu.random.normal(fu.random.fold_in(fu.random.split(KEY)[1], step), START.shape, dtype=torch.float64)


def assert_same_path(sample, scheduler, options=lambda i: {}, rtol=1e-6):
    ours = []
    last = sample(lambda x, t: ours.append(x) or network(x, t))
    x, theirs = START, []
    for i, t in enumerate(scheduler.timesteps):
        theirs.append(x.double())
        x = scheduler.step(network(x, t.repeat(len(x))), t, x, **options(i)).prev_sample
    torch.testing.assert_close([*ours, last], [*theirs, x.double()], rtol=rtol, atol=rtol)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(name):
    schedule, options = SCHEDULES[name]
    theirs = peer("DDIMScheduler", **options).alphas_cumprod
    torch.testing.assert_close(schedule, theirs.double(), rtol=1e-4, atol=1e-10)


@pytest.mark.parametrize("steps", [4, 50, 62])  # even, so that no time is a tie in rounding
def test_even_times(steps):
    scheduler = peer("DDIMScheduler", timestep_spacing="linspace")
    scheduler.set_timesteps(steps)
    assert timesteps(1000, steps) == scheduler.timesteps.tolist()


@pytest.mark.parametrize(("name", "target"), PAIRS)
@pytest.mark.parametrize(("eta", "clip"), [(0.0, None), (0.6, None), (0.6, (-1, 1))])
def test_ddim(name, target, eta, clip):
    schedule = SCHEDULES[name][0]
    options = {"prediction_type": TARGETS[target], "timestep_spacing": "trailing", "clip_sample": bool(clip)}
    scheduler = peer("DDIMScheduler", schedule, **options)
    scheduler.set_timesteps(10)
    steps = scheduler.timesteps.tolist()
    assert_same_path(
        lambda denoise: samplers.ddim(denoise, schedule, KEY, START, target=target, steps=steps, eta=eta, clip=clip),
        scheduler,
        lambda i: {"eta": eta, "variance_noise": noise(i), "use_clipped_model_output": bool(clip)},
    )


@pytest.mark.parametrize(("name", "target"), PAIRS)
@pytest.mark.parametrize("steps", [10, 1000])
def test_ddpm(name, target, steps, monkeypatch):
    schedule, draws = SCHEDULES[name][0], map(noise, range(steps))
    scheduler = peer("DDPMScheduler", schedule, prediction_type=TARGETS[target], timestep_spacing="linspace")
    scheduler.set_timesteps(steps)
    monkeypatch.setattr("diffusers.schedulers.scheduling_ddpm.randn_tensor", lambda *args, **kwargs: next(draws))
    options = {"target": target, "steps": steps, "clip": (-1, 1)}
    assert_same_path(lambda denoise: samplers.ddpm(denoise, schedule, KEY, START, **options), scheduler)


@pytest.mark.parametrize(("name", "target"), [pair for pair in PAIRS if pair[0] != "zero"])
def test_dpm_solver(name, target):
    """diffusers takes these steps in float32, and has no ᾱ of exactly 0 for them."""
    schedule = SCHEDULES[name][0]
    scheduler = peer("DPMSolverMultistepScheduler", schedule, prediction_type=TARGETS[target])
    scheduler.set_timesteps(20)
    options = {"target": target, "steps": scheduler.timesteps.tolist()}
    assert_same_path(
        lambda denoise: samplers.dpm_solver(denoise, schedule, KEY, START, **options), scheduler, rtol=1e-3
    )


def test_euler():
    scheduler = peer("FlowMatchEulerDiscreteScheduler")
    scheduler.set_timesteps(sigmas=[1 - i / 8 for i in range(8)])
    assert_same_path(
        lambda velocity: samplers.euler(lambda x, t: velocity(x, 1000 * t), KEY, START, steps=8), scheduler, rtol=1e-5
    )
