"""The HTTP API for signals and totals."""

import http.client
import json
import re
from contextlib import closing
from datetime import UTC, datetime

import pytest

from fedgame_coordinator.schema import RosterEntry
from fedgame_coordinator.service.fleet_setup import create_fleet
from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.storage.signals import FleetSignalStore
from fedgame_coordinator.storage.station_registry import Roster
from fedgame_coordinator.web.app import WebServer
from fedgame_edge.model.package import Package
from fedgame_edge.schema.enrollment import SitePreset


@pytest.fixture
def store(tmp_path):
    return create_fleet(tmp_path / "fleet", Package.load_shipped(900))


@pytest.fixture
def send_request(store):
    """A function that sends an authorized HTTP request, and returns the status and the body."""
    (port,) = find_free_ports(1)
    web_server = WebServer(store.directory, f"127.0.0.1:{port}", None)
    web_server.start_serving()

    def send_authorized_request(method, path, body=""):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(
                method, path, body.encode(), {"Authorization": f"Bearer {FleetSignalStore(store).get_token()}"}
            )
            response = connection.getresponse()
            return response.status, response.read().decode()

    yield send_authorized_request
    web_server.stop_serving()


def test_the_total_of_a_mistyped_group_is_not_found(store, send_request):
    Roster(store).save_entry(RosterEntry("a", SitePreset(), b"", 0, "a"))
    Roster(store).set_group(["a"], "north")
    (total,) = json.loads(send_request("GET", "/total.json?group=north&interval=15min&timezone=Asia/Tokyo")[1])
    assert (total["group"], total["hours"]) == ("north", [])
    assert (total["tomorrow"]["interval_min"], total["tomorrow"]["timezone"]) == (15, "Asia/Tokyo")
    assert send_request("GET", "/risks.json?group=north&_=1")[:2] == (200, "[]")
    for query in ("interval=5min", "interval=soon", "timezone=Mars", "group=a/b", "tz=UTC", "date=2026-01-05"):
        assert send_request("GET", f"/total.csv?{query}")[0] == 400
    for path in ("/total.json?group=nort", "/total.csv?group=North"):
        assert send_request("GET", path)[0] == 404


@pytest.mark.parametrize(("header", "row"), [("time,price", "{}:00,1"), ("time,in €,in $", "{}:00Z,1,2")])
def test_the_remedy_in_an_http_error_works_in_the_url(send_request, header, row):
    body = "\n".join([header, *(row.format(f"{datetime.now(UTC):%F}T0{hour}") for hour in range(3))])
    error_text = send_request("PUT", "/signals/price", body)[1]
    assert "--" not in error_text
    query = re.search(r"\?\S+", error_text)[0]
    assert json.loads(send_request("PUT", f"/signals/price{query}", body)[1])["new_hours"] == 3


def test_http_selects_a_series_previews_exports_and_withdraws(send_request):
    times = [f"{datetime.now(UTC):%F}T0{hour}:00:00+00:00" for hour in range(3)]
    rows = [f"{timestamp},{zone},{value}" for timestamp in times for zone, value in [("NO1", 1.5), ("NO2", -2.5)]]
    body = "\n".join(["time,zone,price", *rows])
    status, error_text = send_request("PUT", "/signals/price", body)
    assert status == 400 and "?series=NO2" in error_text

    preview = json.loads(send_request("PUT", "/signals/price?series=NO2&dry_run=1", body)[1])
    assert json.loads(send_request("GET", "/signals")[1]) == []
    assert send_request("PUT", "/signals/price?series=NO2&dry_run=maybe", body)[0] == 400
    publication = json.loads(send_request("PUT", "/signals/price?series=NO2", body)[1])
    assert preview == publication | {"dry_run": True}
    assert publication["new_hours"] == 3 and publication["skipped"] and "-2.5" in "".join(publication["summary"])
    assert send_request("GET", "/signals/price")[1].splitlines() == [
        "time,value",
        *(f"{timestamp},-2.5" for timestamp in times),
    ]

    assert json.loads(send_request("POST", "/signals/price/withdraw")[1])["withdrawn_from"] == times[0]
    assert send_request("GET", "/signals/price")[0] == 400


@pytest.mark.parametrize(
    ("body", "is_stripped"),
    [
        ("time,price2026-01-05T00:00Z,12026-01-05T01:00Z,2", True),
        ('{"time": 1767571200, "price": 1}{"time": 1767574800, "price": 2}', True),
        ('{"time": [], "price": []}', False),
        ("time,price\nx,y", False),
    ],
)
def test_error_for_a_body_without_line_breaks_suggests_data_binary(send_request, body, is_stripped):
    status, error_text = send_request("POST", "/signals/price", body)
    assert (status, "--data-binary" in error_text) == (400, is_stripped)
