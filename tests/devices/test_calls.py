"""What is not a step takes data on a second device, with a key from the CPU, and answers on that device."""

import inspect

import pytest
import torch
from matplotlib import pyplot

import fnunsup as fu
from fnunsup import anomaly, evaluate, metrics, per_example, plot, stats, tree
from fnunsup import models as m
from tests.helpers import blobs

pytestmark = pytest.mark.filterwarnings(
    "ignore::fnunsup.models._shared.restarts.ConvergenceWarning"
)  # a few steps do not converge

KEY, SGD = fu.random.key(0), fu.optim.sgd(0.01)
X, Y = blobs(48, 4)
X = (X - X.min() + 0.1) / (X.max() - X.min() + 0.2)
BRIEF = {"restarts": 2, "steps": 2}
ANNEAL = {"chains": 16, "max_steps": 4}
USES = """transform log_prob assign cost sample responsibilities explained impute varimax viterbi bic u_matrix
topographic_error distortion biclusters gibbs log_partition covariance_matrices encode reconstruct error predict usage
evaluate"""


def used(module, params, x, model=None):
    """The params, and the result of each of the module's functions in `USES`."""
    given = {
        "model": model,
        "params": params,
        "key": KEY,
        "x": x,
        "data": x,
        "states": x,
        "n": 3,
        "length": 4,
        "steps": 2,
    }
    functions = [getattr(module, name) for name in USES.split() if hasattr(module, name)]
    return params, [fn(**{k: given[k] for k in inspect.signature(fn).parameters if k in given}) for fn in functions]


def fitted(module, x, *args, **options):
    keys = [KEY] if "key" in inspect.signature(module.fit).parameters else []
    return used(module, module.fit(*keys, x, *args, **options), x)


def trained(module, model, data, *args):
    return fu.fit(KEY, module.algorithm(model, SGD, *args), data, steps=1, progress=False).params


def network(module, model, x, *args):
    return used(module, trained(module, model, x, *args), x, model)


def sampled(module, model, data, *conditions, ways=({},)):
    params = trained(module, model, data)
    return [module.sample(model, params, KEY, 3, *conditions, **options) for options in ways]


def likelihood(mean, x):
    return -(x - mean).square().sum(1) / 2


def loss(w, key, x):
    return ((x + fu.random.normal(key, x.shape)) @ w).square(), {}


def mean_of_draws(x):
    return stats.estimator_quality(KEY, torch.mean, lambda key: fu.random.normal(key, 5), x[0, 0], trials=4)[:5]


def entropy(model, x):
    return used(m.max_entropy, m.max_entropy.fit(model, x.mean()[None]), x, model)


def images(x):
    return x.repeat(1, 4).view(-1, 1, 4, 4)


def halves(x, y):
    return (x[:32], y[:32]), (x[32:], y[32:])


distances, NET, augment = metrics.pairwise_distances, fu.nn.linear(4, 3), fu.data.augment
WALKS = [{"sampler": name, "steps": 3, "guidance": 2.0} for name in ("ddpm", "ddim", "dpm_solver")]
PRIOR = m.diffusion.mlp(4, [8], target="flow")

ON_DEVICE = {
    "agglomerative": lambda x, y: [m.agglomerative.fit(x, 3, linkage=how) for how in ("ward", "single", "average")],
    "boltzmann": lambda x, y: fitted(m.boltzmann, x.round(), restarts=1, steps=2),
    "boltzmann-ais": lambda x, y: m.boltzmann.ais(m.boltzmann.fit(KEY, x.round(), 1, **BRIEF), KEY, **ANNEAL),
    "dbscan": lambda x, y: (m.dbscan.fit(x, 0.1), m.dbscan.k_distances(x)),
    "fabia": lambda x, y: fitted(m.fabia, x, 2, **BRIEF),
    "factors": lambda x, y: fitted(m.factor_analysis, x, 1, **BRIEF),
    "factors-bootstrap": lambda x, y: m.factor_analysis.bootstrap(
        KEY, m.factor_analysis.fit(KEY, x, 1, **BRIEF), x, resamples=2, tol=0.1
    ),
    "gmm": lambda x, y: [fitted(m.gmm, x, 2, covariance=kind, **BRIEF) for kind in ("full", "diag")],
    "gmm-variational": lambda x, y: fitted(m.gmm, x, 2, variational=True, **BRIEF),
    "hmm": lambda x, y: fitted(m.hmm, x, 2, **BRIEF),
    "hmm-counts": lambda x, y: [fitted(m.hmm, y, 2, emission=kind, **BRIEF) for kind in ("poisson", "categorical")],
    "hmm-posterior": lambda x, y: m.hmm.posterior(m.hmm.fit(KEY, x, 2, **BRIEF), x),
    "hmm-ragged": lambda x, y: fitted(m.hmm, [x[:9], x[9:]], 2, **BRIEF),
    "ica": lambda x, y: (fitted(m.ica, x, **BRIEF), m.ica.reliability(KEY, x, seeds=3, steps=2)),
    "isomap": lambda x, y: fitted(m.isomap, x, neighbors=30),
    "kernel_pca": lambda x, y: (fitted(m.kernel_pca, x, 2), m.kernel_pca.fit_nystrom(KEY, x, 2, landmarks=9)),
    "kmeans": lambda x, y: (fitted(m.kmeans, x, 3, **BRIEF), m.kmeans.plus_plus(KEY, x, 3)),
    "likelihood": lambda x, y: m.likelihood.fit(KEY, x, likelihood, torch.zeros(4), steps=2),
    "lle": lambda x, y: fitted(m.lle, x, neighbors=30),
    "max_entropy": lambda x, y: entropy(m.max_entropy.continuous(lambda x: [x], 0, 1), x[:, 0]),
    "max_entropy-discrete": lambda x, y: entropy(m.max_entropy.discrete(lambda x: [x], torch.arange(5)), y.double()),
    "mds": lambda x, y: [m.mds.fit(KEY, distances(x), metric=metric, **BRIEF) for metric in (True, False)],
    "mds-classical": lambda x, y: m.mds.transform(m.mds.classical(d := distances(x), 2), d, d[:3]),
    "nmf": lambda x, y: [fitted(m.nmf, x, 2, loss=loss, **BRIEF) for loss in ("frobenius", "kl")],
    "pca": lambda x, y: (fitted(m.pca, x, 2), m.pca.fit_randomized(KEY, x, 2)),
    "projection_pursuit": lambda x, y: fitted(m.projection_pursuit, x, **BRIEF),
    "random_projection": lambda x, y: fitted(m.random_projection, x, 2),
    "rbm": lambda x, y: [fitted(m.rbm, x.round(), 2, steps=2, batch_size=8, visible=v) for v in ("binary", "gaussian")],
    "rbm-ais": lambda x, y: m.rbm.ais(m.rbm.fit(KEY, x.round(), 2, steps=1, batch_size=8), KEY, **ANNEAL),
    "som": lambda x, y: fitted(m.som, x, (2, 3), steps=2),
    "spectral": lambda x, y: m.spectral_biclustering.biclusters(m.spectral_biclustering.fit(KEY, x, 2, restarts=2)),
    "tsne": lambda x, y: m.tsne.kl(m.tsne.fit(KEY, x, perplexity=5, steps=2), x, perplexity=5),
    "spectral_clustering": lambda x, y: [m.spectral_clustering.fit(KEY, x, k, neighbors=3) for k in (2, 9)],
    "umap": lambda x, y: [fitted(m.umap, x, steps=1, lr=1e-3, init=init) for init in ("pca", "spectral")],
    "classifier": lambda x, y: m.classifier.predict(
        c := m.classifier.with_head(NET, 3, 4), trained(m.classifier, c, (x, y)), x
    ),
    "classifier-init": lambda x, y: m.classifier.init(
        m.classifier.with_head(NET, 3, 4), KEY, NET.init(KEY.to(x.device))
    ),
    "diffusion": lambda x, y: sampled(m.diffusion, m.diffusion.mlp(4, [8], classes=4), (x, y), 1, ways=WALKS),
    "diffusion-loss": lambda x, y: m.diffusion.loss(PRIOR, m.diffusion.init(PRIOR, KEY, x), KEY, x),
    "flow": lambda x, y: network(m.diffusion, PRIOR, x),
    "latent-flow": lambda x, y: sampled(
        m.latent_diffusion, m.latent_diffusion.Model(torch.neg, torch.neg, PRIOR), x, ways=[{"steps": 2}]
    ),
    "sampler": lambda x, y: m.samplers.ddpm(lambda x, t: x, m.noise_schedules.cosine(), KEY, x, steps=3),
    "vae": lambda x, y: network(m.vae, m.vae.mlp(4, [8], 2), x),
    "vae-conditional": lambda x, y: sampled(m.vae, m.vae.mlp(4, [8], 2, classes=4), (x, y), 1, ways=[{"draw": True}]),
    "gan": lambda x, y: network(m.gan, m.gan.mlp(4, [8], 2), x),
    "gan-conditional": lambda x, y: sampled(m.gan, m.gan.mlp(4, [8], 2, classes=4), (x, y), 1),
    "autoencoder": lambda x, y: network(m.autoencoder, m.autoencoder.mlp(4, [8], 2), x),
    "dec": lambda x, y: used(
        m.dec, m.dec.init(a := m.autoencoder.mlp(4, [8], 2), KEY, trained(m.autoencoder, a, x), x, 2, **BRIEF), x, a
    ),
    "simclr": lambda x, y: network(m.simclr, m.simclr.with_head(NET, 3, hidden=4, width=2), x, augment.jitter(0.1)),
    "clip": lambda x, y: m.clip.evaluate(
        c := m.clip.Model(NET, NET, "sigmoid"), trained(m.clip, c, (x, -x)), KEY, (x, -x)
    ),
    "masked_tokens": lambda x, y: m.masked_tokens.choose_hidden(m.masked_tokens.cnn(4, 4), KEY, y.view(4, -1)),
    "augment": lambda x, y: [
        fn(KEY, images(x))
        for fn in (
            augment.crop_resize(),
            augment.flip(),
            augment.mask(0.2),
            augment.jitter(0.1),
            augment.color_jitter(),
            augment.blur(),
            augment.cutout(0.5),
            augment.scale(0.1),
        )
    ],
    "dropout": lambda x, y: fu.nn.forward(net := fu.nn.dropout(0.5), net.init(KEY), x, KEY)[0],
    "vae-walks": lambda x, y: (
        m.vae.interpolate(v := m.vae.mlp(4, [8], 2), p := trained(m.vae, v, x), x[:1], x[1:2]),
        m.vae.traverse(v, p, x[:1]),
    ),
    "mae": lambda x, y: m.mae.reconstruct(
        a := m.mae.vit((1, 4, 4), 2, 4, 1, 1), trained(m.mae, a, images(x)), images(x), m.mae.choose_visible(a, KEY, 48)
    ),
    "unroll": lambda x, y: fu.unroll(KEY, m.kmeans.algorithm(2), x, steps=1),
    "collapse": lambda x, y: (metrics.alignment(x, -x), metrics.uniformity(x), metrics.effective_rank(x)),
    "copying": lambda x, y: (metrics.copying_score(*x.chunk(3)), metrics.membership_auc(x[:, 0], x[:, 1])),
    "distributions": lambda x, y: [
        fn(x, -x) for fn in (metrics.frechet_distance, metrics.kernel_distance, metrics.mmd, metrics.precision_recall)
    ],
    "wasserstein": lambda x, y: metrics.sliced_wasserstein(KEY, x, x[:9]),
    "independence": lambda x, y: [fn(x) for fn in (metrics.cumulants, metrics.negentropy, metrics.mutual_information)],
    "matching": lambda x, y: (
        metrics.align_labels(y, y),
        metrics.align_components(x[:3], x[3:6], by="direction"),
        metrics.amari_index(x[:4], x[4:8]),
    ),
    "modes": lambda x, y: metrics.mode_coverage(x, x[:2], 0.1),
    "neighborhoods": lambda x, y: (metrics.nearest_neighbors(x, 2), metrics.trustworthiness(x, x[:, :2])),
    "neighbor_agreement": lambda x, y: metrics.neighbor_agreement(x.chunk(2, 1), 5),
    "silhouette": lambda x, y: (metrics.silhouette(x, y), metrics.silhouette(x, Y.tolist())),
    "features": lambda x, y: evaluate.features(torch.tanh, x),
    "stratified_rows": lambda x, y: evaluate.stratified_rows(KEY, y, 8),
    "fisher": lambda x, y: stats.cramer_rao(likelihood, x[0], x, n=5),
    "per_example": lambda x, y: [
        fn(loss, x[0], KEY, x) for fn in (per_example.gradients, per_example.norms, per_example.noise_scale)
    ],
    "self_influence": lambda x, y: per_example.self_influence(loss, [x[0]], KEY, x),
    "standardize": lambda x, y: fitted(fu.data.standardize, x),
    "windows": lambda x, y: fu.data.windows(x, 3, segments=y * 0),
    "anomaly-residuals": lambda x, y: fitted(anomaly.residuals, x),
    "anomaly-scores": lambda x, y: [fn(m.pca.fit(x, 2), x) for fn in (anomaly.t_squared, anomaly.q_residual)],
}

# These give numbers, tables or figures, or work on the host.
ANYWHERE = {
    "agreement": lambda x, y: [fn(y, Y) for fn in (metrics.adjusted_rand, metrics.matched_accuracy)],
    "separation": lambda x, y: [fn(x, y) for fn in (metrics.davies_bouldin, metrics.calinski_harabasz)],
    "linear_probe": lambda x, y: evaluate.linear_probe(KEY, *halves(x, y), tol=0.1, steps=3).accuracy,
    "knn_probe": lambda x, y: evaluate.knn_probe(KEY, *halves(x, Y.numpy()), k=(1, 3)).accuracy,
    "fine_tune": lambda x, y: evaluate.fine_tune(KEY, *halves(x, y), encoder=NET, steps=2, batch_size=8).accuracy,
    "label_curve": lambda x, y: evaluate.label_curve(KEY, *halves(x, y), [16], repeats=2, probe=evaluate.knn_probe),
    "robustness": lambda x, y: evaluate.robustness(KEY, lambda x: x.argmax(1), (x, y), {"noise": augment.jitter(0.1)}),
    "by_subgroup": lambda x, y: evaluate.by_subgroup(y, x.argmax(1), y % 2),
    "sensitive_probe": lambda x, y: evaluate.sensitive_probe(
        KEY, *halves(x, y), probe=evaluate.knn_probe, permutations=19
    ),
    "choose_k": lambda x, y: evaluate.choose_k(KEY, x, [2], resamples=2),
    "memorization": lambda x, y: evaluate.memorization(KEY, *x.chunk(3), losses=(x[:16, 0], x[:16, 1])),
    "judge_samples": lambda x, y: evaluate.judge_samples(KEY, x, x / 2),
    "estimator_quality": lambda x, y: mean_of_draws(x),
    "intervals": lambda x, y: (stats.mean(x[:, 0]), stats.paired(x[:, 0], x[:, 1], "max")),
    "splits": lambda x, y: (fu.data.splits.by_group(KEY, y), fu.data.segments(groups=y), fu.data.audit(x)),
    "alarms": lambda x, y: anomaly.pointwise(anomaly.alarms(x[:, 0], anomaly.thresholds.by_rate(x[:, 0], 0.1)), y > 1),
    "calibration": lambda x, y: anomaly.calibration.probability(anomaly.calibration.fit(x[:, 0], y > 1), x[:, 0]),
    "sustained": lambda x, y: (
        anomaly.sustained(x[:, 0], 2, 3, regime=y, settle=1),
        anomaly.drift(*x.view(2, -1), 0.5),
    ),
    "events": lambda x, y: anomaly.events(x[:, 0], 0.5, shares=x),
    "check_objective": lambda x, y: fu.testing.check_objective(lambda x: x.square().sum(1), x),
    # A traced graph loses the marks of the simulation. The laws suite replays one on a real device.
    "check_algorithm": lambda x, y: fu.testing.check_algorithm(
        m.kmeans.algorithm(2), x, steps=4, falls="j", offset_free="j", skip="trace"
    ),
    "plots": lambda x, y: (
        plot.embedding(x, y),
        plot.neighbor_agreement(x.chunk(2, 1), 5),
        plot.heat_map(x, row_classes=y),
        plot.images(images(x)),
        plot.biplot(m.pca.fit(x, 2), x, labels=y),
        plot.nearest_images(images(x), images(x)),
    ),
    "plot-clusters": lambda x, y: (
        plot.dendrogram(m.agglomerative.hierarchy(x), 2),
        plot.u_matrix(m.som.pca_start(x, (2, 3)), x, y),
    ),
    "plot-timeline": lambda x, y: plot.timeline(x[:, 0], 0.5, labels=y > 1, shares=x),
    "plot-curves": lambda x, y: plot.curves(
        fu.sweep(lambda: m.kmeans.algorithm(2), x, seeds=2, steps=2, progress=False), "j"
    ),
}
FAST = {"pca", "sampler", "silhouette", "knn_probe"}


def tensors(call, device):
    return {path: x for path, x in tree.paths(call(X.to(device), Y.to(device))).items() if isinstance(x, torch.Tensor)}


def rows_of(table):
    return [pytest.param(call, id=name, marks=() if name in FAST else pytest.mark.slow) for name, call in table.items()]


@pytest.mark.parametrize("call", rows_of(ON_DEVICE))
def test_results_are_on_the_device_of_the_data(call, second_device):
    places = {path: x.device for path, x in tensors(call, second_device).items()}
    assert places
    assert places == dict.fromkeys(places, second_device)


@pytest.mark.parametrize("call", rows_of(ON_DEVICE))
def test_results_repeat_and_match_the_cpu(call, gpu):
    there = tensors(call, gpu)
    torch.testing.assert_close(there, tensors(call, "cpu"), rtol=1e-3, atol=1e-4, check_device=False, equal_nan=True)
    torch.testing.assert_close(there, tensors(call, gpu), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("call", rows_of(ANYWHERE))
def test_data_on_a_device_is_accepted(call, second_device):
    assert type(call(X.to(second_device), Y.to(second_device))) is type(call(X, Y))
    pyplot.close("all")
