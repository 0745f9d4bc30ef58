"""The relay end to end, with the `ocpp` package as the charger and as the back office."""

import asyncio
import json
import urllib.error
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
from ocpp import v16, v201
from ocpp.routing import on
from websockets.asyncio.client import connect
from websockets.asyncio.server import basic_auth, serve
from websockets.exceptions import ConnectionClosed, InvalidStatus

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_coordinator.util import subprocesses
from fedgame_edge import Station
from tests.support.live_fleet import COMMAND, LiveFleet, run_plain_mosquitto, simulate_recent_load, wait_until

CARD = "04SECRETCARD"


class BackOffice16(v16.ChargePoint):
    @on("StartTransaction")
    def on_start(self, id_tag, **_):
        return v16.call_result.StartTransaction(
            41, {"status": "Accepted" if id_tag == CARD else "Invalid", "parent_id_tag": CARD}
        )

    @on("MeterValues")
    def on_meter_values(self, **_):
        return v16.call_result.MeterValues()

    @on("StopTransaction")
    def on_stop(self, **_):
        return v16.call_result.StopTransaction()


class BackOffice201(v201.ChargePoint):
    @on("TransactionEvent")
    def on_transaction_event(self, **_):
        return v201.call_result.TransactionEvent()


async def handle_charger(connection):
    with suppress(ConnectionClosed):
        if connection.request.path.endswith("echo"):
            await connection.send(await connection.recv())
            await connection.close(4321, "goodbye")
        else:
            await (BackOffice16 if connection.subprotocol == "ocpp1.6" else BackOffice201)("x", connection).start()


@contextmanager
def run_command(log, *arguments, ready_text):
    with log.open("wb") as output:
        process = subprocesses.spawn_process([*COMMAND, *map(str, arguments)], output)
    try:
        wait_until(lambda: ready_text in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        subprocesses.stop_processes(process)


@asynccontextmanager
async def run_relay(directory, frame_log):
    relay_port, back_office_port = find_free_ports(2)
    authenticate = basic_auth(realm="ocpp", credentials=("cp", "password"))
    arguments = "ocpp-relay", f"ws://127.0.0.1:{back_office_port}/ocpp", "--listen", relay_port, "--log", frame_log
    async with serve(
        handle_charger,
        "127.0.0.1",
        back_office_port,
        subprotocols=["ocpp2.0.1", "ocpp1.6"],
        process_request=authenticate,
        max_size=None,
    ):
        with run_command(directory / "relay.log", *arguments, ready_text="relaying") as process:
            yield f"ws://cp:password@127.0.0.1:{relay_port}"
            await asyncio.to_thread(
                subprocesses.stop_processes, process
            )  # the back office in this loop must answer the close frame
        assert process.returncode == 0


@asynccontextmanager
async def connect_charger(url, version, subprotocol):
    async with connect(url, subprotocols=["ocpp9", subprotocol], proxy=None) as connection:
        assert connection.subprotocol == subprotocol
        task = asyncio.create_task((charge_point := version.ChargePoint("x", connection)).start())
        yield charge_point
        task.cancel()


def test_traffic_is_forwarded_unchanged_when_the_log_is_unwritable(tmp_path):
    async def run_scenario():
        async with run_relay(tmp_path, tmp_path / "no-such-directory/frames") as url:
            for message in ('[2,  "1","Heartbeat",{} ]', "not OCPP \u00e9", b"\x00\xff" * 900_000):
                async with connect(f"{url}/echo", subprotocols=["ocpp1.6"], max_size=None, proxy=None) as connection:
                    await connection.send(message)
                    assert await connection.recv() == message
                    await connection.wait_closed()
                    assert (connection.close_code, connection.close_reason) == (4321, "goodbye")
            with pytest.raises(InvalidStatus, match="401"):
                await connect(f"{url.replace('password', 'wrong')}/echo", subprotocols=["ocpp1.6"], proxy=None)

    asyncio.run(run_scenario())


def test_shutdown_with_unresponsive_peers_keeps_the_log_complete(tmp_path):
    (relay_port, back_office_port), frame_log, count = find_free_ports(2), tmp_path / "frames.jsonl", 3000
    arguments = "ocpp-relay", f"ws://127.0.0.1:{back_office_port}", "--listen", relay_port, "--log", frame_log

    async def run_scenario():
        all_received, b_connected = asyncio.Event(), asyncio.Event()

        async def stall_b_handshake(connection, request):
            if request.path == "/B":
                b_connected.set()
                await connection.wait_closed()

        async def receive_frames(connection):
            for _ in range(count):
                await connection.recv()
            all_received.set()
            await connection.wait_closed()

        async with serve(receive_frames, "127.0.0.1", back_office_port, process_request=stall_b_handshake):
            with run_command(tmp_path / "relay.log", *arguments, ready_text="relaying") as process:
                pending_connection = asyncio.ensure_future(
                    connect(f"ws://127.0.0.1:{relay_port}/B", proxy=None, open_timeout=None)
                )
                await b_connected.wait()
                charger_a = await connect(f"ws://127.0.0.1:{relay_port}/A", proxy=None)
                for number in range(count):
                    await charger_a.send(json.dumps([2, str(number), "StopTransaction", {"meterStop": number}]))
                await all_received.wait()
                subprocesses.stop_processes(process)  # blocks this loop, and with it both chargers and the back office
            await asyncio.gather(pending_connection, charger_a.close(), return_exceptions=True)
        return process.returncode

    assert asyncio.run(run_scenario()) == 0
    assert len(frame_log.read_text().splitlines()) == count
    assert "Traceback" not in (tmp_path / "relay.log").read_text()


def http_get(port, path, **headers):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
    ) as response:
        return response.read().decode()


def test_charger_messages_reach_the_http_forecast(mosquitto, request, tmp_path):
    frame_log, port, now = tmp_path / "frames.jsonl", find_free_ports(1)[0], datetime.now(UTC)
    end = now.replace(minute=now.minute // 15 * 15, second=0, microsecond=0)

    def format_time(minutes_ago):
        return (end - timedelta(minutes=minutes_ago)).isoformat()

    def build_meter_value(minutes_ago, value):
        return [{"timestamp": format_time(minutes_ago), "sampledValue": [{"value": value}]}]

    async def run_sessions(join):
        async with (
            run_relay(tmp_path, frame_log) as url,
            connect_charger(f"{url}/A", v16, "ocpp1.6") as charger_a,
            connect_charger(f"{url}/B", v201, "ocpp2.0.1") as charger_b,
        ):
            with run_command(tmp_path / "first.log", *join, ready_text="round ") as station:
                result = await charger_a.call(
                    v16.call.StartTransaction(1, CARD, 100_000, format_time(60)), suppress=False
                )
                assert result.id_tag_info["status"] == "Accepted"
                station.kill()  # the chargers continue
            await charger_a.call(v16.call.MeterValues(1, build_meter_value(30, "108000"), 41), suppress=False)
            await charger_a.call(v16.call.StopTransaction(111_000, format_time(0), 41, id_tag=CARD), suppress=False)
            for event_type, minutes_ago, wh in (("Started", 60, 0), ("Ended", 0, 50_000)):
                card = {"id_token": CARD, "type": "Central"}
                event = v201.call.TransactionEvent(
                    event_type,
                    format_time(minutes_ago),
                    "Authorized",
                    0,
                    {"transaction_id": "t"},
                    build_meter_value(minutes_ago, wh),
                    evse={"id": 1},
                    id_token=card,
                )
                await charger_b.call(event, suppress=False)
            wait_until(lambda: "Ended" in frame_log.read_text())

    with LiveFleet(tmp_path / "fleet", "--host", "localhost") as fleet, run_plain_mosquitto(tmp_path) as (site_port, _):
        name, directory = "<b>Quay</b> & co", tmp_path / "station"
        with Station(directory) as station:
            station.import_load(simulate_recent_load(1, 30, "rapid hub"))
        join = ["join", fleet.create_invite(name, "--source", f"file:{frame_log}"), "--state", directory]
        asyncio.run(run_sessions([*join, "--http", port, "--publish", f"mqtt://127.0.0.1:{site_port}"]))
        with run_command(tmp_path / "second.log", "join", "--state", directory, ready_text="forecast is at") as process:
            station, hour = Station(directory), (end - timedelta(hours=1), end, 30)
            wait_until(lambda: not json.loads(http_get(port, "/forecast"))["stale"])
            report = json.loads(http_get(port, "/forecast"))
            assert not report["stale"] and len(report["forecast"]) >= 96 and station.status().rounds
            emhass = json.loads(http_get(port, "/forecast?format=emhass"))["load_power_forecast"]
            assert (
                len(emhass) >= 48
                and all(time[14:16] in ("00", "30") for time in emhass)
                and max(emhass.values()) > 1000
            )
            with pytest.raises(urllib.error.HTTPError, match="403"):
                http_get(port, "/forecast", Host="rebound.invalid")

            page = request.getfixturevalue(
                "browser"
            ).new_page()  # not earlier, because Playwright starts its own event loop
            page.goto(f"http://127.0.0.1:{port}/")
            assert page.inner_text("h1") == name and page.locator("#plot .band").bounding_box()["width"] > 100
        assert process.returncode == 0
        # Another process sees the readings once they are flushed, which stopping does.
        assert station.load_kw(*hour) == pytest.approx([66, 56], rel=1e-3)
    assert CARD.encode() not in frame_log.read_bytes() + (directory / "station.db").read_bytes()
