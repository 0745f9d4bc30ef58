"""When a running station refreshes its forecast, and how subscribers receive it."""

import copy
import queue
import sys
import threading
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from fedgame_edge import InputError, Station
from fedgame_edge.model.package import Package
from fedgame_edge.model.predictor import Predictor
from fedgame_edge.service import forecasting
from fedgame_edge.storage import forecast_archive
from fedgame_edge.timeseries.load_series import LoadSeries
from tests.support.doc_examples import find_example
from tests.support.live_fleet import simulate_recent_load, wait_until

LOAD = simulate_recent_load(1, 20, "street")
NOW_S = LOAD.end_s
TIMEOUT_S = 60


@pytest.fixture
def station(tmp_path, monkeypatch):
    monkeypatch.setattr(forecasting, "MIN_REFRESH_INTERVAL_S", 0)
    with Station(tmp_path / "state", timezone="UTC") as station:
        station.import_load(LOAD)
        yield station


def is_refreshed_at(station, offset_s):
    before = station._refresher.get_latest_forecast()
    station._refresher.refresh_forecast(NOW_S + offset_s)
    return station._refresher.get_latest_forecast() is not before


def test_forecast_is_refreshed_once_per_slot(station):
    assert [is_refreshed_at(station, offset_s) for offset_s in (1, 6, 299, 300, 305)] == [
        True,
        False,
        False,
        True,
        False,
    ]


def test_limit_set_by_another_process_triggers_a_refresh(station, tmp_path):
    assert is_refreshed_at(station, 1) and station._refresher.get_latest_forecast().site_limit_kw is None
    with Station(tmp_path / "state") as other:
        other.set_site_limit(300)
    assert is_refreshed_at(station, 6) and station._refresher.get_latest_forecast().site_limit_kw == 300


def test_large_power_change_triggers_a_refresh_and_writes_nothing(station, tmp_path):
    def is_refreshed_by_power(power_kw, offset_s):
        for second in range(offset_s - 9, offset_s + 1):
            station.record(power_kw, datetime.fromtimestamp(NOW_S + second, UTC))
        return is_refreshed_at(station, offset_s)

    def read_files():
        return {path.name: path.read_bytes() for path in (tmp_path / "state").iterdir()}

    station.record(0, datetime.fromtimestamp(NOW_S, UTC))
    station.flush()  # otherwise the recorder's thread flushes a meter's first reading during the test
    before = read_files()
    powers_kw = (0, 0.3, 0, 22, 22.4, 22, 0)
    refreshes = [is_refreshed_by_power(power_kw, 10 + 10 * step) for step, power_kw in enumerate(powers_kw)]
    assert refreshes == [True, False, False, True, False, False, True] and read_files() == before


def test_new_session_or_limit_triggers_a_refresh(station):
    def record_limit(limit_kw, offset_s):
        station.record_limit(limit_kw, datetime.fromtimestamp(NOW_S + offset_s, UTC))
        return is_refreshed_at(station, offset_s + 1)

    assert is_refreshed_at(station, 0)
    assert [record_limit(*limit) for limit in ((30, 1), (30, 3), (20, 5))] == [True, False, True]
    station.record_session(datetime.fromtimestamp(NOW_S, UTC), None, 0)
    assert is_refreshed_at(station, 8) and not is_refreshed_at(station, 9)


def test_readers_share_a_forecast_until_any_process_changes_the_state(station, tmp_path, monkeypatch):
    predictions, predict_load = [], Predictor.predict_load
    monkeypatch.setattr(Predictor, "predict_load", lambda *args: predictions.append(1) or predict_load(*args))
    at = datetime.fromtimestamp(NOW_S, UTC)
    expected = copy.deepcopy(first := station.forecast(at))
    first.p50_kw.clear()
    first.days[0].peak_quantiles_kw.clear()
    assert station.forecast(at) == expected and len(predictions) == 1

    station.record(500, at, limit_kw=1000)
    assert station.forecast(at).p90_kw[0] > expected.p90_kw[0]
    with Station(tmp_path / "state") as other:
        other.set_contract_limit(70)
    assert station.forecast(at).contract_limit_kw == 70
    station.set_contract_limit(80)
    assert station.forecast(at).contract_limit_kw == 80


def test_corrected_import_triggers_a_refresh(station):
    assert is_refreshed_at(station, 1)
    station.import_load(replace(LOAD, kw=LOAD.kw * 2))
    assert is_refreshed_at(station, 6)


def test_archive_keeps_one_forecast_in_six_hours_with_its_mean(station):
    forecasts = [station.forecast(datetime.fromtimestamp(NOW_S + 3600 * hours, UTC)) for hours in (0, 3, 6)]
    for forecast in forecasts:
        forecast_archive.archive_forecast(station._state.database, forecast)
    served_kw = forecast_archive.read_archived_kw(station._state.database, LoadSeries(NOW_S - 900, 900, np.zeros(49)))
    assert np.isnan(served_kw[0]).all()
    assert served_kw[1:, 3] == pytest.approx(forecasts[0].mean_kw[:24] + forecasts[2].mean_kw[:24])


def test_refreshes_respect_the_minimum_interval(station, monkeypatch):
    monkeypatch.setattr(forecasting, "MIN_REFRESH_INTERVAL_S", 3600)
    assert [is_refreshed_at(station, offset_s) for offset_s in (1, 300)] == [True, False]


def test_failing_slow_and_mutating_callbacks_are_isolated(station, caplog):
    failures, slow, good, release = queue.Queue(), queue.Queue(), queue.Queue(), threading.Event()

    def raise_error(forecast):
        forecast.p90_kw.clear()
        failures.put(forecast)
        raise RuntimeError("a bug in the user's program")

    station.on_forecast(raise_error)
    station.on_forecast(lambda forecast: (slow.put(forecast), release.wait(TIMEOUT_S)))
    station.on_forecast(good.put)
    for offset_s in (0, 300, 600):
        station._refresher.refresh_forecast(NOW_S + offset_s)
        assert failures.get(timeout=TIMEOUT_S)
        forecast = good.get(timeout=TIMEOUT_S)
        assert forecast.made_at == datetime.fromtimestamp(NOW_S + offset_s, UTC) and forecast.p90_kw
        wait_until(slow.qsize)
    release.set()
    assert [slow.get(timeout=TIMEOUT_S).made_at.timestamp() - NOW_S for _ in range(2)] == [0, 600]
    assert caplog.text.count("RuntimeError: a bug") == 1


def test_subscription_ends_on_unsubscribe_and_on_close(station):
    def list_callback_threads():
        return [thread for thread in threading.enumerate() if thread.name == "fedgame callback"]

    wait_until(lambda: not list_callback_threads())
    received = queue.Queue()
    unsubscribe = station.on_forecast(received.put)
    station.on_forecast(lambda _: None)
    unsubscribe()
    unsubscribe()
    station._refresher.refresh_forecast(NOW_S)
    wait_until(lambda: len(list_callback_threads()) == 1)
    station.close()
    wait_until(lambda: not list_callback_threads())
    assert received.empty()


def test_coroutine_callback_is_rejected(station):
    async def handle_forecast(forecast):
        pass

    with pytest.raises(InputError, match="call_soon_threadsafe"):
        station.on_forecast(handle_forecast)


def test_asyncio_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program = threading.Thread(target=exec, args=(find_example("sdk.md", "import asyncio"), {}), daemon=True)
    program.start()
    program.join(TIMEOUT_S)
    assert capsys.readouterr().out.startswith("0.0 kW expected from ")


def test_model_is_loaded_again_only_for_another_package(station):
    learners, state = station._components.learners, station._state
    model = learners.load_learner().model
    for package, is_same_model in ((model.package, True), (Package.load_shipped(3600), False)):
        state.packages.save_package(package)
        state.settings.update_settings(package=package.id)
        assert (learners.load_learner().model is model) == is_same_model
        assert learners.load_learner().model.package.id == package.id


def test_reading_that_arrives_during_a_forecast_counts_only_in_the_next(station, monkeypatch):
    def record_power(kw, offset_s):
        station.record(kw, datetime.fromtimestamp(NOW_S + offset_s, UTC))

    def load_learner_after_a_reading(load_learner=station._components.learners.load_learner):
        record_power(9, -310)
        return load_learner()

    record_power(5, -320)
    monkeypatch.setattr(station._components.learners, "load_learner", load_learner_after_a_reading)
    powers_kw = []
    monkeypatch.setattr(forecasting, "_to_latest_readings", lambda latest, _: powers_kw.append(latest.power_kw))
    for _ in range(2):
        station.forecast(datetime.fromtimestamp(NOW_S - 305, UTC))
    assert powers_kw == pytest.approx([5, 9])


def test_callers_that_wait_together_share_one_view_of_the_load(station):
    load, versions = station._state.load, []

    def read_version_and_record(offset_s):
        with load.lock_view():
            versions.append(load.get_version())
            station.record(5, datetime.fromtimestamp(NOW_S - offset_s, UTC))

    threads = [threading.Thread(target=read_version_and_record, args=[offset_s]) for offset_s in (10, 20, 30)]
    with load.database.lock:
        for thread in threads:
            thread.start()
        wait_until(lambda: all(sys._current_frames()[each.ident].f_code.co_name == "lock_view" for each in threads))
    for thread in threads:
        thread.join()
    read_version_and_record(40)
    assert versions[0] == versions[1] == versions[2] != versions[3]


def test_forecast_is_not_shared_across_a_reading_in_the_same_second(station):
    last_reading = datetime.fromtimestamp(NOW_S - 3600.5, UTC)
    station.record(5, last_reading)
    before, after = (station.forecast(datetime.fromtimestamp(NOW_S - age_s, UTC)) for age_s in (3600.9, 3600.1))
    assert before.last_reading < after.last_reading == last_reading.replace(microsecond=0)


def test_forecast_at_the_time_of_a_reading_includes_it(station):
    at = datetime.fromtimestamp(NOW_S - 3569.9994, UTC)  # stored as the next millisecond
    station.record(5, at)
    assert station.forecast(at).last_reading == at.replace(microsecond=0)
