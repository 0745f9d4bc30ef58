"""A site's consent in a live fleet: operator models, preset sources and the epsilon limit."""

import threading
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from typer.testing import CliRunner

from fedgame_cli.main import app
from fedgame_cli.output import adapt_message
from fedgame_coordinator.monitoring.metrics import collect_fleet_metrics
from fedgame_coordinator.monitoring.snapshots import Snapshot
from fedgame_coordinator.monitoring.status import read_status
from fedgame_coordinator.storage.fleet_store import FleetStore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.web import views
from fedgame_edge import Privacy, RefusedError, Station
from fedgame_edge.diagnostics.doctor import Doctor
from fedgame_edge.federation.enrollment import Identity
from fedgame_edge.model import package
from fedgame_edge.model.package import Package
from fedgame_edge.schema.messages import CHUNK_BYTES, Offer
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.scheduler import create_round_client
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.timeseries.load_series import DAY_S
from tests.support.errors import raises_code
from tests.support.in_process_fleet import InProcessFleet, read_head
from tests.support.live_fleet import run_cli, run_rounds, simulate_recent_load
from tests.support.rejection_cases import write_modified_package
from tests.support.signals import generate_prices

OPT_IN_COMMAND = "join --allow-operator-model"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with InProcessFleet(tmp_path_factory.mktemp("consent"), serve=("--deadline", "0", "--method", "fedavg")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def custom_package(fleet):
    return write_modified_package(fleet.root / "custom.fgm", 0.01)


def run_coordinator_command(fleet, *arguments):
    return fleet.run_command(*arguments).output


def run_due_rounds(directory):
    create_round_client(StationComponents(StateDirectory(directory)), threading.Event()).run_rounds()
    return Station(directory).status()


def test_new_station_declines_an_operator_model_without_download_and_both_sides_report_it(
    fleet, custom_package, caplog
):
    directory = fleet.enroll_station("declining", custom_package, load=simulate_recent_load(1))
    assert OPT_IN_COMMAND in adapt_message(caplog.text)
    status, model = run_rounds(directory, 2), custom_package.id.hex()[:12]
    assert (status.rounds, status.declined_model) == (2, model) and status.payload_bytes_down < CHUNK_BYTES
    assert Package.load_shipped(900).id.hex()[:12] in status.model and fleet.is_in_sync_with("declining", directory)
    assert OPT_IN_COMMAND in CliRunner().invoke(app, ["status", "--state", str(directory)]).output
    assert any(
        OPT_IN_COMMAND in adapt_message(each.advice)
        for each in Doctor(StateDirectory(directory), StationComponents(StateDirectory(directory)).health).run_checks()
    )

    assert fleet.read_station_report("declining")[
        "declined_model"
    ] == model and OPT_IN_COMMAND in run_coordinator_command(fleet, "status")
    store = FleetStore(fleet.state)
    snapshot = Snapshot(read_status(store), [], SharedForecastStore(store.database).compute_totals(time.time()))
    samples = [sample[:3] for metric in collect_fleet_metrics(snapshot, True) for sample in metric.samples]
    assert ("fedgame_station_problem", {"station": "declining", "problem": "declined"}, 1) in samples
    assert ("fedgame_stations_declining", {}, 1) in samples
    assert OPT_IN_COMMAND in views.render_station(snapshot, None, "declining")

    Station(directory).join(allow_operator_model=True)
    assert model in run_rounds(directory).model and fleet.read_station_report("declining")["declined_model"] is None


def test_withdrawn_consent_keeps_the_current_model_but_declines_it_after_a_change(fleet, custom_package):
    directory, model = (
        fleet.enroll_station("withdrawing", custom_package, allow_operator_model=True),
        custom_package.id.hex()[:12],
    )
    assert model in run_rounds(directory).model
    Station(directory).backup(fleet.root / "withdrawing.backup")
    Station(directory).join(allow_operator_model=False)
    status = run_rounds(directory)
    assert model in status.model and [notice.code for notice in status.notices] == ["operator_model"]
    assert fleet.read_station_report("withdrawing")["declined_model"] is None

    assert OPT_IN_COMMAND not in run_coordinator_command(fleet, "assign", "withdrawing", "--interval", "15min")
    assert model not in run_rounds(directory, 2).model
    output = run_coordinator_command(fleet, "assign", "withdrawing", "--model", fleet.root / "custom.fgm")
    assert OPT_IN_COMMAND in output and "0 stations will change" in output and "1 more will decline" in output
    status = run_rounds(directory, 2)
    assert model not in status.model and status.declined_model == model
    assert StateDirectory(directory).packages.get_package(custom_package.id), "the declined package is still stored"

    Station(directory).restore(fleet.root / "withdrawing.backup")
    status = run_rounds(directory, 2)
    assert (
        model not in status.model and status.declined_model == model and fleet.is_in_sync_with("withdrawing", directory)
    )


def test_package_of_a_later_release_is_accepted_after_an_upgrade(fleet, monkeypatch):
    later_package = write_modified_package(fleet.root / "later.fgm", 0.02)
    directory = fleet.enroll_station("behind", later_package)
    assert "upgrade the station" in run_rounds(directory).notices[0].remedy
    monkeypatch.setattr(
        package, "RELEASED_PACKAGE_HASHES", {*package.RELEASED_PACKAGE_HASHES, later_package.sha256.hex()}
    )
    assert "is on offer" in fleet.read_station_report("behind")["pending"][0]
    assert later_package.id.hex()[:12] in run_rounds(directory).model


def test_declining_station_has_a_cohort_in_a_fleet_that_never_assigned_its_package(fleet, custom_package):
    Station(fleet.root / "hourly").configure(interval_min=60)
    status = run_rounds(fleet.enroll_station("hourly", custom_package))
    assert (status.rounds, status.interval_min, status.problem) == (1, 60, None)


def test_operator_is_told_that_sites_must_opt_in(fleet, custom_package, tmp_path):
    assert OPT_IN_COMMAND in run_coordinator_command(fleet, "invite", "custom", "--model", fleet.root / "custom.fgm")
    assert OPT_IN_COMMAND in run_coordinator_command(
        fleet, "invite", "custom"
    ) and OPT_IN_COMMAND not in run_coordinator_command(fleet, "invite", "released")
    arguments = ["coordinator", "init", "--model", str(fleet.root / "custom.fgm"), "--state", str(tmp_path)]
    assert OPT_IN_COMMAND in CliRunner().invoke(app, arguments).output


def test_preset_source_shows_at_join_and_in_status_without_its_password(fleet):
    source = f"mqtt://site:s3cret@127.0.0.1:{fleet.port}/meter/power?unit=W"
    invite = run_coordinator_command(
        fleet, "invite", "preset", "--timezone", "UTC", "--country", "NO", "--source", source
    ).strip()
    directory, redacted_url = fleet.root / "preset", f"mqtt://127.0.0.1:{fleet.port}/meter/power"
    output = run_cli("join", invite, "--once", "--state", directory).stderr
    status = CliRunner().invoke(app, ["status", "--state", str(directory)]).output
    assert f"the coordinator has preset the source '{redacted_url}'" in output and "holidays (NO)" in output
    assert f"{redacted_url} (preset by the coordinator)" in status and "s3cret" not in output + status
    with Station(directory) as station:
        station.leave()
        assert station.status().sources[0].from_coordinator
        station.configure(sources=[source])
        assert not station.status().sources[0].from_coordinator


def test_noisy_uploads_stop_at_max_epsilon(fleet):
    directory = fleet.enroll_station("one", privacy=Privacy(1))
    with raises_code("privacy_limit", RefusedError):
        run_rounds(directory, 3)
    assert fleet.read_round_state("one").head is None
    Station(directory).join(max_epsilon=20)
    assert Station(directory).status().problem is None
    with raises_code("privacy_limit", RefusedError):
        run_rounds(directory, 3)
    status = Station(directory).status()
    assert (status.rounds, fleet.read_round_state("one").seq, round(status.privacy_epsilon, 1)) == (2, 2, 17.6)


def test_quick_rounds_spend_no_privacy_and_training_and_signals_continue_at_the_limit(fleet, monkeypatch):
    (fleet.root / "few.toml").write_text("quick_rounds = 3\n")
    directory = fleet.enroll_station("private", load=simulate_recent_load(2), privacy=Privacy(5), max_epsilon=3)
    Station(directory).join(profile=[str(fleet.profile), str(fleet.root / "few.toml")])
    status = run_due_rounds(directory)
    assert (status.rounds, status.privacy_uploads_left) == (1, 1)
    assert StateDirectory(directory).learning.read_progress().local_rounds == 2

    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + DAY_S + 1)
    assert [notice.code for notice in run_due_rounds(directory).notices] == ["privacy_limit"]
    head = read_head(directory)
    FleetSignalStore(FleetStore(fleet.state)).publish_signal(
        generate_prices(int(real_time()) // 3600 * 3600, 4), "", real_time()
    )
    Station(directory).import_load(simulate_recent_load(3, 3))
    monkeypatch.setattr(time, "time", lambda: real_time() + 2 * DAY_S + 2)
    status = run_due_rounds(directory)
    assert status.privacy_epsilon < 3 and fleet.read_round_state("private").seq == 2
    assert [signal.name for signal in status.signals] == ["price"] and not np.array_equal(head, read_head(directory))
    assert run_due_rounds(directory).payload_bytes_up == status.payload_bytes_up

    monkeypatch.undo()
    assert "privacy_limit" in fleet.read_station_report("private")["problems"]


def test_rounds_run_when_the_initial_package_no_longer_exists(fleet):
    directory = fleet.enroll_station("orphaned", allow_operator_model=True)
    state = StateDirectory(directory)
    missing = write_modified_package(fleet.root / "missing.fgm", 0.03)
    state.link.save_record(
        replace(state.link.read_record(), pending_offer=Offer(missing.sha256, len(missing.data), b""))
    )
    with patch.object(Identity, "is_signed", return_value=True):
        status = run_rounds(directory)
    assert (status.rounds, status.problem) == (1, None) and state.link.read_record().pending_offer is None
