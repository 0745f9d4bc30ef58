"""Followed logs across restarts, renames, rotations and corrected options."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from fedgame_edge import Station, read_load
from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.sources import file_follower
from fedgame_edge.ingest.sources.source import create_source
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from tests.support.live_fleet import wait_until

T0 = datetime(2024, 3, 25, tzinfo=UTC)
CASE_DIRECTORY = Path(__file__).parents[3] / "data/file_cases"
EXPECTED = json.loads((CASE_DIRECTORY / "expected.json").read_text())
NEWEST_FIRST = ("esb-end-time.csv", "evcc-sessions-en.csv", "steve-transactions.csv")
DAY_KW = [2] * 8 + [40] * 9 + [2] * 7  # 390 kWh


@pytest.fixture
def log(tmp_path):
    return tmp_path / "meter.csv"


@pytest.fixture
def follow_logs(tmp_path):
    """Return a function that reads the `urls` after each of `steps`, closes the station, and reopens it."""

    def follow_logs(*urls, zone="UTC", steps=(None,)):
        with Station(tmp_path / "state") as station:
            recorder = station._recorder
            sources = [create_source(str(url), zone) for url in urls]
            recorder.set_sources([tag for source in sources for tag in source.get_tags(recorder)])
            for step in steps:
                if step:
                    step()
                for source in sources:
                    source.read_new_lines(recorder, threading.Event())
        return Station(tmp_path / "state")

    return follow_logs


def format_rows(hours, get_cell=lambda hour: DAY_KW[hour % 24], time_format="%Y-%m-%d %H:%M", start=T0):
    return "".join(f"{start + timedelta(hours=hour):{time_format}},{get_cell(hour)}\n" for hour in hours)


def append_to_file(path, text):
    with path.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def get_hourly_kw(station, hours, start=T0):
    return station.load_kw(start, start + timedelta(hours=hours), 60)


def list_source_warnings(station):
    warnings = station._components.health.list_warnings(datetime.now(UTC).timestamp())
    return [str(warning) for warning in warnings if warning.code == "unreadable_source"]


def assert_same_load(station, path, zone, tmp_path, **options):
    load = read_meter_file(path, ReadOptions(zone, one_site=True, all_stations=True, **options)).to_imported_load()
    span = [datetime.fromtimestamp(time_s // 900 * 900, UTC) for time_s in (load.start_s, load.end_s)]
    with Station(tmp_path / "imported") as other:
        other.import_load(load)
        followed_kw, imported_kw = (np.array(each.load_kw(*span, 15), float) for each in (station, other))
    np.testing.assert_allclose(followed_kw, imported_kw, atol=0.01)
    assert np.nansum(np.abs(imported_kw)) > 0


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.endswith(".csv")])
def test_same_lines_give_the_same_load_imported_and_followed(follow_logs, log, tmp_path, name):
    zone = EXPECTED[name]["options"][1]
    data = (CASE_DIRECTORY / name).read_bytes()
    chunks = [data] if name in NEWEST_FIRST else data.splitlines(keepends=True)
    unit = {"unit": EXPECTED[name]["options"][-1]} if "--unit" in EXPECTED[name]["options"] else {}
    url = f"file:{log}?unit={unit['unit']}" if unit else log
    station = follow_logs(url, zone=zone, steps=[lambda chunk=chunk: append_to_file(log, chunk) for chunk in chunks])
    assert_same_load(station, log, zone, tmp_path, **unit)


def compute_total_kwh(hour):
    return 500 + sum(DAY_KW[each % 24] for each in range(hour))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("time,Total energy (kWh)\n" + format_rows(range(48)), "utf-8"),
        ("time,Total energy (kWh)\n" + format_rows(range(49), compute_total_kwh), "utf-16"),
        (
            "time,kw\n" + format_rows([*range(9), *range(11, 48)], lambda hour: "n/a" if hour == 20 else hour % 7 - 2),
            "cp1252",
        ),
        (format_rows(range(48)).replace("\n", "\r"), "utf-8"),
        (
            "".join(f'{{"t": {T0.timestamp() + 300 * n}, "power_w": {n * 370 % 900}}}\n' for n in range(99) if n != 7),
            "utf-8",
        ),
    ],
    ids=["intervals", "register", "gaps", "no header", "json"],
)
def test_partial_writes_between_restarts_match_import(follow_logs, log, tmp_path, text, encoding):
    data = text.encode(encoding)
    for first in range(0, len(data), 397):
        append_to_file(log, data[first : first + 397])
        station = follow_logs(log)
    assert_same_load(station, log, "UTC", tmp_path)


@pytest.mark.parametrize("keeps_old_file", [False, True])
def test_renamed_log_counts_once(follow_logs, log, keeps_old_file):
    log.write_text("time,kw\n" + format_rows(range(24)))
    follow_logs(log)
    renamed = log.with_name("garage.csv")
    renamed.write_text(log.read_text() + format_rows(range(24, 48)))
    if not keeps_old_file:
        log.unlink()
    station = follow_logs(renamed)
    assert get_hourly_kw(station, 48) == pytest.approx(2 * DAY_KW) and len(station.history()) == 1


def test_two_logs_with_the_same_lines_are_two_meters(follow_logs, log):
    other = log.with_name("other.csv")
    for path in (log, other):
        path.write_text("time,kw\n" + format_rows(range(24)))
    follow_logs(log)
    assert sum(get_hourly_kw(follow_logs(other, log), 24)) == pytest.approx(780)


@pytest.mark.parametrize(
    ("header", "get_cell", "first", "corrected"),
    [
        ("kw", lambda hour: DAY_KW[hour % 24] * 10, "", "?unit=W"),
        ("kwh", lambda hour: compute_total_kwh(hour) / 100, "?counts=interval", "?counts=total"),
    ],
)
def test_corrected_option_reads_the_log_again_and_replaces_the_wrong_values(
    follow_logs, log, header, get_cell, first, corrected
):
    log.write_text(f"time,{header}\n" + format_rows(range(24), get_cell))
    follow_logs(f"{log}{first}")
    log.rename(log.with_name("meter.csv.1"))
    log.write_text(f"time,{header}\n" + format_rows(range(24, 49), get_cell))
    assert sum(get_hourly_kw(follow_logs(f"{log}{first}"), 48)) > 100
    assert sum(get_hourly_kw(follow_logs(f"{log}{corrected}"), 48)) == pytest.approx(7.8)


def test_another_column_replaces_the_previous_one(follow_logs, log):
    log.write_text("time,kw,yard\n")
    for day, (query, daily_kwh) in enumerate([("", 390), ("?power=kw", 390), ("?power=yard", 72), ("", 390)]):
        append_to_file(log, format_rows(range(24 * day, 24 * day + 24), lambda hour: f"{DAY_KW[hour % 24]},3"))
        assert sum(get_hourly_kw(follow_logs(f"{log}{query}"), 24 * day + 24)) == pytest.approx(daily_kwh * (day + 1))


def test_mistyped_column_causes_no_double_count(follow_logs, log):
    log.write_text("time,kw\n" + format_rows(range(24)))
    follow_logs(log)
    follow_logs(f"{log}?power=wk")
    assert get_hourly_kw(follow_logs(f"{log}?power=kw"), 24) == pytest.approx(DAY_KW)


def test_rotation_does_not_adopt_history_of_removed_column(follow_logs, log):
    log.write_text("time,kw,yard\n" + format_rows(range(24), lambda hour: f"{DAY_KW[hour]},3"))
    follow_logs(f"{log}?power=kw", f"{log}?power=yard")
    log.rename(log.with_name("meter.csv.1"))
    log.write_text("")
    assert sum(get_hourly_kw(follow_logs(f"{log}?power=kw", steps=(None, None)), 24)) == pytest.approx(390 + 72)


@pytest.mark.parametrize("queries", [("", "?power=yard"), ("?power=yard", "")])
def test_added_column_keeps_history_of_first_column(follow_logs, log, queries):
    log.write_text("time,kw,yard\n" + format_rows(range(24), lambda hour: f"{DAY_KW[hour]},3"))
    follow_logs(log)
    assert sum(get_hourly_kw(follow_logs(*(f"{log}{query}" for query in queries)), 24)) == pytest.approx(390 + 72)


def test_two_columns_of_one_log_are_two_sources(follow_logs, log):
    log.write_text("time,garage,yard\n" + format_rows(range(24), lambda hour: f"{DAY_KW[hour]},{hour % 2 * 10}"))
    urls = [f"{log}?power=garage", f"{log}?power=yard"]
    follow_logs(*urls)
    append_to_file(log, format_rows(range(24, 48), lambda hour: f"{DAY_KW[hour - 24]},{hour % 2 * 10}"))
    assert sum(get_hourly_kw(follow_logs(*urls), 48)) == pytest.approx(2 * (390 + 120))


@pytest.mark.parametrize("time_format", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
def test_date_order_survives_restart_and_rotation(follow_logs, log, time_format):
    start = datetime(2024, 1, 31, tzinfo=UTC)
    log.write_text("time,kw\n" + format_rows(range(72), time_format=time_format, start=start))
    follow_logs(log)
    log.write_text("time,kw\n" + format_rows(range(72, 80), time_format=time_format, start=start))
    assert get_hourly_kw(follow_logs(log), 80, start) == pytest.approx((4 * DAY_KW)[:80])


def test_ambiguous_date_order_is_resolved_by_modification_time(follow_logs, log):
    start = datetime(2024, 2, 3, tzinfo=UTC)
    log.write_text("time,kw\n" + format_rows(range(10), time_format="%d/%m/%Y %H:%M", start=start))
    os.utime(log, (start.timestamp() + 36_000,) * 2)
    assert get_hourly_kw(follow_logs(log), 10, start) == pytest.approx(DAY_KW[:10])


@pytest.mark.parametrize("restart_after", range(3, 11))
def test_restart_in_repeated_hour_loses_no_rows(follow_logs, log, restart_after):
    clocks = [f"{hour:02}:{minute:02}" for hour in (0, 1, 1, 2) for minute in (0, 20, 40)]
    rows = [f"2024-10-27 {clock},{4 * (number // 3 + 1)}\n" for number, clock in enumerate(clocks)]
    log.write_text("time,kw\n" + "".join(rows[:restart_after]))
    follow_logs(log, zone="Europe/London")
    append_to_file(log, "".join(rows[restart_after:]))
    start = datetime(2024, 10, 26, 23, tzinfo=UTC)
    assert get_hourly_kw(follow_logs(log, zone="Europe/London"), 4, start) == pytest.approx([4, 8, 12, 16])


@pytest.mark.parametrize("names", [("meter-20240101.csv", "meter-20240102.csv"), ("meter.csv.2", "meter.csv.1")])
def test_rotations_while_stopped_lose_nothing(follow_logs, log, names):
    log.write_text("time,kw\n" + format_rows(range(6)))
    follow_logs(log)
    append_to_file(log, format_rows(range(6, 12)).rstrip())
    os.utime(log.rename(log.with_name(names[0])), (1, 1))
    log.with_name(names[1]).write_text("time,kw\n" + format_rows(range(12, 18)))
    log.with_name("meter-2.csv").write_text("time,kw\n" + format_rows(range(24, 30)))
    log.write_text(format_rows(range(18, 24)))  # truncated, so it has no header
    assert get_hourly_kw(follow_logs(log), 25) == pytest.approx([*DAY_KW, None])


def test_followed_sessions_are_kept_once_after_a_corrected_time_zone(follow_logs, log):
    rows = (f"2024-03-{day} 08:00,2024-03-{day} 10:00,2024-03-{day} 17:00,20\n" for day in (25, 26))
    log.write_text("Plug in,Charge end,Unplug,Energy (kWh)\n" + "".join(rows))
    follow_logs(f"file:{log}?timezone=Asia/Tokyo").close()
    with follow_logs(f"file:{log}?timezone=UTC") as station:
        sessions = station._state.sessions.read_sessions(0, 2e9)
    assert ((np.transpose(sessions[:3]) - T0.timestamp()) / 3600).tolist() == [[8, 17, 10], [32, 41, 34]]


def test_sessions_in_rewritten_file_count_once(follow_logs, log):
    rows = [f"2024-03-25 {hour:02}:00,2024-03-25 {hour + 3:02}:30,7\n" for hour in (9, 2, 1)]
    log.write_text("start,end,kwh\n" + "".join(rows[1:]))
    follow_logs(log)
    log.write_text("start,end,kwh\n" + "".join(rows))
    assert sum(get_hourly_kw(follow_logs(log), 13)[1:]) == pytest.approx(21)


def test_log_whose_header_changes_is_read_by_the_new_one(follow_logs, log):
    in_watts = format_rows(range(12, 24), lambda hour: f"230,{DAY_KW[hour]}000")
    log.write_text("time,kw\n" + format_rows(range(12)) + "time,Voltage (V),Power (W)\n" + in_watts)
    assert get_hourly_kw(follow_logs(log), 24) == pytest.approx(DAY_KW)


@pytest.mark.parametrize("query", ["", "?power=kw"])
def test_checkpoint_of_release_0_1_resumes(follow_logs, log, tmp_path, query):
    log.write_text("time,kw\n" + format_rows(range(24)))
    data = log.read_bytes()
    with Station(tmp_path / "state") as station, station._state.database.transaction():
        bookmark = {"offset": len(data), "tail": hashlib.sha256(data[-256:]).digest()[:16], "header": "time,kw"}
        station._state.database.put_record(f"bookmark file://{log}", bookmark)
    append_to_file(log, format_rows(range(24, 48)))
    assert get_hourly_kw(follow_logs(f"file:{log}{query}"), 48) == pytest.approx([None] * 24 + DAY_KW)


@pytest.mark.parametrize(
    ("text", "zone", "remedy", "query"),
    [
        ("time,kw\n" + format_rows(range(24)), "", "?timezone=", "?timezone=UTC"),
        ("time,power\n" + format_rows(range(24), lambda hour: DAY_KW[hour] * 1000), "UTC", "?unit=W", "?unit=W"),
        (
            "time,grid,sun\n" + format_rows(range(24), lambda hour: f"{DAY_KW[hour]},3"),
            "UTC",
            "?power=grid ",
            "?power=grid",
        ),
    ],
    ids=["zone", "unit", "column"],
)
def test_ambiguous_log_warns_with_a_working_remedy(follow_logs, log, text, zone, remedy, query):
    log.write_text(text)
    station = follow_logs(log, zone=zone)
    assert get_hourly_kw(station, 24) == [None] * 24 and remedy in list_source_warnings(station)[0]
    station = follow_logs(f"{log}{query}", zone=zone)
    assert get_hourly_kw(station, 24) == pytest.approx(DAY_KW) and not list_source_warnings(station)


def test_missing_log_warns_and_is_read_once_created(tmp_path, monkeypatch):
    monkeypatch.setattr(file_follower, "POLL_INTERVAL_S", 0.02)
    monkeypatch.chdir(tmp_path)
    with Station(tmp_path / "state") as station:
        station.configure(timezone="UTC", sources=["file:meter.csv"])
        station.start()
        assert "No such file" in wait_until(lambda: list_source_warnings(station))[0]
        Path("meter.csv").write_text("time,kw\n" + format_rows(range(24)))
        wait_until(lambda: None not in get_hourly_kw(station, 24) and not list_source_warnings(station))
        assert get_hourly_kw(station, 24) == pytest.approx(DAY_KW)


def test_malformed_lines_are_skipped(follow_logs, log):
    malformed = f'garbage\n{T0:%Y-%m-%d} 05:30,"lots\n2024-13-45 00:00,1\n{"x" * 200_000}\n'
    log.write_text("time,kw\n" + format_rows(range(6)))
    follow_logs(log)
    append_to_file(log, malformed + format_rows(range(6, 24)))
    assert get_hourly_kw(follow_logs(log), 24) == pytest.approx(DAY_KW)


@pytest.mark.parametrize(
    ("url", "chunks"),
    [
        ("stdin:", ["7.5", "7.5"]),
        ("stdin:?unit=W", ["7500"]),
        ("stdin:", ["power_w", "7500"]),
        ("stdin:", ['{"kw": 7.5}'] * 2),
    ],
)
def test_untimed_line_is_timestamped_on_arrival(tmp_path, url, chunks):
    with Station(tmp_path) as station:
        source = create_source(url, "")
        for chunk in chunks:
            source.process_lines([chunk], station._recorder)
        present = station._state.load.get_current_load(datetime.now(UTC).timestamp() + 1)
        assert present.power_kw == pytest.approx(7.5, rel=1e-3)  # the lines may be a millisecond apart


@pytest.mark.parametrize("filler", ["", "\0" * 1_500_000 + "\r\n" * 100_000], ids=["plain", "NULs and blank lines"])
def test_stdin_reads_json_lines_of_several_chargers(tmp_path, filler):
    code = """
import sys, threading
from fedgame_edge import Station
from fedgame_edge.ingest.sources.source import create_source
with Station(sys.argv[1]) as station:
    create_source("stdin:?counts=total", "UTC").run(station._recorder, threading.Event())
"""
    records = [
        {"time": T0.timestamp() + 900 * step, "charger": name, "energy_wh": wh * step}
        for step in range(3)
        for name, wh in (("a", 1000), ("b", 500))
    ]
    text = f"\n{filler}".join(map(json.dumps, records))
    subprocess.run([sys.executable, "-c", code, tmp_path], input=text.encode(), check=True)
    assert Station(tmp_path).load_kw(T0, T0 + timedelta(minutes=30)) == pytest.approx([6, 6])


def test_imported_file_keeps_its_identity_under_another_name(log):
    log.write_text("time,kw\n" + format_rows(range(24)))
    first = read_load(log, timezone="Europe/Oslo")
    second = read_load(log.rename(log.with_name("copy.csv")), timezone="UTC", unit="W")
    assert (first.content_id, first.stations, first.timezone) == (second.content_id, [""], "Europe/Oslo")


@pytest.mark.parametrize("query", ["", "?power=Charger 1%2BCharger 2"])
def test_one_source_replaces_two_columns(follow_logs, log, query):
    log.write_text("time,Charger 1,Charger 2\n")
    separate_urls = [f"{log}?power=Charger 1", f"{log}?power=Charger 2"]
    for day, urls in enumerate([separate_urls, [f"{log}{query}"], separate_urls, separate_urls[:1], [f"{log}{query}"]]):
        append_to_file(
            log, format_rows(range(24 * day, 24 * day + 24), lambda hour: f"{DAY_KW[hour % 24]},{hour % 2 * 10}")
        )
        unread_kwh = 120 * (len(urls) == 1 and urls[0] in separate_urls)
        assert sum(get_hourly_kw(follow_logs(*urls), 24 * day + 24)) == pytest.approx(
            510 * (day + 1) - unread_kwh, abs=10
        ), day


def test_columns_keep_the_days_that_their_successor_cannot_read_again(follow_logs, log):
    def write_day(day):
        hours = range(24 * day, 24 * day + 24)
        log.write_text("time,Charger 1,Charger 2\n" + format_rows(hours, lambda hour: f"{DAY_KW[hour % 24]},5"))

    for day in range(3):
        write_day(day)
        follow_logs(f"{log}?power=Charger 1", f"{log}?power=Charger 2")
    station = follow_logs(log)
    assert get_hourly_kw(station, 72) == pytest.approx([kw + 5 for kw in DAY_KW] * 3)
    assert [entry.state for entry in station.history()] == ["replaced", "replaced", "in use", "in use"]


@pytest.mark.parametrize("line_count_before", [0, 1, 13])
@pytest.mark.parametrize(
    "filler",
    [bytes(900), bytes(1_999_990), b"\r\n" * 200_000, b"\xff" * 2_000_001 + b"\n"],
    ids=["few NULs", "many NULs", "blank lines", "overlong line"],
)
def test_rows_around_filler_are_all_read(follow_logs, log, filler, line_count_before):
    text_lines = ("time,kw\n" + format_rows(range(24))).encode().splitlines(keepends=True)
    log.write_bytes(b"".join([*text_lines[:line_count_before], filler, *text_lines[line_count_before:]]))
    assert get_hourly_kw(follow_logs(log), 23) == pytest.approx(DAY_KW[:23])


def test_utf8_minus_sign_after_a_long_ascii_start_is_read(follow_logs, log):
    log.write_text("time,kw\n" + format_rows(range(4000)))
    station = follow_logs(
        log, steps=[None, lambda: append_to_file(log, format_rows(range(4000, 4003), lambda _: "\u22125"))]
    )
    assert get_hourly_kw(station, 2, T0 + timedelta(hours=4000)) == pytest.approx([-5, -5])


def test_label_only_in_malformed_line_does_not_stall_the_log(follow_logs, log):
    rows = format_rows(range(24), lambda hour: f"{DAY_KW[hour]},Import (kW)") + format_rows(
        [3], lambda _: '5,Export" (kW)'
    )
    log.write_text("time,value,type\n" + rows)
    assert get_hourly_kw(follow_logs(log), 3) == pytest.approx(DAY_KW[:3])


def test_truncated_header_does_not_stall_the_log(follow_logs, log):
    header = '"location";"user_id";"session_id";"plugin_time";"plugout_time";"connection_time";"energy_session"\n'
    row = '"A";"u0";"s{0}";2024-03-25 0{0}:00:00;2024-03-25 0{0}:30:00;0,5;{0},5\n'
    log.write_text(header + row.format(1) + row.format(2) + header[-41:] + row.format(4) + row.format(6))
    assert np.nansum(np.array(get_hourly_kw(follow_logs(log), 7), float)) == pytest.approx(15)
