"""Time 8 seeds × 2 values of k of a TopK sparse autoencoder on cached activations of distilgpt2. Needs `transformers`.

The target is 3× a loop of dense nn.Module autoencoders, which has fused Adam and skips the auxiliary loss while no
latent is dead. The loop is timed with torch's default matrix products, and with those that `sweep` chooses. Its runs
are alike and follow one another, so it trains one seed for each k, and its time is multiplied by the seeds.
The compiled sweep is called twice, and the first call includes compiling.
"""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path

import harness
import torch
import torch.nn.functional as F
from torch import nn

import fnunsup as fu
from fnunsup.models import sparse_autoencoder as sae
from fnunsup.train.backends import cpu

KS, LR, AUX_WEIGHT, DEAD_AFTER = (16, 32), 1e-3, 1 / 32, 20_000


class Dense(nn.Module):
    def __init__(self, x, latents, k):
        super().__init__()
        self.k, features = k, x.shape[1]
        self.encoder, self.decoder = nn.Linear(features, latents), nn.Linear(latents, features, bias=False)
        self.bias = nn.Parameter(x.mean(0))
        self.register_buffer("idle", torch.zeros(latents, dtype=torch.int64))
        with torch.no_grad():
            self.decoder.weight.copy_(self.encoder.weight.copy_(F.normalize(torch.randn(latents, features))).T)
            self.encoder.bias.zero_()

    def forward(self, x):
        centered, dead = x - self.bias, self.idle >= DEAD_AFTER
        activations = self.encoder(centered)
        z = top(activations, self.k)
        residual = centered - self.decoder(z)
        loss = error = residual.square().mean()
        if count := int(dead.sum()):
            revived = top(activations[:, dead], min(count, x.shape[1] // 2)) @ self.decoder.weight[:, dead].T
            loss = error + AUX_WEIGHT * F.mse_loss(revived, residual.detach())
        self.idle.add_(len(x)).masked_fill_(z.amax(0) > 0, 0)
        return loss, error


def top(activations, k):
    values, index = activations.topk(k, sorted=False)
    return torch.zeros_like(activations).scatter_(1, index, values.relu())


def loop(x, products, latents, steps, batch_size, seeds):
    errors = []
    torch.manual_seed(0)
    for k in KS:
        module = Dense(x, latents, k).to(x.device)
        optimizer, directions = torch.optim.Adam(module.parameters(), LR, fused=True), module.decoder.weight
        with products():
            for step in range(steps):
                if not (place := step % (len(x) // batch_size)):
                    batches = torch.randperm(len(x), device=x.device).split(batch_size)
                optimizer.zero_grad()
                loss, error = module(x[batches[place]])
                loss.backward()
                with torch.no_grad():
                    directions.grad.addcmul_(directions, (directions * directions.grad).sum(0), value=-1)
                    optimizer.step()
                    directions /= directions.square().sum(0).sqrt()
        errors.append(error.item())
    return sum(errors) / len(errors)


def swept(x, compile, latents, steps, batch_size, seeds):
    def make(k):
        model = sae.Model(x.shape[1], latents, k)
        return sae.algorithm(model, fu.optim.adam(LR), aux_weight=AUX_WEIGHT, dead_after=DEAD_AFTER)

    options = {"steps": steps, "batch_size": batch_size, "compile": compile, "progress": False}
    runs = fu.sweep(make, x, grid={"k": KS}, seeds=seeds, **options)
    return sum(run.history["error"][-1].item() for run in runs) / len(runs)


def contender(train, how, activations, device):
    cpu.keep_freed_memory()
    return partial(train, torch.as_tensor(activations, device=device), how)


def cached_activations(path, windows):
    sys.path.append(str(Path(__file__).parent.parent))
    from _activations import WINDOW, Reader

    reader = Reader(path, "cpu")
    with cpu.fast_products():
        x, _ = reader.read(torch.linspace(0, len(reader.tokens) - WINDOW - 1, windows).long())
    return (x / x.var(0).mean().sqrt()).numpy()


def main():
    parser = harness.make_parser(__doc__, "sparse-autoencoder", quick="2 seeds, 64 latents, 3 steps, not compiled")
    text = Path(os.environ.get("FNUNSUP_DATA", "data")) / "text/shakespeare.txt"
    parser.add_argument("--text", type=Path, default=text, help="default: $FNUNSUP_DATA/text/shakespeare.txt")
    parser.add_argument("--latents", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=1024)
    args = parser.parse_args()
    latents, steps, batch_size, seeds = (64, 3, 64, 2) if args.quick else (args.latents, args.steps, args.batch_size, 8)
    activations = cached_activations(args.text, 2 if args.quick else 128)

    loops = {"loop": (loop, contextlib.nullcontext), "loop, products as in sweep": (loop, cpu.fast_products)}
    sweeps = {"sweep": (swept, False), **({} if args.quick else {"compiled": (swept, True)})}
    seconds, metrics = {}, {}
    for name, own in (loops | sweeps).items():
        with harness.workers({name: partial(contender, *own, activations, args.device)}) as call:
            if name in loops:
                call(name, latents, 2, batch_size, seeds)  # its start-up must not be multiplied
            for label in ["compiled, first call", name] if name == "compiled" else [name]:
                timing = call(name, latents, steps, batch_size, seeds)
                seconds[label] = timing.seconds * (seeds if name in loops else 1)
                metrics |= {f"{label}/seconds": seconds[label], f"{label}/error": timing.result}
                gains = {peer: seconds[peer] / seconds[label] for peer in loops if name in sweeps}
                metrics |= {f"{label}/speedup over {peer}": gain for peer, gain in gains.items()}
                shown = "; ".join(f"{gain:.1f}× the {peer}" for peer, gain in gains.items())
                print(f"{label:28}{seconds[label]:7.1f} s   last error {timing.result:.3f}   {shown}")
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
