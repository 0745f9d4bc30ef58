"""A station keeps its data when it joins a fleet late or moves to another gateway."""

import gc
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from fedgame_edge import RefusedError, Station
from fedgame_edge.federation.channel import MessageChannel
from fedgame_edge.schema.messages import Upload
from fedgame_edge.service.dependency_wiring import StationComponents
from fedgame_edge.service.workers import get_station_name
from fedgame_edge.storage.membership import MembershipFiles
from fedgame_edge.storage.state_directory import StateDirectory
from fedgame_edge.training.trainer import Learner
from tests.support.live_fleet import LiveFleet, run_cli, run_rounds, simulate_recent_load, wait_until

LOAD = simulate_recent_load(3, 30, "district")
SPAN = [datetime.fromtimestamp(time_s, UTC) for time_s in (LOAD.start_s, LOAD.end_s)]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with LiveFleet(tmp_path_factory.mktemp("moving")) as fleet:
        fleet.profile.write_text(fleet.profile.read_text().replace("timeout_s = 3", "timeout_s = 30"))
        yield fleet


def test_backup_of_a_running_station_continues_rounds_in_another_directory(fleet):
    old, new, backup = fleet.enroll_station("depot", load=LOAD), fleet.root / "new gateway", fleet.root / "depot.backup"
    with Station(old) as station:
        station.start()
        wait_until(lambda: station.status().rounds)
        run_cli("backup", backup, "--state", old)
        assert "already running" in run_cli("restore", backup, "--state", old, check=False).stderr
        load_kw = station.load_kw(*SPAN)
    run_rounds(old)  # so the fleet is ahead of the backup

    assert "Do not run `leave`" in run_cli("restore", backup, "--state", new).stdout
    rounds = Station(new).status().rounds
    status = run_rounds(new)
    assert (status.name, status.rounds, status.history_days) == ("depot", rounds + 1, 30)
    assert fleet.is_in_sync_with("depot", new) and Station(new).load_kw(*SPAN) == load_kw
    stations = json.loads(fleet.run_command("status", "--json").stdout)["stations"]
    assert [each["state"] for each in stations if each["name"] == "depot"] == ["healthy"]


def test_standalone_station_keeps_its_state_when_it_joins(fleet):
    state = StateDirectory(fleet.root / "alone")
    invite = fleet.create_invite("latecomer", "--profile", "thin")
    with Station(state.path, timezone="UTC") as station:
        station.import_load(LOAD)
        station.configure(profile=[str(fleet.profile)], sources=["file:" + str(fleet.root / "meter.csv")])
        station.start()
        wait_until(lambda: state.learning.read_progress().local_rounds)
        station.stop()
        before, head, output_id = (
            station.forecast(SPAN[1]),
            StationComponents(state).learners.load_learner().state.head,
            get_station_name(state.settings, MembershipFiles(state.path)).id,
        )

        station.join(invite)
        assert station.forecast(SPAN[1]).p90_kw == before.p90_kw
        assert np.array_equal(StationComponents(state).learners.load_learner().state.head, head)
        station.start()
        wait_until(lambda: station.status().rounds)  # immediately, not after a day
    settings = state.settings.read_settings()
    assert settings.sources and get_station_name(state.settings, MembershipFiles(state.path)) == (
        output_id,
        "latecomer",
    )
    # From the site and from the invite.
    assert (settings.profile.training_origins, settings.profile.quick_rounds) == (128, 8)


def test_program_may_join_after_it_has_started(fleet):
    with Station(fleet.root / "started", timezone="UTC") as station:
        station.start()
        station.join(fleet.create_invite("started"), profile=[str(fleet.profile)])
        wait_until(lambda: station.status().rounds)


def test_replacement_gateway_keeps_its_key_when_it_restores_the_old_backup(fleet):
    old, backup = fleet.enroll_station("yard", load=LOAD), fleet.root / "yard.backup"
    run_rounds(old)
    with Station(old) as station:
        station.backup(backup)
    new = fleet.enroll_station("yard", "--replace", directory_name="new yard")
    run_rounds(new)
    with Station(new) as station:
        assert station.restore(backup).keeps_key
        station.backup(fleet.root / "new yard.backup")
    assert run_rounds(new).history_days == 30 and fleet.is_in_sync_with("yard", new)
    with Station(old) as station:  # move back to the gateway whose key is revoked
        assert not station.restore(fleet.root / "new yard.backup").keeps_key
    assert run_rounds(old).name == "yard"


def test_revoked_gateway_receives_the_reason(fleet, monkeypatch):
    directory = fleet.enroll_station("stolen")
    fleet.run_command("revoke", "stolen")
    monkeypatch.setattr(
        MessageChannel, "create_timeout_error", lambda *_: pytest.fail("the station waited for a timeout")
    )
    with pytest.raises(RefusedError, match="the operator has revoked this station"):
        run_rounds(directory)


def test_station_leaves_no_socket_open(fleet):
    def list_sockets():
        return {path.name for path in Path("/proc/self/fd").iterdir() if path.is_socket()}

    directory = fleet.enroll_station("tidy")
    gc.collect()
    before = list_sockets()
    gc.disable()
    try:
        run_rounds(directory)
        assert list_sockets() <= before
    finally:
        gc.enable()


@pytest.mark.parametrize("method_name", ["train_head", "propose_head"])
def test_round_session_uses_a_concurrent_history_correction(fleet, monkeypatch, method_name):
    directory = fleet.enroll_station(f"corrected in {method_name}", load=LOAD)
    training_days, sent = [], []
    train, method, send = Learner.train_head, getattr(Learner, method_name), MessageChannel.send_message

    def record_message(channel, message):
        sent.append(message)
        send(channel, message)

    def erase_once(*arguments):
        with Station(directory) as other:
            if len(other.history()) == 1:
                other.erase_history(SPAN[0], SPAN[0] + timedelta(days=10))
        return method(*arguments)

    def record_days(learner, history, *arguments):
        training_days.append(round(history.count_known_days()))
        return (erase_once if method_name == "train_head" else train)(learner, history, *arguments)

    monkeypatch.setattr(Learner, method_name, erase_once)
    monkeypatch.setattr(Learner, "train_head", record_days)
    monkeypatch.setattr(MessageChannel, "send_message", record_message)
    StateDirectory(directory).settings.update_settings(
        profile=replace(StateDirectory(directory).settings.get_profile(), quick_rounds=3)
    )
    run_rounds(directory, 2)
    assert training_days[:2] == [30, 20] and 30 not in training_days[1:]
    uploaded_days = [message.evidence_days for message in sent if isinstance(message, Upload)]
    assert uploaded_days[0] == (20 if method_name == "train_head" else 30) and uploaded_days[-1] == 20
