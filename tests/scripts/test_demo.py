import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_the_demo_trades_reconstruction_against_kl(tmp_path):
    metrics = run_script("beta_vae.py", tmp_path)
    elbo, reconstruction, kl = (
        [metrics[f"beta={beta}/lr=0.003/val/{name}"] for beta in (0.25, 1, 4)]
        for name in ("elbo", "reconstruction", "kl")
    )
    assert reconstruction == sorted(reconstruction, reverse=True)
    assert kl == sorted(kl, reverse=True)
    assert elbo[1] > max(elbo[0], elbo[2]) + 1  # only β = 1 trains on the ELBO itself
    assert {path.name for path in tmp_path.glob("*.png")} == {"curves.png", "samples.png"}


def test_quick_mode(tmp_path):
    assert len(run_script("beta_vae.py", tmp_path, "--quick")) == 18
