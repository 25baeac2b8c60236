"""The names of stored classes. Every class that format 1 could hold must open, wherever its file has moved."""

import collections
import json
import pkgutil
import sys
import types

import pytest
import safetensors

import fnunsup as fu
from fnunsup.train.storage import classes, codec

# The file that defined each class at the time of format 1, its name, and its fields.
FORMAT_1 = """
anomaly.calibration.Params: scores probabilities
anomaly.residuals.Params: mean weights scale
anomaly.scoring.Scores: values shares
anomaly.selection.Choice: setting threshold merit
anomaly.staleness.Drift: stale p_value expected_rate observed_rate expected_high observed_high
data.sets.Dataset: x y
data.splits.Split: train test
data.standardize.Params: mean scale
data.windowing.Windows: x last
evaluate.choosing.KComparison: table best labels
evaluate.linear.LinearProbe: accuracy balanced_accuracy predictions params classes penalty tuning
evaluate.linear.Params: mean scale weight bias
evaluate.memorizing.Memorization: verdict copying distance_auc loss_auc p_values features
evaluate.neighbors.NeighborProbe: accuracy balanced_accuracy predictions params classes k metric tuning
evaluate.neighbors.Params: x codes weights
evaluate.resampling.Stability: labels adjusted_rand jaccard failures
evaluate.samples.SampleScores: frechet_distance kernel_distance mmd sliced_wasserstein precision recall density
  coverage features real_rows sample_rows neighbors
metrics.matching.Matching: components order signs distances
metrics.modes.ModeCoverage: shares covered quality full
metrics.support.Support: precision recall density coverage
models._autoencoder_nets.Params: encoder decoder
models._boltzmann_annealing.Estimate: log_z standard_error steps
models._denoisers.Buffers: units steps unconditional_steps
models._denoisers.Params: net average buffers
models._encoders.Params: encoder head
models._fabia_spike_slab.Prior: share center spread
models._factor_em.Params: mean loadings noise_variances
models._gan_nets.Params: generator critic average
models._gaussians.Gaussian: means covariances
models._gmm_algorithm.Params: weights means covariances
models._gmm_priors.Belief: concentration mean shrinkage scale degrees
models._gmm_priors.Prior: concentration mean shrinkage scale degrees
models._hmm_algorithm.Params: initial transitions emissions
models._hmm_emissions.Categorical: probabilities
models._hmm_emissions.Poisson: rates
models._ica_updates.Pace: damping direction velocity
models._kernel_pca_kernels.Polynomial: gamma constant degree origin
models._kernel_pca_kernels.RBF: gamma origin
models._markov_sequences.Packed: values positions
models._max_entropy_dual.Params: multipliers moments entropy window
models._max_entropy_quadrature.Interval: low high
models._max_entropy_quadrature.Window: start end center scale
models._pca_summary.Summary: rows mean root epsilon
models._rbm_units.GaussianParams: weights visible_bias hidden_bias log_scales
models._rbm_units.Params: weights visible_bias hidden_bias
models._sphering.Params: mean components mixing
models._standard_units.Units: mean scale low high
models._tsne_affinities.Affinities: neighbors weights entropy
models._vae_codes.Usage: kl variance active
models._vae_nets.Params: encoder decoder
models.agglomerative.Params: children heights sizes
models.boltzmann.Params: weights visible_bias hidden_bias
models.byol.Params: encoder head predictor buffers
models.classifier.Params: encoder head buffers
models.dec.Params: encoder decoder centers buffers
models.fabia.Params: mean loadings uncertainty noise_variances prior evidence
models.ica.Reliability: params correlations scores
models.isomap.Params: embedding points geodesics neighbors
models.kernel_pca.Params: kernel points weights offsets variances
models.kmeans.Params: centers
models.lle.Params: embedding points neighbors ridge
models.mae.Params: embedding encoder bridge decoder head positions decoder_positions mask_token
models.markov.Posterior: log_prob filtered smoothed transition_counts
models.masked_tokens.Params: embedding encoder head
models.mds.Params: embedding
models.moco.Params: encoder head buffers
models.nmf.KLParams: codes components
models.nmf.Params: codes components
models.nmf._Carry: before streak loss
models.pca.Params: mean components variances
models.random_projection.Params: mean components
models.som.Params: prototypes
models.spectral_biclustering.Biclusters: rows columns
models.spectral_biclustering.Params: row_labels column_labels
models.tsne.Params: embedding
models.tsne._Carry: affinities velocity gains steps
objectives.invariance.VicregTerms: invariance variance covariance
per_example.measures.NoiseScale: scale variance signal
stats.intervals.Estimate: value low high
stats.pairs.Comparison: difference low high p_value improvement improvement_low improvement_high pairs failures
stats.simulation.Quality: bias variance mse bias_error mse_error failures
train.protocol.State: params carry
train.stopping.Plateau: metric mode tol patience after relative
"""
STORED = dict(line.split(": ") for line in FORMAT_1.replace("\n  ", " ").strip().splitlines())


def named_tuples_in(value):
    own = [type(value)] if hasattr(value, "_fields") else []
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return own + [kind for item in items for kind in named_tuples_in(item)]


def from_format_1(name):
    module, _, last = f"fnunsup.{name}".rpartition(".")
    return codec.decode({"namedtuple": [module, last, dict.fromkeys(STORED[name].split())]}, {})


def stored_name(value, path):
    fu.save(path, value)
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["content"])["value"]["namedtuple"][0]


@pytest.mark.parametrize("name", STORED)
def test_a_class_of_format_1_opens_and_is_stored_without_a_private_path(name, tmp_path):
    value = from_format_1(name)
    assert list(type(value).__annotations__) == STORED[name].split()  # a stand-in for a lost class has none
    stored = stored_name(value, tmp_path / "file")
    assert type(fu.load(tmp_path / "file")) is type(value)
    module, _, last = stored.rpartition(".")
    assert "._" not in module
    assert module == "fnunsup" or getattr(pkgutil.resolve_name(module), last) is type(value)


@pytest.mark.parametrize(
    ("old", "public"),
    [
        ("models._vae_nets.Params", "models.vae.Params"),
        ("models._autoencoder_nets.Params", "models.autoencoder.Params"),  # it has the fields of the one above
        ("models._rbm_units.Params", "models.rbm.Params"),
        ("models.boltzmann.Params", "models.boltzmann.Params"),
        ("models._gaussians.Gaussian", "models.hmm.Gaussian"),
        ("models._kernel_pca_kernels.RBF", "models.kernel_pca.RBF"),
        ("models._kernel_pca_kernels.Polynomial", "models.kernel_pca.Polynomial"),
        ("models._max_entropy_quadrature.Window", "models.max_entropy.Window"),
        ("models._denoisers.Buffers", "models.diffusion.Buffers"),
        ("models._standard_units.Units", "models.diffusion.Units"),
        ("evaluate.linear.Params", "evaluate.LinearParams"),
        ("evaluate.neighbors.Params", "evaluate.NeighborParams"),
        ("stats.intervals.Estimate", "stats.Estimate"),
        ("anomaly.scoring.Scores", "anomaly.Scores"),
        ("train.protocol.State", "State"),
    ],
)
def test_a_class_is_stored_under_its_public_name(old, public, tmp_path):
    assert stored_name(from_format_1(old), tmp_path / "file") == f"fnunsup.{public}"


def test_every_class_of_the_library_has_a_stored_name_of_its_own():
    defined = {
        value
        for module in pkgutil.walk_packages(fu.__path__, "fnunsup.")
        if module.name.split(".")[1] not in ("plot", "sklearn", "testing")
        for value in vars(pkgutil.resolve_name(module.name)).values()
        if isinstance(value, type) and hasattr(value, "_fields") and value.__module__ == module.name
    }
    assert len(defined) > len(STORED)
    names = collections.Counter((classes.name_of(kind), kind._fields) for kind in defined)
    assert [name for name, count in names.items() if count > 1] == []


@pytest.fixture
def forget():
    def forget():
        classes._public.cache_clear()
        classes._anywhere.cache_clear()

    yield forget
    forget()


def test_any_file_of_the_library_may_move(forget, tmp_path, monkeypatch):
    values = list(map(from_format_1, STORED))
    kinds = list(map(type, values))
    fu.save(tmp_path / "before", values)
    names = [stored_name(value, tmp_path / "file") for value in values]
    for number, kind in enumerate(kinds):
        moved = types.ModuleType(f"fnunsup._moved.file_{number}")
        setattr(moved, kind.__name__, kind)
        monkeypatch.delitem(sys.modules, kind.__module__, raising=False)
        monkeypatch.setitem(sys.modules, moved.__name__, moved)
        monkeypatch.setattr(kind, "__module__", moved.__name__)
    forget()
    assert list(map(type, fu.load(tmp_path / "before"))) == kinds
    assert [type(from_format_1(name)) for name in STORED] == kinds
    assert [stored_name(value, tmp_path / "file") for value in values] == names
