"""Search 243 settings of the README's VAE over 3 seeds: in full, by successive halving, and with Optuna.

Our searches are compiled, and each is timed in a new process, from the call to the winner: halving with an empty
compiler cache and again with a full one, and the full search with a full one. Optuna has its default sampler and its
Hyperband pruner, on the same ranges and rungs, and trains 3 seeds of nn.Modules with fused Adam in each trial. Its
clock stops as soon as its best trial is within 0.1 nat of the full search's winner, which a user could not know,
or after `--patience` seconds.
Winners are judged by their mean ELBO on fresh seeds, outside the clock.
"""

import os
import tempfile
import time
from functools import partial
from types import SimpleNamespace

import harness
import numpy as np
import torch
from torch import nn
from trainers import Case
from trainers.vae import encoder_and_decoder

import fnunsup as fu
from fnunsup.models import vae

RANGES = {"beta": (0.25, 4.0), "lr": (1e-4, 1e-1)}
SEEDS, FRESH_SEEDS, TOLERANCE = 3, range(100, 116), 0.1
CASE = Case("vae", 64, 128, 8, 64, SEEDS, 2430)


def experiment(beta, lr):
    return vae.algorithm(vae.mlp(64, hidden=[128], latent=8), fu.optim.adam(lr), beta=beta)


def sweep(size, **options):
    x = fu.data.digits().x
    options |= {"steps": size.steps, "every": size.steps, "compile": size.compile, "device": size.device}
    return fu.sweep(experiment, x[:1500], held_out=x[1500:], batch_size=CASE.batch, progress=False, **options)


def our_search(size, cache, halve):
    tempfile.tempdir = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    fu.data.digits()

    def search(key):
        ranges = {name: fu.search.log_uniform(*ends) for name, ends in RANGES.items()}
        settings = fu.search.sample(fu.random.key(key), size.settings, **ranges)
        stop = fu.halving("val/elbo", "max", after=size.after) if halve else None
        return sweep(size, grid=settings, seeds=SEEDS, stop=stop).best_settings("val/elbo", "max")[0]

    return search


def quality(size, setting):
    return float(np.mean(sweep(size, grid=[setting], seeds=FRESH_SEEDS).scores("val/elbo")))


def terms(model, x):
    """The reconstruction error and the KL divergence, for a row."""
    mean, log_variance = model[0](x).chunk(2, dim=1)
    logits = model[1](mean + (0.5 * log_variance).exp() * torch.randn_like(mean))
    error = nn.functional.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    return error / len(x), 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum() / len(x)


def optuna_search(size, seed, good_enough, patience):
    """The seconds and the trials that it takes, and its winner's quality."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    train, held_out = fu.data.digits().x.to(size.device).split(1500)
    rungs = {*fu.halving("elbo", "max", after=size.after).rungs(size.steps), size.steps}

    def objective(trial):
        beta, lr = (trial.suggest_float(name, *ends, log=True) for name, ends in RANGES.items())
        models = [nn.ModuleList(encoder_and_decoder(CASE)).to(size.device) for _ in range(SEEDS)]
        optimizers = [torch.optim.Adam(model.parameters(), lr, fused=True) for model in models]
        for step in range(1, size.steps + 1):
            for model, optimizer in zip(models, optimizers, strict=True):
                error, kl = terms(model, train[torch.randint(len(train), (CASE.batch,), device=size.device)])
                optimizer.zero_grad()
                (error + beta * kl).backward()
                optimizer.step()
            if step in rungs:
                with torch.no_grad():
                    elbo = -np.mean([float(sum(terms(model, held_out))) for model in models])
                trial.report(elbo, step)
                if not np.isfinite(elbo) or (step < size.steps and trial.should_prune()):
                    raise optuna.TrialPruned
        return elbo

    torch.manual_seed(seed)
    pruner = optuna.pruners.HyperbandPruner(size.after, size.steps, reduction_factor=3)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(study_name=str(seed), direction="maximize", sampler=sampler, pruner=pruner)
    seconds, reached = 0.0, -np.inf
    while reached < good_enough and len(study.trials) < size.settings and seconds < patience:
        started = time.perf_counter()
        study.optimize(objective, n_trials=1)
        seconds += time.perf_counter() - started
        if study.trials[-1].state.name == "COMPLETE" and study.best_trial.number == study.trials[-1].number:
            reached = quality(size, study.best_params)
    return seconds, len(study.trials), reached


def main():
    parser = harness.make_parser(__doc__, "halving", quick="9 settings, 18 steps, uncompiled")
    parser.add_argument("--repeats", type=int, default=3, help="of halving and of Optuna, each with other samples")
    parser.add_argument("--patience", type=float, default=150, help="for an Optuna study (default: %(default)s s)")
    args = parser.parse_args()
    settings, steps, after, repeats = (9, 18, 2, 1) if args.quick else (243, CASE.steps, 30, args.repeats)
    size = SimpleNamespace(settings=settings, steps=steps, after=after, compile=not args.quick, device=args.device)
    metrics = {}

    def ours(name, halve, key):
        with harness.workers({name: partial(our_search, size, cache, halve)}) as call:
            seconds, winner, _ = call(name, key)
        metrics.update({f"{name}/seconds": seconds, f"{name}/elbo": quality(size, winner)})
        shown = ", ".join(f"{name}={value:.3g}" for name, value in winner.items())
        print(f"{name:24}{seconds:7.1f} s   ELBO {metrics[f'{name}/elbo']:.3f}   {shown}", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        ours("halving, empty cache", True, 0)
        ours("full search", False, 0)
        for key in range(repeats):
            ours(f"halving {key}", True, key)
    for seed in range(repeats):
        seconds, trials, elbo = optuna_search(size, seed, metrics["full search/elbo"] - TOLERANCE, args.patience)
        metrics |= {f"optuna {seed}/seconds": seconds, f"optuna {seed}/trials": trials, f"optuna {seed}/elbo": elbo}
        print(f"{f'optuna {seed}':24}{seconds:7.1f} s   ELBO {elbo:.3f}   {trials} trials", flush=True)
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
