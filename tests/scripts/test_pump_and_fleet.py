import numpy as np
import pandas as pd
import pytest
import torch

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.data import standardize
from fnunsup.models import pca
from tests.helpers import normal, run_script

pytestmark = pytest.mark.slow
OWN = ["--quick", "--time", "when", "--label", "broken", "--train-rows", "200", "--ignore", "site"]


def test_the_t_squared_row_of_skab(real_data):
    alarms, labels = [], []
    for path in sorted((real_data / "skab").glob("[ov]*/*.csv")):
        table = fu.data.read_table(path, time="datetime")
        x = table.drop(columns=["datetime", "anomaly", "changepoint"])
        z = standardize.transform(standardize.fit(x[:400]), x)
        scores = anomaly.t_squared(pca.fit(z[:400]), z[400:]).values
        alarms.append(anomaly.alarms(anomaly.sustained(scores, 3, 5), 2 * 27.3454))
        labels.append(table.anomaly[400:])
    counts = anomaly.pointwise(torch.cat(alarms), pd.concat(labels))[["tp", "fp", "fn", "tn"]]
    assert counts.iloc[0].tolist() == [7331, 2119, 5440, 8911]


def test_quick_mode_follows_the_protocol(real_data, tmp_path):
    metrics = run_script("pump.py", tmp_path, "--quick", "--data", real_data / "skab")
    assert [metrics[f"T², leaderboard/{name}"] for name in ("tp", "fp", "fn", "tn")] == [7331, 2119, 5440, 8911]
    for method, name in {"monitor": "predictions", "autoencoder": "autoencoder_predictions"}.items():
        predictions = pd.read_csv(tmp_path / f"{name}.csv")
        assert list(predictions) == ["file", "row", "seed", "alarm"] and len(predictions) == 2 * 23_801
        hits = sum(
            own.alarm.to_numpy() @ pd.read_csv(real_data / "skab" / file, sep=";").anomaly[own.row].to_numpy()
            for file, own in predictions.groupby("file")
        )
        assert hits / 2 == metrics[f"{method}/tp"]
    assert metrics["monitor/f1"] >= 0.81 and metrics["monitor/false_alarm_rate"] <= 0.135
    assert metrics["monitor, defaults/f1"] >= 0.75
    assert pd.read_csv(tmp_path / "alarms.csv").sensor.notna().all()
    assert metrics["stale/anomaly-free/anomaly-free.csv"] == 1


def test_why_the_fault_free_file_of_skab_alarms(real_data):
    table = fu.data.read_table(real_data / "skab" / "anomaly-free" / "anomaly-free.csv", time="datetime")
    x = table[["Accelerometer1RMS", "Accelerometer2RMS"]]
    params = anomaly.residuals.fit(x[:400])
    assert params.weights[0].tolist() == pytest.approx([-0.04, -0.2], abs=0.006)
    assert ((x[-2000:].mean() - x[:400].mean()) / x[:400].std()).round().tolist() == [10, -8]
    assert anomaly.residuals.transform(params, x, length=40)[-2000:].mean(0).round().tolist() == [66, -64]


def own_file(seed):
    table = pd.DataFrame(normal(seed, 500, 3).numpy(), columns=list("pqr")).assign(site="north", broken=0)
    table.loc[380:449, "p"] += 4
    table.loc[380:449, "broken"] = 1
    return table


def run_on(folder, files):
    (folder / "data").mkdir(parents=True)
    for name, table in files.items():
        dated = table.assign(when=pd.date_range("2024-05-13", periods=len(table), freq="min"))
        dated.to_csv(folder / "data" / name, sep="\t" if name.endswith("tsv") else ",", index=False)
    metrics = run_script("pump.py", folder / "out", "--data", folder / "data", *OWN)
    alarms = pd.read_csv(folder / "out" / "predictions.csv").query("file == 'a.csv' and alarm == 1")
    return metrics, alarms[["seed", "row"]].to_numpy()


def test_a_file_is_judged_without_its_labels_or_a_clock(tmp_path):
    a, others = own_file(0), {"b.tsv": own_file(1), "c.csv": own_file(2).iloc[:, ::-1]}
    metrics, alarms = run_on(tmp_path / "first", {"a.csv": a, **others})
    assert min(metrics["autoencoder/f1"], metrics["monitor/f1"]) > 0.8 and len(alarms) > 70
    longer = pd.concat([a[:300], own_file(3)[:150], a[300:]])
    _, shifted = run_on(tmp_path / "second", {"a.csv": longer.assign(broken=1 - longer.broken), **others})
    np.testing.assert_array_equal(shifted, alarms + np.array([0, 150]))


def test_a_single_file_with_missing_readings(tmp_path):
    table = own_file(0)
    table.loc[[10, 250, 251], "q"] = np.nan
    metrics, _ = run_on(tmp_path, {"a.csv": table})
    assert metrics["unscored_rows"] == 2 + 3 and metrics["autoencoder/recall"] == 1
    assert (tmp_path / "out" / "timelines" / "a.png").exists()


def test_one_unlabelled_file_gives_timestamped_alarms_whose_text_stays_text(tmp_path):
    table = pd.DataFrame(normal(0, 1400, 2).numpy(), columns=["=1+1", "q"])
    table.loc[1200:1249, "=1+1"] += 20
    table["datetime"] = pd.date_range("2024-05-13", periods=1400, freq="min")
    table.to_csv(tmp_path / "=log.csv", index=False)
    metrics = run_script("pump.py", tmp_path / "out", "--data", tmp_path / "=log.csv")
    alarms = pd.read_csv(tmp_path / "out" / "alarms.csv", parse_dates=["time"], index_col="row")
    assert metrics == {"alarm_rate/=log.csv": pytest.approx(len(alarms) / 700)} and len(alarms) < 90
    assert alarms.time.tolist() == table.datetime[alarms.index].tolist()
    assert alarms.loc[1200:1249, ["file", "sensor"]].values.tolist() == [["'=log.csv", "'=1+1"]] * 50


def test_files_in_another_style_and_a_threshold_gone_stale(tmp_path):
    steady = own_file(1).drop(columns="broken").assign(p=normal(2, 500).numpy())
    drifting = steady.assign(q=steady.q + (steady.index - 200).to_numpy().clip(0) / 100)
    for name, table in {"a.csv": own_file(0), "steady.csv": steady, "drifting.csv": drifting}.items():
        dated = table.assign(when=pd.date_range("2024-03-04", periods=500, freq="min").strftime("%d.%m.%Y %H:%M"))
        dated[list("pqr")] = dated[list("pqr")].clip(-3.9, 4.9) + 5  # all like 1,234
        names, rows = dated.to_csv(sep=";", decimal=",", float_format="%.3f", index=False).split("\n", 1)
        (tmp_path / name).write_text(f"{names}\nbar;°C;l/min\n{rows}", encoding="cp1252")
    style = ["--dayfirst", "--decimal", ",", "--skip", "2"]
    metrics = run_script("pump.py", tmp_path / "out", "--data", tmp_path, *OWN, *style)
    assert metrics["autoencoder/recall"] == 1
    assert (metrics["stale/steady.csv"], metrics["stale/drifting.csv"]) == (0, 1)


def test_the_fleet_script(tmp_path):
    metrics = run_script("fleet.py", tmp_path, "--quick")
    assert metrics["persistence and context/lead_hours"] > metrics["single rows/lead_hours"]
    assert metrics["calibration/brier"] < metrics["calibration/constant_brier"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"latent.png", "timelines.png"}


def test_a_column_of_ids_is_not_clustered_by(tmp_path):
    table = pd.DataFrame(normal(0, 60, 2).numpy(), columns=list("pq")) + 9 * (np.arange(60)[:, None] % 2)
    clusters = []
    for name, own in {"plain": table, "ids": table.assign(row_number=range(60), UserID=np.arange(60) ** 2)}.items():
        own.to_csv(tmp_path / "x.csv", index=False)
        run_script("cluster_csv.py", tmp_path / name, tmp_path / "x.csv", "--quick")
        clusters.append(pd.read_csv(tmp_path / name / "clusters.csv").cluster.tolist())
    assert clusters[0] == clusters[1]
