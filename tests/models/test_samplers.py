import math
from functools import partial

import pytest
import torch

import fnunsup as fu
from fnunsup.models import noise_schedules, samplers
from fnunsup.models.noise_schedules import cosine, linear, timesteps, zero_terminal_snr
from tests.helpers import assert_close, assert_equal, normal
from tests.models.exact_denoisers import LINE, PLANE

KEY = fu.random.key(0)
SCHEDULES = {"linear": linear(), "cosine": cosine(), "zero": zero_terminal_snr(linear())}
COSINE, ZERO = SCHEDULES["cosine"], SCHEDULES["zero"]
SAMPLERS = [samplers.ddpm, samplers.ddim, partial(samplers.ddim, eta=0.5), samplers.dpm_solver]
ROWS = 3000
NOISE_LEVEL = 1.95 / math.sqrt(ROWS)  # true samples pass this Kolmogorov-Smirnov distance once in 1,000 tries


# Schedules


def test_published_schedules():
    assert linear()[[0, -1]].tolist() == pytest.approx([0.9999, 4.0358e-5], rel=1e-4)
    curve = [math.cos((u + 0.008) / 1.008 * math.pi / 2) ** 2 for u in (0, 0.5)]
    assert COSINE[499].item() == pytest.approx(curve[1] / curve[0])
    assert (COSINE[-1] / COSINE[-2]).item() == pytest.approx(0.001)
    assert ZERO[0].item() == pytest.approx(0.9999)
    assert ZERO[-1] == 0
    assert linear(2, start=0.1, end=0.5).tolist() == pytest.approx([0.9, 0.45])


@pytest.mark.parametrize("make", [linear, cosine])
@pytest.mark.parametrize("times", [2, 10, 50, 4000])
def test_a_schedule_of_any_length_has_betas_below_one_and_loses_the_signal(make, times):
    schedule = make(times)
    beta = 1 - schedule / torch.cat([torch.ones(1), schedule[:-1]])
    assert len(schedule) == times
    assert 0 < beta.min() <= beta.max() < 1
    assert schedule[-1] < 2e-3


def test_a_grid_has_exactly_the_steps_asked_for():
    assert timesteps(1000, 4) == [999, 666, 333, 0]
    assert timesteps(1000, 1) == [999]
    for power in 1, 2:
        for steps in 2, 61, 103, 999, 1000:
            grid = timesteps(1000, steps, power=power)
            assert (len(grid), grid[0], grid[-1]) == (steps, 999, 0)
            assert grid == sorted(set(grid), reverse=True)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("steps", [1, 4, 61, 103])
def test_a_sampler_calls_the_denoiser_once_a_step(sampler, steps):
    seen = []
    sampler(lambda x, t: seen.append(t.tolist()) or x, COSINE, KEY, (2, 1), target="v", steps=steps)
    assert (len(seen), len({t for t, _ in seen}), seen[0]) == (steps, steps, [999, 999])


# With the exact denoiser


@pytest.mark.parametrize(("schedule", "target"), [("linear", "x0"), ("cosine", "eps"), ("zero", "v")])
@pytest.mark.parametrize(
    "sampler",
    [partial(samplers.ddpm, steps=150), samplers.ddim, samplers.dpm_solver],
    ids=["ddpm", "ddim", "dpm"],
)
def test_every_sampler_recovers_a_mixture(sampler, schedule, target):
    schedule = SCHEDULES[schedule]
    x = sampler(PLANE.denoiser(schedule, target), schedule, KEY, (ROWS, 2), target=target)
    assert x.dtype == torch.float32
    assert PLANE.distance(x) < NOISE_LEVEL


@pytest.mark.slow
def test_ddpm_through_every_time_recovers_a_mixture():
    assert PLANE.distance(samplers.ddpm(PLANE.denoiser(COSINE, "eps"), COSINE, KEY, (ROWS, 2))) < NOISE_LEVEL


@pytest.mark.parametrize("solver", [samplers.euler, samplers.midpoint])
def test_every_solver_of_the_flow_recovers_a_mixture(solver):
    assert PLANE.distance(solver(PLANE.velocity, KEY, (ROWS, 2))) < NOISE_LEVEL


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("sampler", [samplers.ddim, samplers.dpm_solver])
def test_the_default_steps_move_no_quantile_far(sampler, name):
    """The error of the steps alone, so no lucky key can hide it. DDIM in 50 steps has up to 0.021."""
    schedule, mixture = SCHEDULES[name], LINE._replace(deviations=torch.tensor([0.2, 0.3]).double())
    start, axis = torch.linspace(-2.5, 2.5, 101).double()[:, None], torch.ones(1).double()
    x = sampler(mixture.denoiser(schedule, "v"), schedule, KEY, start, target="v")
    assert (mixture.cdf(x, axis) - mixture.cdf(start, axis, schedule[-1])).abs().max() < NOISE_LEVEL / 3


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("deviation", [0.01, 0.05, 0.3])
def test_dpm_solver_in_few_steps_does_not_overshoot_and_keeps_up_with_ddim(name, deviation):
    schedule, mixture = SCHEDULES[name], LINE._replace(deviations=torch.full((2,), deviation).double())
    start, axis = torch.special.ndtri((torch.arange(100).double() + 0.5) / 100)[:, None], torch.ones(1).double()
    points = torch.linspace(-3, 3, 6001).double()[:, None]
    exact = points[torch.searchsorted(mixture.cdf(points, axis), mixture.cdf(start, axis, schedule[-1]))]
    for steps in 3, 4, 5, 7, 10:
        x, first_order = (
            sampler(mixture.denoiser(schedule, "v"), schedule, KEY, start, target="v", steps=steps)
            for sampler in (samplers.dpm_solver, samplers.ddim)
        )
        assert x.max() - x.min() < 1.04 * (exact.max() - exact.min())
        assert (x - exact).abs().mean() < 1.15 * (first_order - exact).abs().mean()


def test_too_few_steps_fail_that_measure():
    assert (
        PLANE.distance(samplers.ddim(PLANE.denoiser(COSINE, "v"), COSINE, KEY, (ROWS, 2), target="v", steps=6)) > 0.07
    )


def order(solve, alpha_bar, steps):
    """In one dimension the exact flow keeps each point's quantile, so the error is known without a finer solution."""
    start, axis = torch.linspace(-2, 2, 41, dtype=torch.float64)[:, None], torch.ones(1, dtype=torch.float64)
    wanted = LINE.cdf(start, axis, alpha_bar)
    coarse, fine = ((LINE.cdf(solve(start, steps=n), axis) - wanted).abs().mean() for n in (steps, 4 * steps))
    return math.log(coarse / fine, 4)


@pytest.mark.parametrize("make", [linear, cosine])
@pytest.mark.parametrize(("sampler", "wanted"), [(samplers.ddim, 1), (samplers.dpm_solver, 2)])
def test_order_of_convergence(sampler, wanted, make):
    # Fine enough that rounding the times adds no error. The last tenth is left out, since there the
    # cosine's log SNR runs off to −∞, and more steps do not shorten the first strides.
    schedule = make(100_000)[:90_000]
    solve = partial(sampler, LINE.denoiser(schedule, "v"), schedule, KEY, target="v")
    assert order(solve, schedule[-1], 40) == pytest.approx(wanted, abs=0.25)


@pytest.mark.parametrize(("solver", "wanted"), [(samplers.euler, 1), (samplers.midpoint, 2)])
def test_order_of_convergence_of_the_flow(solver, wanted):
    assert wanted - 0.1 < order(partial(solver, LINE.velocity, KEY), 0.0, 20) < 2 * wanted


def test_guidance_between_two_gaussians_extrapolates_their_means():
    def gaussian(mean):
        return LINE._replace(means=torch.full((2, 1), mean).double(), deviations=torch.full((2,), 0.5).double())

    def sample(guidance):
        denoise = samplers.guided(gaussian(1).denoiser(COSINE, "v"), gaussian(-0.5).denoiser(COSINE, "v"), guidance)
        return samplers.dpm_solver(denoise, COSINE, KEY, torch.zeros(1, 1), target="v")[0, 0]

    assert torch.func.vmap(sample)(torch.tensor([0.0, 1, 3])).tolist() == pytest.approx([-0.5, 1, 4], rel=1e-2)


# Little or no signal


def test_zero_signal_at_the_last_step():
    x, half = torch.tensor([[0.7]]), lambda x, t: torch.full_like(x, 0.5)
    assert samplers.ddim(half, ZERO, KEY, x, target="v", steps=1).item() == -0.5
    for sampler in [*SAMPLERS, partial(samplers.ddim, eta=1.0)]:
        assert sampler(half, ZERO, KEY, x, target="v", steps=5).isfinite().all()
        with pytest.raises(ValueError, match="ends at ᾱ = 0, where the 'eps' target"):
            sampler(half, ZERO, KEY, x, target="eps", steps=5)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_small_error_in_the_noise_is_not_blown_up_by_the_cosine_schedule(sampler):
    exact = PLANE.denoiser(COSINE, "eps")
    x = sampler(lambda x, t: exact(x, t) + 0.01, COSINE, KEY, (500, 2), steps=25)
    assert PLANE.distance(x) < 0.12
    unguarded = samplers.ddim(lambda x, t: exact(x, t) + 0.01, COSINE, KEY, normal(0, 500, 2), steps=25)
    assert PLANE.distance(unguarded) > 0.5


def test_a_schedule_that_keeps_much_signal_is_warned_of():
    with pytest.warns(UserWarning, match="starts from pure noise at ᾱ = 0.36"):
        samplers.ddim(lambda x, t: x, linear(100, start=1e-4, end=0.02), KEY, (2, 2), steps=2)


def test_clipping_bounds_every_sampler():
    clip = (torch.tensor([-0.5, 0.0]), 1.0)
    results = [
        sampler(PLANE.denoiser(COSINE, "eps"), COSINE, KEY, (200, 2), steps=8, clip=clip) for sampler in SAMPLERS
    ]
    results += [
        solver(PLANE.velocity, KEY, (200, 2), steps=8, clip=clip) for solver in (samplers.euler, samplers.midpoint)
    ]
    for x in results:
        assert x.amin(0).tolist() == pytest.approx([-0.5, 0], abs=1e-6)
        assert x.max() == pytest.approx(1) and x.max() <= 1


# Under vmap


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampling_batches_over_keys_and_schedules(sampler):
    def sample(key, end):
        schedule = linear(100, end=end)
        return sampler(PLANE.denoiser(schedule, "eps"), schedule, key, (5, 2), steps=8)

    keys, ends = fu.random.split(KEY, 3), torch.tensor([0.15, 0.2, 0.4])
    batched = torch.func.vmap(sample)(keys, ends)
    assert_close(batched, torch.stack([sample(*pair) for pair in zip(keys, ends, strict=True)]), atol=1e-3)
    assert not torch.allclose(batched[0], sample(keys[1], ends[0]), atol=0.01)


def test_eta_runs_from_no_noise_to_ddpm():
    start, denoise = normal(0, 5, 2), PLANE.denoiser(COSINE, "v")
    sample = partial(samplers.ddim, denoise, COSINE, start=start, target="v", steps=6)
    assert_equal(sample(KEY), sample(fu.random.key(1)))
    both = torch.func.vmap(lambda eta: sample(KEY, eta=eta))(torch.tensor([0.0, 1.0]))
    assert_close(both, torch.stack([sample(KEY), samplers.ddpm(denoise, COSINE, KEY, start, target="v", steps=6)]))


def ddim(denoise=lambda x, t: x, schedule=COSINE, start=(3, 2), **options):
    return samplers.ddim(denoise, schedule, KEY, start, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(10, end=2.0), r"`end` must be in \(0, 1\)"),
        (lambda: noise_schedules.checked(cosine), "`schedule` must be a tensor"),
        (lambda: ddim(schedule=torch.linspace(1e-4, 0.02, 100)), "from β it is"),
        (lambda: ddim(schedule=torch.linspace(1, 0, 100)), "from below 1"),
        (lambda: ddim(steps=1001), "`steps` must be at most the 1000 times"),
        (lambda: ddim(steps=[0, 500, 999]), "falling times"),
        (lambda: ddim(steps=[1000, 0]), "from at most 999"),
        (lambda: ddim(start=3), "`start` must be a shape"),
        (lambda: ddim(eta=1.5), r"`eta` must be in \[0, 1\]"),
        (lambda: ddim(clip=1.0), "`clip` must be the pair"),
        (lambda: ddim(clip=(1, -1)), "low is above its high"),
        (lambda: ddim(target="noise"), "`target` must be one of"),
        (lambda: ddim(lambda x, t: x[:, :1]), "`prediction` is"),
        (lambda: samplers.euler(lambda x, t: x[:, :1], KEY, (3, 2)), "`prediction` is"),
        (lambda: samplers.guided(torch.add, torch.add, -1), "`guidance` must be in"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
