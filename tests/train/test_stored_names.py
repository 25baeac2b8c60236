"""Saved files name the module, class and fields of their params. One that moves needs a migration in the codec."""

import pytest

from fnunsup.train.storage import codec

STORED = """
anomaly.calibration: scores probabilities
anomaly.residuals: mean weights scale
data.standardize: mean scale
evaluate.linear: mean scale weight bias
evaluate.neighbors: x codes weights
models._autoencoder_nets: encoder decoder
models._denoisers: net average buffers
models._encoders: encoder head
models._factor_em: mean loadings noise_variances
models._gan_nets: generator critic average
models._gmm_algorithm: weights means covariances
models._hmm_algorithm: initial transitions emissions
models._max_entropy_dual: multipliers moments entropy window
models._rbm_units: weights visible_bias hidden_bias
models._sphering: mean components mixing
models._vae_nets: encoder decoder
models.agglomerative: children heights sizes
models.boltzmann: weights visible_bias hidden_bias
models.byol: encoder head predictor buffers
models.classifier: encoder head buffers
models.dec: encoder decoder centers buffers
models.fabia: mean loadings uncertainty noise_variances prior evidence
models.isomap: embedding points geodesics neighbors
models.kernel_pca: kernel points weights offsets variances
models.kmeans: centers
models.lle: embedding points neighbors ridge
models.mae: embedding encoder bridge decoder head positions decoder_positions mask_token
models.masked_tokens: embedding encoder head
models.mds: embedding
models.moco: encoder head buffers
models.nmf: codes components
models.pca: mean components variances
models.random_projection: mean components
models.som: prototypes
models.spectral_biclustering: row_labels column_labels
models.tsne: embedding
"""


@pytest.mark.parametrize(("module", "fields"), [line.split(": ") for line in STORED.strip().splitlines()])
def test_stored_params_open_as_their_own_class(module, fields):
    params = codec.decode({"namedtuple": [f"fnunsup.{module}", "Params", dict.fromkeys(fields.split())]}, {})
    assert list(type(params).__annotations__) == fields.split()  # a stand-in for a lost class has none
