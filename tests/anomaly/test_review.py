import csv
import math

import pandas as pd
import pytest

from fnunsup import anomaly
from fnunsup.anomaly import review

NAMES = [
    "=1+1",
    "+a",
    "-b",
    "@c",
    "007",
    "1-2",
    "MAR1",
    "true",
    "'x",
    "y'",
    " z ",
    "\t=2",
    'a,"b";c',
    "NA",
    "泵",
    "l\nm",
]


def four_events():
    scores = [9.5, 0, 7.25, 0, 6.5, 0, 5.5]
    return anomaly.events(scores, 5, machine=[1, 1, 1, 1, 2, 2, 2], time=pd.date_range("2024-01-02", periods=7))


def resave(path, verdicts, encoding="utf-8", header=str, **options):
    """As a spreadsheet would, with a column of the reviewer's own."""
    table = pd.read_csv(path).assign(verdict=verdicts, checked_by="the night shift")
    table[::-1].rename(columns=header).to_csv(path, index=False, encoding=encoding, **options)


def test_text_stays_text_and_comes_back_unchanged(tmp_path):
    path = tmp_path / "queue.csv"
    review.write(anomaly.events([9] * len(NAMES), 5, machine=NAMES, regime=NAMES).assign(**{"=own": "=3"}), path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["machine"] for row in rows if not row["machine"].startswith("'")} == {'a,"b";c', "NA", "泵", "l\nm"}
    assert rows[0]["'=own"] == "'=3"
    queue = review.read(path).sort_values("first_row")
    assert queue.machine.tolist() == queue.regime.tolist() == NAMES


@pytest.mark.parametrize(
    "saved",
    [{}, {"sep": ";", "decimal": ",", "encoding": "cp1252", "header": str.upper}, {"sep": "\t", "encoding": "utf-16"}],
)
def test_verdicts_feed_the_next_threshold(tmp_path, saved):
    review.write(four_events(), path := tmp_path / "queue.csv")
    resave(path, ["FAULT", "False_Alarm ", "false alarm", "Unsure"], **saved)
    queue = review.read(path)
    assert [range(7)[event.first_row] for event in queue.itertuples()] == [6, 4, 2, 0]
    assert review.next_threshold(queue, 5, miss=1, false_alarm=1) == (9.5 + 7.25) / 2
    each = review.next_thresholds(queue, {1: 5, 2: 5, 3: 4}, "machine", miss=1, false_alarm=1)
    assert each == {1: 8.375, 2: 6.5, 3: 4}


def test_a_costly_miss_keeps_the_threshold():
    queue = four_events().assign(verdict=["fault", "false alarm", "false alarm", "fault"])
    assert review.next_threshold(queue, 5, miss=10, false_alarm=1) == 5
    assert review.next_threshold(queue, 5, miss=1, false_alarm=1) == 8.375
    assert review.next_threshold(queue.assign(verdict=""), 5, miss=1, false_alarm=1) == 5


def test_writing_never_overwrites_verdicts(tmp_path):
    path = tmp_path / "queue.csv"
    review.write(four_events(), path)
    review.write(four_events()[:3], path)
    blank = path.read_text("utf-8")
    edits = [blank.replace('"",""', '"","fault"', 2), blank.replace(",", ";"), "my,own\n1,2\n"]
    for edited in [*edits, pd.read_csv(path).assign(verdict="fault").to_csv(index=False)]:
        path.write_text(edited, "utf-8")
        with pytest.raises(FileExistsError):
            review.write(four_events(), path)
        assert path.read_text("utf-8") == edited


def test_a_misspelt_verdict_is_named(tmp_path):
    review.write(four_events(), path := tmp_path / "queue.csv")
    resave(path, ["", "", "", "fualt"])
    with pytest.raises(ValueError, match="'fualt'"):
        review.read(path)


@pytest.mark.parametrize("scores, peaks", [([0], []), ([math.inf, 0, math.nan], [math.nan, math.inf])])
def test_queues_with_no_events_or_no_finite_peak(tmp_path, scores, peaks):
    review.write(anomaly.events(scores, 5, missing="alarm"), path := tmp_path / "queue.csv")
    queue = review.read(path)
    assert queue.peak.tolist() == pytest.approx(peaks, nan_ok=True)
    assert review.next_threshold(queue, 5, miss=1, false_alarm=1) == 5
