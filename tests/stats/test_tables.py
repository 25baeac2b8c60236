import csv
import html
import io
import math
import re

import numpy as np
import pandas as pd
import pytest

from fnunsup import stats

LABELS = ["a|b", "a\\|b", "_x_ *y* `z`", "50% & $5", "<b>&amp;</b>", "two\nlines", "[a](b)", "=1+1", "-x", "+1", "@a"]


def test_markdown_cells_read_back_as_their_labels():
    lines = stats.to_markdown(pd.DataFrame({"my|label": LABELS, "n": -1})).splitlines()
    del lines[1]
    for line, label in zip(lines, ["my|label", *LABELS], strict=True):
        _, cell, _, _ = re.split(r"(?<!\\)\|", line)
        assert not re.search(r"[<>*_`$\[\]\\]", re.sub(r"\\.|<br>", "", cell))
        assert html.unescape(re.sub(r"\\(.)", r"\1", cell.strip().replace("<br>", "\n"))) == label


def test_markdown_layout():
    frame = pd.DataFrame({"net": ["a", None], "mean": [-0.123456, math.nan], "n": [12345, 2], "big": [12345.6, 1e-7]})
    assert stats.to_markdown(frame) == (
        "| net |    mean |     n |   big |\n"
        "| --- | ------: | ----: | ----: |\n"
        "| a   | -0.1235 | 12345 | 12346 |\n"
        "|     |         |     2 | 1e-07 |\n"
    )


def test_rounding_does_not_hide_an_interval():
    frame = pd.DataFrame({"mean": [-1130.26412], "low": [-1130.27031], "high": [-1130.25793]})
    assert "| -1130.264 | -1130.27 | -1130.258 |" in stats.to_markdown(frame)


def test_latex():
    labels = ["50% & $5 #1", r"\input{x}", "[64]", "<a|b>\n~^", "β--VAE", "long " * 20 + "end"]
    lines = stats.to_latex(pd.DataFrame({"val_loss{}": labels, "x": [-1.5, math.nan, 1, 2, 3, 4]})).splitlines()
    assert lines[:3] == [r"\begin{tabular}{lr}", r"\toprule", r"val\_loss\{\} & x \\"]
    assert lines[4:-2] == [
        r"50\% \& \$5 \#1 & -1.5 \\",
        r"\textbackslash{}input\{x\} &  \\",
        r"{[}64{]} & 1 \\",
        r"\textless{}a\textbar{}b\textgreater{} \textasciitilde{}\textasciicircum{} & 2 \\",
        r"$\beta$-{}-VAE & 3 \\",
        labels[-1] + r" & 4 \\",
    ]


def test_csv_keeps_text_inert_and_numbers_exact():
    labels = [*LABELS, " =1", "\t1", 'a,"b"\r=c', -2.5, -3]
    text = stats.to_csv(pd.DataFrame({"=name": labels, "x": -1 / 3, "y": np.float32(-0.5), "z": math.nan}))
    header, *rows = csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["'=name", "x", "y", "z"]
    formulas = {"=1+1", "-x", "+1", "@a", " =1", "\t1"}
    assert rows == [["'" + label if label in formulas else label, -1 / 3, -0.5, ""] for label in labels]


@pytest.mark.parametrize("write", [stats.to_markdown, stats.to_latex, stats.to_csv])
def test_an_index_is_kept_only_if_it_says_something(write):
    frame = pd.DataFrame({"net": ["wide", "deep"], "hidden": [[1, 2], [3]], "x": [2.0, 1.0]})
    assert write(frame.set_index("net")) == write(frame)
    assert write(frame.sort_values("x")) == write(frame.sort_values("x", ignore_index=True))
    assert "hidden" in write(frame[:0])
    with pytest.raises(TypeError, match="DataFrame"):
        write([1])


def test_close_settings_do_not_read_alike():
    frame = pd.DataFrame({"decay": [0.99999, 0.999999, 1.0], "mean": [1 / 3, 1 / 3 + 1e-9, 0.123456]})
    cells = [line.replace("|", " ").split() for line in stats.to_markdown(frame).splitlines()[2:]]
    assert cells == [["0.99999", "0.3333"], ["0.999999", "0.3333"], ["1", "0.1235"]]
