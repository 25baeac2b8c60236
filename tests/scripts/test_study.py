import pytest

from tests.helpers import ROOT, run_script


@pytest.mark.slow
def test_the_study_gives_a_winner_its_table_and_a_figure(tmp_path):
    metrics = run_script("study.py", tmp_path, "--quick")
    winner = (tmp_path / "table.tex").read_text().splitlines()[4]
    lr, beta, elbo = (
        float(cell.replace("$-$", "-").removeprefix(r"\textbf{").split()[0]) for cell in winner.split(" & ")[:3]
    )
    assert [lr, beta, elbo] == pytest.approx([metrics[name] for name in ("lr", "beta", "test/elbo")], rel=5e-3)
    assert (tmp_path / "search.png").stat().st_size
    assert len((ROOT / "scripts/study.py").read_text().splitlines()) < 40
