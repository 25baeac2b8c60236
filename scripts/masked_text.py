"""Fill in hidden characters of a text with a masked-token model, against counts of the two neighbouring characters."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from _experiment import DATA, make_parser, print_metrics, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import masked_tokens
from fnunsup.plot import COLORS

parser = make_parser(__doc__, quick="a small model and a few steps")
parser.add_argument(
    "--data",
    type=Path,
    default=DATA / "text/shakespeare.txt",
    help="a UTF-8 text file (default: $FNUNSUP_DATA/text/shakespeare.txt)",
)
args = parser.parse_args()
fit, _ = training_on(args.device)
LENGTH, RATE, BATCH = 100, 0.15, 16
width, steps = (32, 40) if args.quick else (96, 1500)

if not args.data.is_file():
    parser.error(f"no text at {args.data}; pass a file as --data")
text = args.data.read_text(encoding="utf-8")
if len(text) < 100 * LENGTH:
    parser.error(f"--data has {len(text)} characters, and at least {100 * LENGTH} are needed")
symbols, tokens = np.unique(list(text), return_inverse=True)
size = len(symbols)
train, validation, test = torch.from_numpy(tokens).tensor_split([len(text) * 85 // 100, len(text) * 90 // 100])
validation, test = (part.unfold(0, LENGTH, LENGTH) for part in (validation, test))


def neighbour_guesses(tokens, hidden):
    """The training text's commonest character between the two neighbours.

    Where one is hidden, or the pair was never seen, it backs off to the single neighbours, and then to none.
    """
    triples, counts = train.unfold(0, 3, 1).unique(dim=0, return_counts=True)
    left, middle, right = triples.T
    overall = torch.bincount(middle, counts.double(), size) + 1
    overall /= overall.sum()
    # P(character | neighbour), with one count of smoothing. The extra last row is for a hidden neighbour.
    sides = [
        overall.repeat(size + 1, 1).index_put((s, middle), counts.double(), accumulate=True) for s in (left, right)
    ]
    after, before = (side / side.sum(1, keepdim=True) for side in sides)
    given = torch.nn.functional.pad(tokens.masked_fill(hidden, size), (1, 1), value=size)
    pairs, which = torch.stack([given[:, :-2][hidden], given[:, 2:][hidden]], 1).unique(dim=0, return_inverse=True)
    guesses = []
    for a, b in pairs:
        singly, seen = after[a] * before[b] / overall, (left == a) & (right == b)
        guesses.append((singly / singly.sum()).index_add(0, middle[seen], counts[seen].double()).argmax())
    return tokens.masked_scatter(hidden, torch.stack(guesses)[which])


model = masked_tokens.cnn(size, width, dilations=[1, 1, 1, 2, 2])
optimizer = fu.optim.adamw(fu.optim.warmup_cosine(1e-2 if args.quick else 4e-3, steps // 20, steps), weight_decay=0.05)
algorithm = masked_tokens.algorithm(model, optimizer, rate=0.2, held_out_rate=RATE)
rows = train.unfold(0, LENGTH, LENGTH // 4)
run = fit(fu.random.key(0), algorithm, rows, held_out=validation, steps=steps, every=steps // 10, batch_size=BATCH)

hidden = masked_tokens.choose_hidden(model, fu.random.key(1), test, RATE)
guesses = {
    "masked": masked_tokens.fill(model, run.params, test, hidden),
    "neighbour": neighbour_guesses(test, hidden),
    "commonest": test.masked_fill(hidden, train.mode().values),
}
metrics = {f"{name}_accuracy": (guess == test)[hidden].double().mean().item() for name, guess in guesses.items()}
logits = masked_tokens.logits(model, run.params, test, hidden)
metrics["masked_cross_entropy"] = fu.objectives.masked_cross_entropy(logits, test, hidden).mean().item()
metrics["hidden_characters"] = int(hidden.sum())
print_metrics(metrics)
for name, row in {"text": test, "given": test.masked_fill(hidden, size), **guesses}.items():
    print(f"{name:>10}: {''.join(np.append(symbols, '_')[row[1].numpy()])!r}")
write_metrics(args.out, metrics)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
left.plot(*run.curve("val/accuracy"), marker="o", color=COLORS[0])
left.set(xlabel="step", ylabel="accuracy on hidden characters", title="Validation text")
bars = right.bar(
    ["masked-token\nmodel", "counts of the\ntwo neighbours", "commonest\ncharacter"],
    [metrics[f"{name}_accuracy"] for name in guesses],
    color=COLORS[:3],
)
right.bar_label(bars, fmt="%.3f")
right.margins(y=0.1)
right.set(ylabel="accuracy on hidden characters", title=f"Test text, {RATE:.0%} hidden")
figure.savefig(args.out / "accuracy.png", dpi=110)
