"""Imports are summed or replace each other, and can be undone."""

import io
import json
from datetime import timedelta

import numpy as np
import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_edge import InputError, Station, read_load
from fedgame_edge.schema.training import DailyLoss
from fedgame_edge.storage import forecast_archive
from fedgame_edge.storage.history_editor import edit_history
from fedgame_edge.timeseries.load_series import LoadSeries
from fedgame_edge.timeseries.resampling import ImportedLoad, Spans
from tests.support.meters import get_site_kw, list_warnings_at, make_time, read_energy_kwh, read_slots_kw

START_S = make_time().timestamp()
YEAR_H = 8760


@pytest.fixture
def station(tmp_path):
    with Station(tmp_path / "state") as station:
        yield station


def make_sessions(*rows, station="", **metadata):
    """Return an import of sessions, from rows of (start_h, length_h, kwh)."""
    start_h, length_h, kwh = np.array(rows, float).T
    return ImportedLoad(
        [Spans(START_S + 3600 * start_h, START_S + 3600 * (start_h + length_h), kwh)], True, [station], **metadata
    )


def make_series(kw, first_h=0, station="", **metadata):
    start_s = START_S + 3600.0 * (first_h + np.arange(len(kw)))
    return ImportedLoad([Spans(start_s, start_s + 3600, np.array(kw, float))], False, [station], **metadata)


def read_hourly_kw(station, count):
    return station.load_kw(make_time(0), make_time(hours=count), 60)


def read_total_kwh(station):
    return read_energy_kwh(station, make_time(-400), make_time(500))


def prune_history(station, retention_days):
    with edit_history(station._state.load) as editor:
        editor.prune_history(retention_days)


@pytest.mark.parametrize(
    ("years", "reason"),
    [(60, "dated in the future"), (1, "dated far from the others"), (-9, "dated far from the others")],
)
def test_mistyped_year_is_skipped_and_causes_no_pruning(station, years, reason):
    station.import_load(make_series(np.full(40 * 24, 10)))
    station.import_load(make_sessions((1000, 2, 8), (1030, 1, 5), (1050 + years * YEAR_H, 2, 9), (1070, 2, 7)))
    assert station.history()[-1].skipped == {reason: 1}
    prune_history(station, 60)
    assert read_total_kwh(station) == pytest.approx(9600 + 20)


def test_import_entirely_in_the_future_is_rejected(station):
    with pytest.raises(InputError, match="1 rows: dated in the future"):
        station.import_load(make_sessions((60 * YEAR_H, 2, 9)))
    assert station.history() == []


def test_idle_time_between_distant_sessions_does_not_replace_a_series(station):
    station.import_load(make_series(np.full(240, 10)))
    station.import_load(make_sessions((-500, 2, 8), (-470, 1, 5), (700, 2, 9), (730, 2, 7)))
    assert read_total_kwh(station) == pytest.approx(2400 + 29)


@pytest.mark.parametrize("names", [("", ""), ("", "A"), ("A", "A")])
@pytest.mark.parametrize("order", [1, -1])
def test_series_has_priority_over_sessions_in_either_order(station, names, order):
    for imported in [make_series([9, 1], station=names[0]), make_sessions((0, 4, 12), station=names[1])][::order]:
        station.import_load(imported)
    assert read_hourly_kw(station, 4) == [9, 1, 3, 3]
    station.drop_history(1 if order == 1 else 2)
    assert read_hourly_kw(station, 4) == [3, 3, 3, 3]


def test_pruning_keeps_the_newest_days_in_use(station):
    station.import_load(make_series(np.ones(240)))
    station.import_load(make_series(np.ones(240), first_h=2400))
    station.drop_history(2)
    prune_history(station, 5)
    assert (
        station._state.load.read_load(int(START_S), int(START_S) + 10 * 86_400, 3600).trim_gaps().start_s
        == make_time(5).timestamp()
    )


def test_pruning_keeps_the_latest_versions_of_a_file_and_any_with_unique_data(station):
    station.import_load(make_series([1, 2, 3], name="log.csv"))
    for hours in range(3, 15):
        complete = make_series(np.ones(hours + 1), name="log.csv")
        station.import_load(ImportedLoad([complete.parts[0].select_rows(np.arange(hours + 1) != 1)], name="log.csv"))
    prune_history(station, 60)
    assert [entry.id for entry in station.history()] == [1, *range(4, 14)] and read_hourly_kw(station, 3) == [1, 2, 1]


@pytest.mark.parametrize("names", [("A", "B"), ("", "")])
def test_identical_sessions_of_two_chargers_are_summed(station, names):
    station.import_load(make_sessions((10, 2, 20), (14, 1, 5), station=names[0], name="a.csv"))
    station.import_load(make_sessions((10, 2, 20), (16, 1, 7), station=names[1], name="b.csv"))
    assert read_total_kwh(station) == pytest.approx(52)


THREE_SESSIONS = [(8, 2, 9.04), (30, 3, 12.46), (60, 1, 5.5)]
REIMPORTS = {
    "the same file in another zone": make_sessions(
        *((h + 8, *rest) for h, *rest in THREE_SESSIONS), content_id="x", timezone="America/Los_Angeles"
    ),
    "another export in another zone": make_sessions(
        *((h + 8, *rest) for h, *rest in THREE_SESSIONS), timezone="America/Los_Angeles"
    ),
    "rounded differently": make_sessions((8, 2, 9), (30.005, 3, 12), (60, 1, 6), timezone="UTC"),
    "with its station's name": make_sessions(*THREE_SESSIONS, station="A"),
    "with a row corrected": make_sessions(THREE_SESSIONS[0], (40, 3, 12.46), THREE_SESSIONS[2], name="a.csv"),
}


@pytest.mark.parametrize("name", REIMPORTS)
def test_reimported_sessions_replace_their_duplicates(station, tmp_path, name):
    station.import_load(make_sessions(*THREE_SESSIONS, name="a.csv", content_id="x", timezone="UTC"))
    before_kw = read_hourly_kw(station, 99)
    station.import_load(REIMPORTS[name])
    with Station(tmp_path / "alone") as reference:
        reference.import_load(REIMPORTS[name])
        np.testing.assert_allclose(
            *(np.nan_to_num(read_slots_kw(each, make_time(0), make_time(4))) for each in (station, reference))
        )
    assert read_total_kwh(station) == pytest.approx(27)
    station.drop_history(2)
    assert read_hourly_kw(station, 99) == before_kw


def test_dropping_an_import_reverts_its_time_zone(station):
    station.import_load(make_sessions(*THREE_SESSIONS, content_id="x", timezone="UTC"), timezone="UTC")
    station.import_load(REIMPORTS["the same file in another zone"], timezone="America/Los_Angeles")
    station.import_load(make_series([1], 900), timezone="Asia/Tokyo")
    assert station.timezone == "America/Los_Angeles"
    station.drop_history(3)
    zones = []
    for change, entry_id in ((station.drop_history, 2), (station.drop_history, 1), (station.restore_history, 2)):
        change(entry_id)
        zones.append(station.timezone)
    assert zones == ["UTC", None, "America/Los_Angeles"]


def test_import_command_deduplicates_session_files(station, tmp_path):
    def run_import(name, rows, zone):
        lines = [f"{charger},{day} {hour}:00,{day} {hour + 2}:00,{kwh}" for charger, day, hour, kwh in rows]
        (tmp_path / name).write_text("\n".join(["Charger,Start,End,Energy (kWh)", *lines]))
        arguments = ["import", str(tmp_path / name), "--timezone", zone, "--state", str(station._state.path)]
        assert CliRunner().invoke(app, arguments).exit_code == 0

    first = [("A", "2024-01-01", 10, 20), ("A", "2024-01-02", 10, 3), ("A", "2024-01-02", 14, 4)]
    run_import("a.csv", [*first, ("A", "2086-01-03", 10, 9)], "America/Denver")
    run_import("again.csv", first, "Europe/London")
    assert (station.timezone, read_total_kwh(station)) == ("Europe/London", pytest.approx(27))
    run_import("b.csv", [("B", "2024-01-01", 10, 20), ("B", "2024-01-02", 18, 5)], "Europe/London")
    assert read_total_kwh(station) == pytest.approx(52)
    assert read_hourly_kw(station, 34)[10:] == [20, 20, *[0] * 22]


def test_explicit_time_zone_is_not_changed_by_imports(tmp_path):
    with Station(tmp_path, timezone="Europe/Oslo") as station:
        station.import_load(make_series([1]), timezone="UTC")
        station.drop_history(1)
        assert station.timezone == "Europe/Oslo"


def test_named_series_are_summed_and_others_replace_them_until_dropped(station):
    assert station.import_load(make_series([1, 1, 1], station="A")) == 0
    assert station.import_load(make_series([2, 2, 2], station="B")) == 0
    assert station.import_load(make_series([5], station="A")) == 1
    assert station.import_load(make_series([-9], 2)) == 1
    assert read_hourly_kw(station, 3) == [7, 3, -9]
    station.drop_history(3)
    station.drop_history(4)
    assert read_hourly_kw(station, 3) == [3, 3, 3]


def test_reimport_replaces_only_the_same_station_of_a_file(station):
    station.import_load(make_series([1, 1], station="A", content_id="x", excluded_stations=["B"]))
    station.import_load(make_series([2, 2], station="B", content_id="x", excluded_stations=["A"]))
    station.import_load(make_series([1, 1], 1, station="A", content_id="x", excluded_stations=["B"]))
    assert read_hourly_kw(station, 3) == [2, 3, 1]
    assert [entry.state for entry in station.history()] == ["replaced", "in use", "in use"]


def test_gap_in_one_stations_series_is_estimated(station):
    complete = make_series(np.full(48, 3), station="A")
    station.import_load(ImportedLoad([complete.parts[0].select_rows(np.arange(48) != 30)], stations=["A"]))
    station.import_load(make_series(np.full(48, 4), station="B"))
    load, estimated = station._state.load.read_load_with_mask(int(START_S), int(START_S) + 2 * 86_400, 3600)
    assert set(load.kw) == {7} and np.flatnonzero(estimated).tolist() == [30]


def test_erasure_clears_existing_load_and_can_be_undone(station):
    station.import_load(make_series([1, 2, 3]))
    for minute in range(120, 240, 5):
        station.record(9, make_time(minutes=minute))
    erasure = station.erase_history(make_time(hours=1), make_time(hours=3))
    assert read_hourly_kw(station, 4) == [1, None, None, 9]
    station.import_load(make_series([7], 2))
    assert read_hourly_kw(station, 4) == [1, None, 7, 9]
    station.drop_history(erasure)
    assert read_hourly_kw(station, 4) == [1, 2, 9, 9]


def test_dropping_an_import_resets_validation_and_calibration(station):
    station.import_load(make_series(np.ones(48)))
    learners = station._components.learners
    learner = learners.load_learner()
    learner.state.validation.fresh = [DailyLoss(19_724, [3.0, 2.0, 1.0])]
    learner.state.shifts = learner.state.shifts + np.float32(0.3)
    learner.state.validated_until_s = int(make_time(2).timestamp())
    learners.save_state(learner, station._state.learning.read_progress())
    station.import_load(make_series(np.ones(72)))  # a longer export corrects nothing
    assert learners.load_learner().state.validation.fresh
    station.drop_history(1)
    assert not learners.load_learner().state.validation.fresh and not learners.load_learner().state.shifts.any()
    learners.save_state(
        learner, station._state.learning.read_progress()
    )  # as a round that started before the drop would
    assert not learners.load_learner().state.validation.fresh and not learners.load_learner().state.shifts.any()


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (0, []), (3, ["biased_forecast", "outside_band"])])
def test_persistent_forecast_errors_cause_warnings_but_a_closure_does_not(station, factor, expected):
    noise = np.random.default_rng(0).uniform(0.9, 1.1, 28 * 24)
    kw = noise * [10 + get_site_kw(60 * hour) for hour in range(28 * 24)]
    station.import_load(make_series(kw))
    for day in range(21, 28):
        forecast_archive.archive_forecast(station._state.database, station.forecast(make_time(day)))
    station.import_load(make_series(factor * kw[21 * 24 :], 21 * 24))
    assert [each.code for each in list_warnings_at(station, make_time(28))] == expected


def test_export_can_be_imported(station, tmp_path):
    station.import_load(
        LoadSeries(int(START_S), 300, np.array([4, -2.5, 1, np.nan, 8, 8, 3], "f4")), timezone="Asia/Kolkata"
    )
    with (tmp_path / "load.csv").open("w") as file:
        station.export_history(file)
    with Station(tmp_path / "other") as other:
        other.import_load(read_load(tmp_path / "load.csv"))
        assert other.load_kw(make_time(0), make_time(hours=1), 5) == station.load_kw(
            make_time(0), make_time(hours=1), 5
        )
    text = io.StringIO()
    station.export_history(text, make_time(0) + timedelta(minutes=15), make_time(minutes=30), 15)
    assert text.getvalue() == "time,kw,estimated\n2024-01-01T05:45:00+05:30,8.000,no\n"


def test_commands_list_erase_drop_restore_and_export(station):
    def run_command(*arguments):
        return CliRunner().invoke(app, [*arguments, "--state", str(station._state.path)])

    def export_kw():
        return [
            float(row.split(",")[1]) for row in run_command("history", "export", "--interval", "1h").stdout.split()[1:]
        ]

    station.import_load(make_series([1, 2, 3], name="a.csv", skipped={"no usable time": 4}), timezone="Europe/Oslo")
    assert (
        "a.csv" in run_command("history", "list").stdout
        and "skipped 4: no usable time" in run_command("history", "list").stdout
    )
    assert "history drop 2" in run_command("history", "erase", "2024-01-01T02:00", "2024-01-01T03:00").stdout
    assert export_kw() == [1, 3]
    run_command("history", "drop", "2")
    assert export_kw() == [1, 2, 3]
    assert "time zone" in run_command("history", "drop", "1").stdout and export_kw() == []
    assert run_command("doctor").exit_code == 1 and "no load yet" in run_command("status").stdout
    run_command("history", "restore", "1")
    entries = json.loads(run_command("history", "list", "--json").stdout)
    assert [(each["kind"], each["state"], each["kwh"]) for each in entries] == [
        ("import", "in use", 6),
        ("erasure", "dropped", None),
    ]
    assert run_command("doctor").exit_code == 0
    for arguments in (
        ["drop", "9"],
        ["retire", "1"],
        ["erase", "2024-01-02", "2024-01-01"],
        ["erase", "soon", "2024-01-01"],
    ):
        assert isinstance(run_command("history", *arguments).exception, InputError)


@pytest.mark.parametrize("name", ["x.csv", "renamed.csv"])
@pytest.mark.parametrize(("wrong_zone", "shift_h"), [("Asia/Tokyo", -9), ("America/Chicago", 6)])
def test_longer_series_replaces_its_copy_in_the_wrong_time_zone(station, name, wrong_zone, shift_h):
    kw = 1 + np.arange(482) % 17
    station.import_load(make_series(kw[:480], shift_h, name="x.csv", timezone=wrong_zone), timezone=wrong_zone)
    station.import_load(make_series(kw, name=name, timezone="UTC"), timezone="UTC")
    assert read_total_kwh(station) == pytest.approx(kw.sum())
    assert station.timezone == "UTC"
    station.drop_history(2)
    assert read_total_kwh(station) == pytest.approx(kw[:480].sum())


def test_correct_series_in_another_time_zone_keeps_its_non_overlapping_hours(station):
    kw = 1 + np.arange(100) % 17
    station.import_load(make_series(kw[:48], -9, name="x.csv", timezone="Asia/Tokyo"))
    station.import_load(make_series(kw[9:], name="x.csv", timezone="UTC"))
    assert read_total_kwh(station) == pytest.approx(kw.sum())


@pytest.mark.parametrize(("first_h", "expected_kwh"), [(9, 50), (15, 250)], ids=["the same sessions", "others"])
def test_corrected_energies_replace_a_stations_sessions_in_another_zone(station, first_h, expected_kwh):
    station.import_load(make_sessions(*((24 * day, 2, 20) for day in range(10)), station="A", timezone="Asia/Tokyo"))
    station.import_load(make_sessions(*((24 * day + first_h, 2, 5) for day in range(10)), station="A", timezone="UTC"))
    assert read_total_kwh(station) == pytest.approx(expected_kwh)
