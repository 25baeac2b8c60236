import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.signal import lfilter

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.anomaly import monitor
from tests.helpers import assert_equal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a healthy log gets no warning
KEY = fu.random.key(0)
N = 2000  # rows of history
SENSORS = ["white", "slow", "daily", "coarse"]


def autoregression(rng, weight, shape):
    noise = rng.normal(size=(shape[0] + 500, *shape[1:]))
    return lfilter([(1 - weight**2) ** 0.5], [1, -weight], noise, axis=0)[500:]


def healthy(seed=0, rows=3000):
    """Each sensor has a standard deviation of about 1."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "t": pd.date_range("2024-03-20", periods=rows, freq="10min"),
            "white": 50 + rng.normal(size=rows),
            "slow": autoregression(rng, 0.98, (rows,)),
            "daily": 1.4 * np.sin(np.arange(rows) * 2 * np.pi / 144) + 0.02 * rng.normal(size=rows),
            "coarse": 7 + 2 * (autoregression(rng, 0.8, (rows,)) / 2).round(),
        }
    )


def eventful():
    """With a step, a frozen sensor, an outage, scattered missing readings, an empty row, a gap and a repeated time."""
    log = healthy()
    log.loc[2100:2130, "white"] += 5
    log.loc[2040:2090, "slow"] = 0.25
    log.loc[2020:2060, "daily"] = np.nan
    log[SENSORS] = log[SENSORS].mask(np.random.default_rng(1).random((len(log), 4)) < 0.1)
    log.loc[2010, SENSORS] = np.nan
    log.loc[2070:, "t"] += pd.Timedelta("1D")
    log.loc[2080, "t"] = log.t[2079]
    return log


def fit(log, **options):
    return monitor.fit(KEY, log[:N], time="t", **options)


def watch(log, **options):
    return monitor.check(fit(log, **options), log[N:])


def assert_same(a, b):
    assert_frame_equal(a, b, check_exact=True)


def test_each_row_gets_its_time_and_an_alarm_names_its_sensor():
    log = healthy().set_axis(np.arange(3000) + 7)
    log.loc[2500:2599, "white"] += 4
    found = watch(log)
    assert list(found) == ["t", "score", "alarm", "sensor"] and found.t.equals(log.t[N:])
    assert found.loc[2510:2599].sensor.eq("white").all() and found.loc[:2499].alarm.mean() < 0.03
    assert found.alarm.equals(found.score > 1) and found.alarm.equals(found.sensor != "")


def test_the_score_is_the_largest_of_the_three_signals_over_its_limit():
    log = healthy()
    detector = fit(log, length=7)
    u = log[SENSORS] - log[SENSORS][:N].mean()
    weights = (u * u.shift())[:N].sum() / (u.shift() ** 2)[:N].sum()
    r = u - weights * u.shift()
    signals = np.abs([u.rolling(7).mean(), r.rolling(7).mean(), r]) / detector.limits.numpy()[:, None]
    np.testing.assert_allclose(monitor.check(detector, log[N:]).score, signals.max((0, 2))[N:], rtol=1e-9)


@pytest.mark.parametrize("size", [1, 3, 10, 64])
def test_a_stream_in_pieces_scores_exactly_as_the_whole(size):
    log = eventful()[:2115]
    detector, pieces = fit(log), []
    whole = monitor.check(detector, log[N:])
    assert {"white", "slow"} <= set(whole.sensor)
    for first in range(N, len(log), size):
        pieces.append(monitor.check(detector, log[first : first + size]))
        detector = monitor.advance(detector, log[first : first + size])
    assert_same(pd.concat(pieces), whole)
    assert_equal(monitor.advance(detector, log[:0]).context.runs, detector.context.runs)
    assert list(monitor.check(detector, log[:0])) == list(whole)


def test_a_saved_detector_scores_tomorrow_as_part_of_the_whole(tmp_path):
    log = eventful()
    whole = monitor.check(fit(log), log)
    fu.save(tmp_path / "detector", fit(log))
    for today in log[N:2060], log[2060:]:
        detector = fu.load(tmp_path / "detector")
        assert_same(monitor.check(detector, today), whole.loc[today.index])
        fu.save(tmp_path / "detector", monitor.advance(detector, today))
    with pytest.raises(ValueError, match="starts before the last row"):
        monitor.check(fu.load(tmp_path / "detector"), log[2500:])


def test_a_long_log_scores_as_its_two_parts():
    log = healthy(rows=40_000)
    log.loc[::7, "slow"] = np.nan
    detector = fit(log)
    rest = monitor.check(monitor.advance(detector, log[N:5001]), log[5001:])
    assert_same(rest, monitor.check(detector, log).iloc[5001:])


def test_columns_are_matched_by_name_and_text_is_passed_over():
    log = eventful()
    detector = fit(log.assign(site="north", note=None))
    assert detector.sensors == tuple(SENSORS)
    assert_same(monitor.check(detector, log[N:].iloc[:, ::-1].assign(other=1.5)), watch(log))
    assert_same(watch(log.iloc[:, ::-1]), watch(log))
    assert_same(watch(log.astype(dict.fromkeys(SENSORS, "Float64"))), watch(log))
    with pytest.raises(ValueError, match=r"lacks the columns \['slow'\]"):
        monitor.check(detector, log.drop(columns="slow"))


def test_labels_and_clocks_are_never_sensors():
    log = eventful()
    labelled = log.assign(fault=(log.index > 2500).astype(float))
    with pytest.warns(UserWarning, match=r"\['fault'\].*labels"):
        assert_same(watch(labelled), watch(log))
    assert_same(watch(labelled, ignore="fault"), watch(log))
    assert watch(labelled, sensors=["fault"]).sensor.loc[2501:].eq("fault").all()
    with pytest.raises(ValueError, match=r"\['row'\].*counter"):
        fit(log.assign(row=log.index), trust_history=True)


def test_scores_do_not_depend_on_the_clock_or_the_row_number():
    log = eventful()
    detector, expected = fit(log), watch(log).score.to_numpy()
    zoned = log.t.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")  # summer time starts within it
    for times in zoned, log.t + pd.Timedelta("1000D 7h"), (log.t - log.t[0]).dt.total_seconds():
        np.testing.assert_array_equal(watch(log.assign(t=times)).score, expected)
    later = log[N:].assign(t=log.t + pd.Timedelta("99D")).reset_index(drop=True)
    with pytest.warns(UserWarning, match="after the history ends"):
        np.testing.assert_array_equal(monitor.check(detector, later).score[60:], expected[60:])
    moved = log.assign(t=zoned.dt.tz_convert("Asia/Tokyo"))[N:]
    np.testing.assert_array_equal(monitor.check(fit(log.assign(t=zoned)), moved).score, expected)


def test_times_may_be_text_or_arrow_and_a_detector_takes_either():
    pytest.importorskip("pyarrow")
    log = eventful()
    zoned = log.t.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin")  # its text has two offsets
    expected = watch(log).score
    for dates in log.t, zoned:
        for times in dates.astype(str), dates.convert_dtypes(dtype_backend="pyarrow"):
            other = log.assign(t=times)
            assert watch(other).score.equals(expected)
            assert monitor.check(fit(log.assign(t=dates)), other[N:]).score.equals(expected)
    assert fu.data.audit(other, time="t").equals(fu.data.audit(log, time="t"))


def test_checking_a_later_piece_without_advance_warns():
    log = healthy()
    log.loc[2500:, "white"] += 4
    detector, row = fit(log), log[2600:2601]
    with pytest.warns(UserWarning, match=r"monitor\.advance"):
        assert not monitor.check(detector, row).alarm.item()
    assert monitor.check(monitor.advance(detector, log[N:2550]), row).alarm.item()
    assert not monitor.check(monitor.advance(detector, log[:0]), row).alarm.item()  # a true gap, so no warning


def test_a_sensor_that_stops_reporting_is_named_in_a_file_and_in_a_stream():
    log = healthy()
    log.loc[2500:, "slow"] = np.nan
    detector = fit(log)
    monitor.check(detector, log[N:2650])
    for own, rows in (detector, log[N:2651]), (monitor.advance(detector, log[N:2650]), log[2650:2651]):
        with pytest.warns(UserWarning, match=r"^\['slow'\] have stopped reporting"):
            monitor.check(own, rows)


@pytest.mark.parametrize(
    ("rows", "value", "message"),
    [(slice(500, 700), 50, r"^\['white'\] look frozen"), (500, -9999, r"wild readings, such as \{'white': -9999.0\}")],
)
def test_a_fault_in_the_history_that_would_blind_a_sensor_is_named(rows, value, message):
    log = healthy()
    log.loc[rows, "white"] = value
    with pytest.warns(UserWarning, match=message):
        fit(log)
    assert fit(log, trust_history=True).sensors == tuple(SENSORS)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda log: log[::-1], ValueError, "runs backwards at row 1"),
        (lambda log: log.assign(t=log.t.mask(log.index == 5)), ValueError, "`time` is missing in row 5"),
        (lambda log: log.assign(t=log.t.dt.strftime("%d/%m/%Y %H:%M")), TypeError, "has '20/03/2024 00:00'.*format="),
        (lambda log: log.assign(t=log.t.astype(str).mask(log.index == 5)), ValueError, "`time` is missing in row 5"),
        (lambda log: log.assign(t=log.t.astype(str) + np.where(log.index == 5, "Z", "")), ValueError, "and without"),
        (lambda log: log.assign(slow=log.slow.astype(str).str.replace(".", ",")), TypeError, "'slow'.*read_table"),
        (lambda log: log.set_index("t"), ValueError, "reset_index"),
        (lambda log: log.assign(slow=log.slow.astype(object).mask(log.index == 5, "Bad")), TypeError, "'slow'.*Bad"),
        (lambda log: pd.concat([log, log.slow], axis=1), ValueError, "'slow' more than once"),
        (lambda log: log.to_numpy(), TypeError, "must be a DataFrame"),
    ],
)
def test_a_spoilt_log_is_refused_by_both_calls(spoil, error, message):
    with pytest.raises(error, match=message):
        fit(spoil(healthy()))
    with pytest.raises(error, match=message):
        monitor.check(fit(healthy()), spoil(healthy()))


def test_bad_arguments_are_named():
    log = healthy()
    for options in {"rate": 0}, {"length": 0}, {"tolerance": 1}, {"tolerance": {"x": 1}}, {"tolerance": {"slow": -1}}:
        with pytest.raises((TypeError, ValueError), match=f"`{next(iter(options))}"):
            fit(log, **options)
    with pytest.raises(ValueError, match="with a time zone, but the history had dates without"):
        monitor.check(fit(log), log.assign(t=log.t.dt.tz_localize("UTC")))
    with pytest.raises(TypeError, match="`detector` must be"):
        monitor.check(log, log)


@pytest.mark.parametrize("missing", [np.nan, np.inf])
def test_a_missing_reading_costs_only_that_reading(missing):
    log = healthy()
    log.loc[2500:, "white"] += 4
    holed = log.copy()
    holed.loc[[5, 900, 2600], "slow"] = holed.loc[[70, *range(2700, 2800)], "white"] = missing
    holed.loc[2900, SENSORS] = missing
    found = watch(holed)
    assert found.sensor[[2600, 2800, 2801, 2901]].eq("white").all() and "white" not in set(found.sensor.loc[2700:2799])
    assert found.index[found.score.isna()].tolist() == [2900] and not found.alarm[2900]
    dropped = holed[np.isfinite(holed.white)]
    alone = monitor.check(monitor.fit(KEY, dropped.loc[: N - 1], time="t", sensors="white"), dropped.loc[N:])
    assert_same(watch(holed, sensors="white").dropna(), alone)


@pytest.mark.parametrize(("sensor", "size"), [("white", 12), ("slow", 5), ("daily", 1.5)])
def test_a_spike_right_after_a_missing_reading_alarms(sensor, size):
    log = healthy()
    log.loc[2500, sensor] += size
    log.loc[2499, sensor] = np.nan
    detector = fit(log, sensors=sensor)
    (mean,), (weight,), limit = detector.mean.tolist(), detector.weights[0].tolist(), detector.limits[2].item()
    error = log[sensor][2500] - mean - weight * (log[sensor][2498] - mean)
    found = monitor.check(detector, log[N:]).loc[2500]
    assert found.alarm and found.score == pytest.approx(abs(error) * max(1 / 2, 1 - abs(weight)) / limit)


def test_gaps_and_outages_raise_no_alarm_in_a_sensor_that_moved_on():
    log = healthy()
    log.loc[N:, "daily"] = log.daily.mask(np.random.default_rng(0).random(3000) < 0.4)
    assert not watch(log.drop(range(2540, 2600)), sensors="daily").alarm.any()


def test_a_sensor_may_be_logged_less_often_than_the_others():
    log = healthy()
    log.loc[2500:, "white"] += 4
    log["white"] = log.white[::3]
    assert watch(log).sensor.loc[2550::3].eq("white").all()


@pytest.mark.parametrize(("sensor", "within"), [("white", 11), ("slow", 11), ("daily", 11), ("coarse", 300)])
def test_a_frozen_sensor_alarms_whatever_its_tolerance_and_the_audit_flags_it(sensor, within):
    log = healthy()
    log.loc[2400:, sensor] = log[sensor].sort_values().iloc[1500]
    assert watch(log, tolerance={sensor: 100}).sensor.loc[2400 + within :].eq(sensor).mean() > 0.99
    assert fu.data.audit(log, time="t")[["problem", "column"]].values.tolist() == [["frozen sensor", sensor]]


def test_a_constant_sensor_or_a_setting_is_not_frozen_and_a_constant_one_alarms_when_it_moves():
    log = healthy(rows=9000).assign(constant=0.1, setting=lambda log: 5.0 + (log.index // 500 % 2) * (log.index < N))
    log.loc[8900:, "constant"] = 0.1001
    found = watch(log, sensors=["constant", "setting"])
    assert found.sensor.tolist() == [""] * 6900 + ["constant"] * 100 and np.isfinite(found.score).all()
    assert not watch(log, sensors="constant", tolerance={"constant": 0.001}).alarm.any()


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_deviation_alarms_only_beyond_the_tolerance(unit):
    log = healthy()
    log["white"] = unit * (log.white + np.select([log.index >= 2700, log.index >= 2300], [25, 15]))
    assert watch(log).sensor.loc[2310:].eq("white").all()
    found = watch(log, tolerance={"white": 20 * unit}).sensor.eq("white")
    assert not found.loc[:2699].any() and found.loc[2710:].all()


def test_a_spike_below_the_tolerance_is_quiet_in_a_sensor_that_swings_beyond_it():
    log = healthy()
    log.loc[2484, "daily"] += 0.5  # at the top of its cycle
    assert [watch(log, tolerance={"daily": own}).sensor[2484] for own in (0.3, 0.7)] == ["daily", ""]


def test_results_depend_on_neither_the_units_nor_the_zero_of_a_sensor():
    log = eventful()
    other = log.assign(white=(log.white - 50) * 1e-9, slow=1e6 - 1.8 * log.slow, coarse=log.coarse + 273.15)
    assert_frame_equal(watch(other), watch(log), rtol=1e-6)


@pytest.mark.parametrize("sensor", SENSORS)
@pytest.mark.parametrize("rows", [1, 700], ids=["step", "drift"])
def test_a_large_lasting_shift_is_not_hidden_by_the_autoregression(sensor, rows):
    log = healthy()
    log[sensor] += 10 * np.clip((log.index - 2100) / rows, 0, 1)
    assert watch(log).sensor.loc[2110 + rows :].eq(sensor).all()


def test_a_spike_that_is_small_beside_the_daily_cycle_alarms():
    log = healthy()
    log.loc[2500, "daily"] += 0.5
    assert watch(log).sensor[2500] == "daily"


def test_a_short_history_is_refused_by_sensor_unless_trusted():
    log = healthy()
    with pytest.raises(ValueError, match=r"too short.*needs 500.*'white': 400.*trust_history"):
        fit(log[:400])
    with pytest.raises(ValueError, match="`log` has no rows"):
        fit(log[:0])
    with pytest.raises(ValueError, match="needs 5000"):
        fit(log, rate=0.001)
    with pytest.raises(ValueError, match=r"fewer: \{'slow': 100\}"):
        fit(log.assign(slow=log.slow[:100]))
    with pytest.raises(ValueError, match=r"fewer: \{'slow': 0\}"):
        fit(log.assign(slow=np.nan), trust_history=True)
    assert monitor.check(fit(log[:40], trust_history=True), log[40:]).score.notna().all()


@pytest.mark.parametrize("rise", [3, -30, 300])
@pytest.mark.parametrize("start", [0, 1400])
def test_a_trending_history_is_refused_by_sensor_unless_trusted_or_tolerated(rise, start):
    log = healthy()
    log["white"] += rise * np.clip((log.index - start) / (N - start), 0, None)
    with pytest.raises(ValueError, match=r"^\['white'\] are still trending.*trust_history"):
        fit(log)
    for options in {"trust_history": True}, {"tolerance": {"white": 2 * abs(rise)}}:
        assert fit(log, **options).sensors == tuple(SENSORS)


def test_a_warm_up_that_has_levelled_off_is_accepted():
    log = healthy()
    log["white"] -= 30 * np.exp(-log.index / 400)
    assert watch(log).alarm.mean() < 0.03


@pytest.mark.parametrize("rate", [0.01, 0.05])
@pytest.mark.parametrize(("weight", "cycle", "least"), [(0, 0, 0.5), (0.9, 0, 0.1), (0.97, 0, 0), (0.5, 3, 0)])
def test_healthy_logs_are_accepted_and_alarm_at_about_the_rate_or_less(weight, cycle, least, rate):
    rng, rows, rates = np.random.default_rng(0), np.arange(6000), []
    for _ in range(8):
        x = autoregression(rng, weight, (6000, 3)) + cycle * np.sin(rows[:, None] / 100 + rng.uniform(0, 7, 3))
        rates.append(watch(pd.DataFrame(x).assign(t=rows), rate=rate).alarm.mean())
    assert least * rate <= np.mean(rates) < 1.5 * rate


def test_a_detector_for_each_load_finds_the_faults_of_the_simulated_fleet():
    fleet = fu.data.fleet(KEY, days=40)
    old = fleet.time < fleet.time[2880]
    found = pd.concat(
        monitor.check(monitor.fit(KEY, own[old[own.index]], time="time", ignore="fault"), own)
        for _, own in fleet.groupby(["machine", "regime"])
    ).sort_index()[~old]
    new = fleet[~old]
    assert anomaly.eventwise(found.alarm, new.fault, new.time, machine=new.machine).detected.item() == 12
    assert anomaly.pointwise(found.alarm, new.fault).false_alarm_rate.item() < 0.03


@pytest.mark.slow
def test_the_fault_free_file_of_skab_is_refused_while_it_warms_up_and_then_is_quiet(real_data):
    log = fu.data.read_table(real_data / "skab" / "anomaly-free" / "anomaly-free.csv", time="datetime")
    for rows in 400, 1000, 2000, 3000:
        with pytest.raises(ValueError, match="Thermocouple"):
            monitor.fit(KEY, log[:rows], time="datetime")
    for rows in 4000, 5000, 6000:
        assert monitor.check(monitor.fit(KEY, log[:rows], time="datetime"), log[rows:]).alarm.mean() < 0.01
