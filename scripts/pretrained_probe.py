"""Linear probes on pretrained DINOv2-small and on raw pixels, with a subset of Fashion-MNIST. Needs `transformers`."""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from _experiment import make_parser, print_metrics, write_metrics
from transformers import AutoModel

import fnunsup as fu
from fnunsup.plot import COLORS

parser = make_parser(__doc__, quick="100 images of each kind, at 42 pixels", fashion_mnist=True)
parser.add_argument("--rows", type=int, default=1000, help="training images, and as many test images")
parser.add_argument("--size", type=int, default=98, help="side to enlarge the images to, a multiple of 14")
args = parser.parse_args()
rows, size = (100, 42) if args.quick else (args.rows, args.size)

key = fu.random.key(0)
net = fu.nn.from_module(AutoModel.from_pretrained("facebook/dinov2-small"), pretrained=True, output="pooler_output")
params = net.init(key.to(args.device))
mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)  # ImageNet's


def dinov2(x):
    return net.apply(params, ((F.interpolate(x, size, mode="bilinear") - mean) / std).to(args.device)).cpu()


train, test = fu.data.fashion_mnist(args.data)
counts = [rows] if args.quick else [rows // 10, rows // 3, rows]
metrics, right = {}, {}
figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
encoders = {"probe": (f"DINOv2 at {size} px", dinov2), "pixel": ("Pixels", torch.clone)}
for i, (name, (label, encode)) in enumerate(encoders.items()):
    known, unknown = (fu.evaluate.features(encode, part.x[:rows], batch_size=32) for part in (train, test))
    probes = [fu.evaluate.linear_probe(key, (known[:n], train.y[:n]), (unknown, test.y[:rows])) for n in counts]
    right[name] = (probes[-1].predictions == test.y[:rows]).double()
    metrics[f"{name}_accuracy"] = probes[-1].accuracy
    metrics |= {f"{name}_accuracy/labels={n}": probe.accuracy for n, probe in zip(counts, probes, strict=True)}
    accuracy = torch.tensor([probe.accuracy for probe in probes])
    error = (accuracy * (1 - accuracy) / rows).sqrt()
    ax.errorbar(counts, accuracy, error, marker="o", capsize=3, label=label, color=COLORS[i])

gain = right["probe"] - right["pixel"]
metrics |= {"gain": gain.mean().item(), "gain_standard_error": gain.std().item() / rows**0.5}
print_metrics(metrics)
write_metrics(args.out, metrics)

ax.set(xscale="log", xlabel="Labelled images", ylabel=f"Accuracy on {rows:,} test images (± standard error)")
ax.set_xticks(counts, map(str, counts))
ax.legend(title="Linear probe on")
figure.savefig(args.out / "accuracy.png", dpi=110)
