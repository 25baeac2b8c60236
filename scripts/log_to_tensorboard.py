"""Watch a sweep as it trains: install tensorboard, run this, then `tensorboard --logdir out/log_to_tensorboard`."""

from _experiment import make_parser, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import vae

args = make_parser(__doc__, quick="a few steps").parse_args()
_, sweep = training_on(args.device)


def name(config):
    return "/".join(f"{key}={value}" for key, value in config.items())


def experiment(beta):
    return vae.algorithm(vae.mlp(64, hidden=[128], latent=8), fu.optim.adam(3e-3), beta=beta)


x = fu.data.digits().x
length = {"steps": 20, "every": 10} if args.quick else {"steps": 2000}
log = fu.callbacks.tensorboard(args.out)
runs = sweep(
    experiment, x[:1500], held_out=x[1500:], seeds=2, grid={"beta": [1, 4]}, batch_size=64, callback=log, **length
)
write_metrics(args.out, {name(run.config): run.final("val/elbo") for run in runs})
