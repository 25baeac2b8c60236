"""Train an LSTM or a GRU to predict the next value of a series, for 8 seeds: one sweep, against a loop over the seeds.

Both train the same module with Adam on batches of 32 series of 32 times. The loop has torch's own recurrent kernels and
its fused Adam. The time includes all set-up. The target: the sweep is no slower than the loop.
"""

import statistics
from functools import partial

import harness
import torch

import fnunsup as fu

FEATURES, TIMES, BATCH, SEEDS, LR = 8, 32, 32, 8, 1e-3
STEPS = {32: 200, 128: 80, 256: 30}  # for each width


class Forecaster(torch.nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.recurrent = getattr(torch.nn, kind)(FEATURES, width, batch_first=True)
        self.head = torch.nn.Linear(width, FEATURES)

    def forward(self, x):
        return self.head(self.recurrent(x)[0])


def losses(predict, x):
    return (predict(x[:, :-1]) - x[:, 1:]).square().mean((1, 2))


def sweep(build, x, steps):
    net = fu.nn.from_module(build)

    def loss(params, key, batch):
        return losses(lambda x: net.apply(params, x, key), batch), {}

    algorithm = fu.descend(loss, lambda key, x: net.init(key), fu.optim.adam(LR))
    runs = fu.sweep(lambda: algorithm, x, seeds=SEEDS, steps=steps, batch_size=BATCH, progress=False)
    return statistics.mean(float(run.history["loss"][-1]) for run in runs)


def loop(build, x, steps):
    last = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        module = build().to(x.device)
        optimizer = torch.optim.Adam(module.parameters(), LR, fused=True)
        for _ in range(steps):
            loss = losses(module, x[torch.randint(len(x), (BATCH,))]).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        last.append(loss.item())
    return statistics.mean(last)


def contender(train, device):
    phases = fu.random.uniform(fu.random.key(0, device=device), (512, 1, FEATURES), high=7)
    x = (phases + 0.3 * torch.arange(TIMES + 1, device=device)[:, None]).sin()
    return lambda kind, width, steps: train(partial(Forecaster, kind, width), x, steps)


def main():
    parser = harness.make_parser(__doc__, "recurrent", quick="one width, and three steps")
    args, metrics = parser.parse_args(), {}
    contenders = {"sweep": partial(contender, sweep, args.device), "loop": partial(contender, loop, args.device)}
    with harness.workers(contenders) as call:
        for name in contenders:
            call(name, "LSTM", 4, 2)
        for kind in "LSTM", "GRU":
            for width, steps in ({4: 3} if args.quick else STEPS).items():
                turns = [{name: call(name, kind, width, steps) for name in contenders} for _ in range(2)]
                own = {
                    f"seconds/{name}": statistics.median(turn[name].seconds for turn in turns) for name in contenders
                }
                own |= {f"last_loss/{name}": timing.result for name, timing in turns[0].items()}
                own["speedup"] = own["seconds/loop"] / own["seconds/sweep"]
                print(kind, width, ", ".join(f"{name} {value:.3g}" for name, value in own.items()))
                metrics |= {f"{kind}/{width}/{name}": value for name, value in own.items()}
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
