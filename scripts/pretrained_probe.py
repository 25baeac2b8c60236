"""Linear probes on pretrained DINOv2-small and on raw pixels, with a subset of Fashion-MNIST. Needs `transformers`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from transformers import AutoModel

import fnunsup as fu
from fnunsup.plot import COLORS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="100 images of each kind, at 42 pixels")
parser.add_argument("--rows", type=int, default=1000, help="training images, and as many test images")
parser.add_argument("--size", type=int, default=98, help="side to enlarge the images to, a multiple of 14")
parser.add_argument("--out", type=Path, default=Path("out/pretrained_probe"), help="for the figure and metrics.json")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
rows, size = (100, 42) if args.quick else (args.rows, args.size)

key = fu.random.key(0)
net = fu.nn.from_module(AutoModel.from_pretrained("facebook/dinov2-small"), pretrained=True, output="pooler_output")
params = net.init(key)
mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)  # ImageNet's


def dinov2(x):
    return net.apply(params, (F.interpolate(x, size, mode="bilinear") - mean) / std)


train, test = fu.data.fashion_mnist()
counts = [rows] if args.quick else [rows // 10, rows // 3, rows]
metrics, right = {}, {}
figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
for i, (name, label, encode) in enumerate(
    [("probe", f"DINOv2 at {size} px", dinov2), ("pixel", "Pixels", torch.clone)]
):
    known, unknown = (fu.evaluate.features(encode, part.x[:rows], batch_size=32) for part in (train, test))
    probes = [fu.evaluate.linear_probe(key, (known[:n], train.y[:n]), (unknown, test.y[:rows])) for n in counts]
    right[name] = (probes[-1].predictions == test.y[:rows]).double()
    metrics[f"{name}_accuracy"] = probes[-1].accuracy
    metrics |= {f"{name}_accuracy/labels={n}": probe.accuracy for n, probe in zip(counts, probes, strict=True)}
    accuracy = torch.tensor([probe.accuracy for probe in probes])
    ax.errorbar(counts, accuracy, (accuracy * (1 - accuracy) / rows).sqrt(), marker="o", label=label, color=COLORS[i])

gain = right["probe"] - right["pixel"]
metrics |= {"gain": gain.mean().item(), "gain_standard_error": gain.std().item() / rows**0.5}
(args.out / "metrics.json").write_text(json.dumps(metrics, indent=2))
print(json.dumps(metrics, indent=2))

ax.set(xscale="log", xlabel="Labelled images", ylabel=f"Accuracy on {rows:,} test images (± standard error)")
ax.set_xticks(counts, map(str, counts))
ax.legend(title="Linear probe on")
figure.savefig(args.out / "accuracy.png", dpi=110)
