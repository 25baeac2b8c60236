"""A whole study: sample a VAE's settings, prune the bad ones, confirm the best on fresh seeds, and write the table."""

from _experiment import make_parser, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import vae

args = make_parser(__doc__, quick="9 settings, for a few steps").parse_args()
_, sweep = training_on(args.device)
n, steps = (9, 30) if args.quick else (243, 2430)
train, validation, test = fu.data.digits().x.split([1200, 300, 297])


def experiment(lr, beta):
    return vae.algorithm(vae.mlp(64, hidden=[128], latent=8), fu.optim.adam(lr), beta=beta)


ranges = {"lr": fu.search.log_uniform(1e-4, 1e-1), "beta": fu.search.log_uniform(0.25, 4)}
settings = fu.search.sample(fu.random.key(0), n, **ranges)
options = {"steps": steps, "batch_size": 64, "compile": not args.quick}
halving = fu.halving("val/elbo", "max", after=10 if args.quick else 90)
search = sweep(experiment, train, held_out=validation, seeds=3, grid=settings, stop=halving, **options)
fu.plot.search(search, "val/elbo", "max")[0].figure.savefig(args.out / "search.png")

# The winners' scores include the luck that made them win, so measure them again with other seeds and rows.
finalists = search.best_settings("val/elbo", "max", 3)
final = sweep(experiment, train, held_out=test, seeds=range(100, 110), grid=finalists, **options)
metrics, headers = {"val/elbo": "max", "val/kl": None}, {"val/elbo": "Test ELBO", "val/kl": "KL", "beta": "β"}
print(final.table(metrics, headers=headers))
(args.out / "table.tex").write_text(final.table(metrics, headers=headers, format="latex"), encoding="utf-8")

winner = finalists[0]
write_metrics(args.out, winner | {"test/elbo": fu.stats.mean(final.select(**winner).scores("val/elbo")).value})
