"""Train LoRA adapters of distilgpt2 for 8 seeds: one sweep, against a loop over the seeds with peft.

Both train rank 8 on the attention's input layers, with Adam and the model's dropout, on padded batches of random
tokens. The time includes all set-up apart from loading the model. Memory is each process's peak above what its
libraries take. Measured again on batches of two tokens, it leaves out the activations.

The targets: the sweep is no slower than the loop, and apart from activations 8 seeds take under 1.5× the memory of one.
"""

import statistics
import warnings
from functools import partial

import harness
import psutil
import torch

import fnunsup as fu

RANK, ALPHA, TARGETS, LR, SEEDS = 8, 16, ["c_attn"], 1e-3, 8


def losses(logits, batch):
    """Each row's mean cross-entropy of its next tokens."""
    mask, following = batch["attention_mask"][:, 1:], batch["input_ids"].roll(-1, 1)
    each = -logits.log_softmax(2).gather(2, following[..., None])[..., 0]
    return (each[:, :-1] * mask).sum(1) / mask.sum(1)


def sweep(model, data, seeds, steps, batch_size):
    base = fu.nn.from_module(model, pretrained=True, output="logits")
    net = fu.nn.lora(base, rank=RANK, targets=TARGETS, scale=ALPHA / RANK)

    def loss(params, key, batch):
        return losses(net.apply(params, batch, key), batch), {}

    algorithm = fu.descend(loss, lambda key, data: net.init(key), fu.optim.adam(LR))
    runs = fu.sweep(lambda: algorithm, data, seeds=seeds, steps=steps, batch_size=batch_size, progress=False)
    return [float(run.history["loss"][-1]) for run in runs]


def loop(model, data, seeds, steps, batch_size):
    import peft

    last = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS, fan_in_fan_out=True)
        adapted = peft.get_peft_model(model, config).train()
        optimizer = torch.optim.Adam([x for x in adapted.parameters() if x.requires_grad], LR, fused=True)
        for _ in range(steps):
            batch = fu.tree.take(data, torch.randperm(fu.tree.rows(data))[:batch_size])
            loss = losses(adapted(**batch).logits, batch).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        last.append(loss.item())
        model = adapted.unload()
    return last


def contender(train, quick, device):
    import peft  # noqa: F401  so that both processes have the same libraries
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="peft")
    libraries_mb = psutil.Process().memory_info().rss / 2**20
    if quick:
        model = GPT2LMHeadModel(
            GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        )
    else:
        # The same function as the model's own activation, in one kernel.
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", activation_function="gelu_pytorch_tanh")
    model.to(device).config.use_cache = False

    def run(seeds, steps, batch_size, length):
        keys = fu.random.split(fu.random.key(0, device=device))
        tokens = fu.random.randint(keys[0], (16, length), 0, model.config.vocab_size)
        mask = torch.arange(length, device=device) < fu.random.randint(keys[1], (16, 1), length // 2 + 1, length + 1)
        data = {"input_ids": tokens, "attention_mask": mask.long()}
        return train(model, data, seeds, steps, batch_size), libraries_mb

    return run


def main():
    parser = harness.make_parser(__doc__, "lora", quick="a tiny random model, and two steps")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=32, help="of a row, in tokens")
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    steps, turns = (2, 1) if args.quick else (args.steps, args.turns)
    contenders = {
        name: partial(contender, own, args.quick, args.device) for name, own in (("sweep", sweep), ("loop", loop))
    }
    metrics = {}
    with harness.workers(contenders) as call:
        # A process's peak only grows, so the smaller jobs come first.
        for seeds in 1, SEEDS:
            timing = call("sweep", seeds, 2, 1, 2)
            metrics[f"mb_without_activations/seeds_{seeds}"] = timing.peak_mb - timing.result[1]
        call("loop", 1, 2, 1, 2)
        timings = [
            {name: call(name, SEEDS, steps, args.batch_size, args.length) for name in contenders} for _ in range(turns)
        ]
    for name in contenders:
        last = timings[-1][name]
        metrics[f"seconds/{name}"] = statistics.median(turn[name].seconds for turn in timings)
        metrics[f"mb/{name}"] = last.peak_mb - last.result[1]
        metrics[f"last_loss/{name}"] = statistics.mean(last.result[0])
    metrics["speedup"] = metrics["seconds/loop"] / metrics["seconds/sweep"]
    metrics["memory_ratio"] = (
        metrics[f"mb_without_activations/seeds_{SEEDS}"] / metrics["mb_without_activations/seeds_1"]
    )
    for name, value in metrics.items():
        print(f"{name:36}{value:10.2f}")
    harness.write_metrics(args.out, metrics)


if __name__ == "__main__":
    main()
