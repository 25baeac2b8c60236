import dataclasses
import math
import pickle
import shutil
import subprocess

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats as peer

import fnunsup as fu
from tests.stats import made_up

NAN = math.nan
LABELS = ["a|b", "**x** _y_", "50% & $5 #1", r"\input{x}", "[64]", "<b>~^", "β-VAE"]


def cells(runs, *arguments, **options):
    frame = runs.table(*arguments, format="dataframe", **options)
    return [list(frame), *frame.values.tolist()]


def column(*settings, mode=None, **options):
    runs = made_up.runs(*(({"k": k}, scores) for k, scores in enumerate(settings)))
    return [row[1] for row in cells(runs, "score", mode, **options)[1:]]


def test_the_three_formats_agree_with_scipy():
    scores = [-21.0, -21.5, -20.8], [-30.0, -33, -31]
    runs = made_up.runs(*zip([{"net": "a_1"}, {"net": "b"}], scores, strict=True))
    assert runs.table("score", "max").splitlines() == [
        "| net  |             score |",
        "| ---- | ----------------: |",
        r"| a\_1 | **-21.10 ± 0.90** |",
        "| b    |     -31.33 ± 3.79 |",
    ]
    latex = runs.table("score", "max", format="latex")
    assert latex.splitlines()[4:6] == [r"a\_1 & \textbf{$-$21.10 $\pm$ 0.90} \\", r"b & $-$31.33 $\pm$ 3.79 \\"]
    frame = pickle.loads(pickle.dumps(runs.table("score", "max", format="dataframe")))
    assert fu.stats.to_latex(frame) == latex
    for cell, own, bold in zip(frame.score, scores, [True, False], strict=True):
        low, high = peer.ttest_1samp(own, 0).confidence_interval()
        assert (cell.value, cell.half_width, cell.bold) == (
            pytest.approx(np.mean(own)),
            pytest.approx((high - low) / 2),
            bold,
        )


@pytest.mark.parametrize("mode", ["min", "max"])
def test_bold_is_the_paired_test_against_the_best(mode):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(12, 6)) + np.linspace(0, 6, 12)[:, None] + 100 * rng.normal(size=6)
    best = getattr(scores.mean(1), f"arg{mode}")()
    wanted = [i == best or peer.ttest_rel(own, scores[best]).pvalue * 11 >= 0.05 for i, own in enumerate(scores)]
    assert [cell.bold for cell in column(*scores, mode=mode)] == wanted
    assert 1 < sum(wanted) < 12
    assert not any(cell.bold for cell in column(*scores))


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ([[1000.0, 1100], [5.0, 7]], ["1050 ± 635", "6 ± 13"]),
        ([[0.5, 0.502], [900.0, 1100], [800.0, 1000]], ["0.50 ± 0.01", "1000.00 ± 1270.62", "900.00 ± 1270.62"]),
        ([[1e6 + 0.01, 1e6 + 0.012]], ["1000000.011 ± 0.013"]),
        ([[0.5, 0.5 + 3e-8], [0.75, 0.75]], ["0.5000 ± 0.0000", "0.7500 ± 0.0000"]),
        ([[1.0, 1.02], [3e20, 3.1e20]], ["1.01 ± 0.13", "(3.05 ± 0.64)e20"]),
        ([[2e-9, 2.1e-9], [0.0, 0.0]], ["(2.05 ± 0.64)e-9", "0 ± 0"]),
        ([[-1e-5, 0.0], [1.0, 1.1], [2.0, 2.1]], ["-0.00001 ± 0.00006", "1.05000 ± 0.63531", "2.05000 ± 0.63531"]),
        ([[12.3456], [-0.001]], ["12.345600", "-0.001000"]),
        ([[2e-9], [3e-10]], ["2.00e-9", "3.00e-10"]),
        ([[0.0, 0.0]], ["0 ± 0"]),
    ],
)
def test_decimals(settings, wanted):
    assert column(*settings) == wanted


def test_one_seed_and_failures():
    assert column([1.0], [2.0], [1.0], mode="min", decimals=1) == ["**1.0**", "2.0", "**1.0**"]
    got = column([0.0, 0.1, NAN], [5.0, 5.1, 5.2], [NAN] * 3, [1.0, math.inf, 1.1], mode="min", decimals=1)
    assert got == ["0.1 ± 0.6 (1 of 3 diverged)", "**5.1 ± 0.2**", "diverged", "1.1 ± 0.6 (1 of 3 not finite)"]


@pytest.mark.parametrize(
    ("bold", "wanted"), [("column", [1, 0, 0, 1, 0]), ("row", [1, 0, 1, 0, 1]), ("table", [1, 0, 0, 0, 0])]
)
def test_a_pivot_with_a_missing_cell(bold, wanted):
    means = {("a", 2): 1, ("a", 8): 9, ("b", 2): 3, ("b", 8): 5, ("c", 8): 7}
    runs = made_up.runs(*(({"net": net, "k": k}, [x - 0.1, x + 0.1]) for (net, k), x in means.items()))
    header, *rows = cells(runs, "score", "min", pivot="k", bold=bold)
    assert (header, [row[0] for row in rows], rows[2][1]) == (["net", "k=2", "k=8"], ["a", "b", "c"], None)
    found = [cell for row in rows for cell in row[1:] if cell]
    assert [(round(cell.value), cell.bold) for cell in found] == list(zip(means.values(), wanted, strict=True))


def test_several_metrics_of_which_one_is_not_every_setting_s():
    def doubled(run):
        return 2 * run.final("score")

    plain, more = made_up.runs(({"k": 1}, [1.0])), made_up.runs(({"k": 2}, [2.0]))[0]
    runs = fu.Runs([*plain, dataclasses.replace(more, history=more.history | {"kl": more.history["score"]})])
    assert cells(runs, {"score": "min", doubled: "max", "kl": None}, decimals=0, headers={"kl": "KL", "k": "K"}) == [
        ["K", "score", "doubled", "KL"],
        [1, "**1**", "2", None],
        [2, "2", "**4**", "2"],
    ]
    assert cells(runs, ["score", "kl"], pivot="k")[0] == ["score, k=1", "score, k=2", "kl, k=1", "kl, k=2"]


def test_labels_stay_text_in_markdown():
    text = made_up.runs(*(({"my|*name*": label}, [1.0]) for label in LABELS)).table("score")
    inline = [token.children for token in MarkdownIt().enable("table").parse(text) if token.type == "inline"]
    assert {child.type for children in inline for child in children} == {"text"}
    assert ["".join(child.content for child in children) for children in inline[::2]] == ["my|*name*", *LABELS]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(tmp_path):
    scores = [[-1.0, -1.1], [3e20, 4e20], [1.0, NAN]]
    runs = made_up.runs(*(({"a_b": x, "c%": y}, scores[i % 3]) for i, x in enumerate(LABELS) for y in LABELS[:2]))
    body = runs.table("score", "min", pivot="c%", format="latex")
    (tmp_path / "t.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}" + body + r"\end{document}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "t.tex"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_sampled_values_are_short_distinct_and_select_their_runs():
    ranges = {"lr": fu.search.log_uniform(1e-4, 1e-1), "decay": fu.search.uniform(0.999, 1)}
    settings = fu.search.sample(fu.random.key(0), 128, **ranges)
    runs = made_up.runs(*((setting, [1.0]) for setting in settings))
    for text in runs.table("score"), fu.stats.to_markdown(runs.summary("score")):
        rows = [line.replace("|", " ").split()[:2] for line in text.splitlines()[2:]]
        assert [len(set(own)) for own in zip(*rows, strict=True)] == [128, 128]
        assert max(len(cell) for row in rows for cell in row) <= 10
        shown, exact = np.array(rows, dtype=float), np.array([[*setting.values()] for setting in settings])
        np.testing.assert_allclose(shown - [0, 1], exact - [0, 1], rtol=0.05)
    assert list(runs.select(lr=cells(runs, "score")[6][0])) == [runs[5]]
    written = made_up.runs(*(({"lr": lr}, [1.0]) for lr in (0.123456, float(np.float32(0.1)), 1 / 3, 7, NAN)))
    assert [written.labels.text(run.config) for run in written] == [
        f"lr={lr}, seed=0" for lr in ("0.123456", "0.1", "0.333", "7", "nan")
    ]


@pytest.mark.parametrize(
    ("metrics", "options", "message"),
    [
        ("scor", {}, "`metrics` names the unknown metric"),
        ([], {}, "`metrics` must be"),
        ([("score", "min")], {}, "`metrics` must be"),
        ({"score": "high"}, {}, "`mode` must be"),
        ("score", {"pivot": "seed"}, r"`pivot` must name.*\['k'\]"),
        ("score", {"format": "tex"}, "`format` must be"),
        ("score", {"top": 1}, "`top` ranks by 'score'"),
        ("score", {"level": 95}, "`level` must be"),
        ("score", {"headers": {"x": "X"}}, "`headers` must be"),
    ],
)
def test_bad_arguments(metrics, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        made_up.runs(({"k": 1}, [1.0, 2])).table(metrics, **options)
