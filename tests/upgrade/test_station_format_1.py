"""Stations of release 0.1.0 open without data loss, even after a crash. Every later release must keep these tests."""

import shutil
from datetime import datetime

import msgpack
import numpy as np
import pytest

from fedgame_edge import Privacy
from fedgame_edge.model.package import Package
from fedgame_edge.storage.migrations.station_database import SCHEMA
from fedgame_edge.storage.state_directory import StateDirectory
from tests.support.releases import dump_database, list_changes_since_format_1, run_until_killed, unpack_format_1


@pytest.fixture
def expected(tmp_path):
    return unpack_format_1(tmp_path)


@pytest.mark.parametrize("name", ["noisy", "plain", "custom"])
def test_station_keeps_its_load_and_runs_the_upgraded_package(tmp_path, expected, name):
    assert list_changes_since_format_1(tmp_path / name, expected[name]) == []


def test_station_keeps_its_settings(tmp_path, expected):
    settings = StateDirectory(tmp_path / "noisy").settings.read_settings()
    assert (settings.privacy, settings.sources) == (Privacy(5), ["file:/var/log/meter.csv"]) and settings.holidays


def test_replaced_package_resets_the_rounds_but_not_the_upload_counter(tmp_path, expected):
    old_progress = msgpack.unpackb(dict(dump_database(tmp_path / "noisy/station.db")[1]["records"])["progress"])
    state = StateDirectory(tmp_path / "noisy")
    progress = state.learning.read_progress()
    assert (progress.upload_state.seq, progress.privacy_rho) == (
        old_progress["exchange"]["seq"],
        old_progress["privacy_rho"],
    )
    assert progress.personal_head is progress.upload_state.sent_head is progress.trained_at_s is None
    assert state.database.query("SELECT id FROM packages") == [(Package.load_shipped(900).id,)]
    assert state.database.query("SELECT name FROM records WHERE name GLOB 'learner *'") == []


def test_kill_at_any_point_loses_no_load(tmp_path):
    expected = unpack_format_1(tmp_path)["noisy"]
    start_s, end_s = (int(datetime.fromisoformat(expected[key]).timestamp()) for key in ("start", "end"))
    old = dump_database(tmp_path / "noisy/station.db")
    formats = []
    statement_number = 1
    was_killed = True
    while was_killed:
        directory = shutil.copytree(tmp_path / "noisy", tmp_path / f"killed at {statement_number}")
        was_killed = run_until_killed(
            lambda directory=directory: StateDirectory(directory).load.read_load(start_s, end_s, 300), statement_number
        )
        actual = dump_database(directory / "station.db")
        assert actual == old or actual[0] == SCHEMA.format
        formats.append(actual[0])
        load_kw = StateDirectory(directory).load.read_load(start_s, end_s, 300).kw
        np.testing.assert_allclose(load_kw, np.array(expected["load_kw"], float), rtol=1e-6, atol=1e-4)
        statement_number += min(statement_number, 40)
    assert formats.count(1) > 8 and formats[-1] == SCHEMA.format
