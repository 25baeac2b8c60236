"""t-SNE against scikit-learn's Barnes-Hut: perplexity 30, a PCA start, and 1,000 steps of which 250 are exaggerated."""

import harness

from works import Work


def our_tsne(x):
    import fnunsup as fu
    from fnunsup.models import tsne

    return lambda: tsne.fit(fu.random.key(0), x).embedding.numpy()


def sklearn_tsne(x):
    from sklearn.manifold import TSNE

    return lambda: TSNE(random_state=0, n_jobs=-1).fit_transform(x)


def trustworthiness(x, embedding):
    from fnunsup.metrics import neighborhoods

    return neighborhoods.trustworthiness(x, embedding).item()


CONTENDERS = {"fnunsup": our_tsne, "scikit-learn": sklearn_tsne}
WORKS = [
    Work(name, rows, harness.fashion_images, CONTENDERS, trustworthiness, tolerance=0.01)
    for name, rows in (("tsne", 10_000), ("tsne-large", 20_000))
]
