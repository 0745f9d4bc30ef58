"""From `ocpp` chargers, throttled by charging profiles through the relay, to demand and flexibility over HTTP."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from ocpp.routing import on
from ocpp.v16 import ChargePoint, call, call_result
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import Station
from fedgame_edge.ingest.ocpp import relay
from fedgame_edge.service.scheduler import Scheduler
from tests.support.live_fleet import wait_until
from tests.support.outputs import fetch_text, parse_csv

DAY_COUNT = 10
CHARGER_COUNT = 4
FULL_POWER_W, LIMIT_W, SESSION_WH = 11_000, 22_000, 33_000
STEP = timedelta(minutes=30)  # between meter values, and between arrivals from 08:00. All cars leave at 17:00
TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)


class Charger(ChargePoint):
    power_w = FULL_POWER_W
    register_wh = target_wh = transaction_id = 0

    @on("SetChargingProfile")
    def on_set_profile(self, cs_charging_profiles, **_):
        self.power_w = float(cs_charging_profiles["charging_schedule"]["charging_schedule_period"][0]["limit"])
        return call_result.SetChargingProfile("Accepted")

    @on("ClearChargingProfile")
    def on_clear_profile(self, **_):
        self.power_w = FULL_POWER_W
        return call_result.ClearChargingProfile("Accepted")

    async def start_transaction(self, timestamp):
        result = await self.call(call.StartTransaction(1, "card", self.register_wh, timestamp), suppress=False)
        self.transaction_id, self.target_wh = result.transaction_id, self.register_wh + SESSION_WH

    async def report_step(self, clock, step_start):
        """Charge for one step, or until the car is full, and report at that time."""
        energy_wh = min(self.target_wh - self.register_wh, round(self.power_w * STEP.seconds / 3600))
        self.register_wh += energy_wh
        clock.time = step_start + timedelta(seconds=round(3600 * energy_wh / self.power_w))
        timestamp = clock.time.isoformat()
        values = [{"timestamp": timestamp, "sampledValue": [{"value": str(self.register_wh)}]}]
        await self.call(call.MeterValues(1, values, self.transaction_id), suppress=False)
        if self.register_wh == self.target_wh:
            await self.call(call.StatusNotification(1, "NoError", "SuspendedEV", timestamp), suppress=False)


class BackOffice(ChargePoint):
    transaction_count = 0

    @on("StartTransaction")
    def on_start(self, **_):
        self.transaction_count += 1
        return call_result.StartTransaction(self.transaction_count, {"status": "Accepted"})

    @on("MeterValues")
    def on_meter_values(self, **_):
        return call_result.MeterValues()

    @on("StatusNotification")
    def on_status(self, **_):
        return call_result.StatusNotification()

    @on("StopTransaction")
    def on_stop(self, **_):
        return call_result.StopTransaction()

    async def set_power(self, power_w):
        schedule = {"chargingRateUnit": "W", "chargingSchedulePeriod": [{"startPeriod": 0, "limit": power_w}]}
        profile = {
            "chargingProfileId": 1,
            "stackLevel": 0,
            "chargingProfilePurpose": "TxDefaultProfile",
            "chargingProfileKind": "Relative",
            "chargingSchedule": schedule,
        }
        request = call.SetChargingProfile(1, profile) if power_w < FULL_POWER_W else call.ClearChargingProfile(1)
        await self.call(request, suppress=False)


async def run_day(chargers, back_offices, clock, midnight):
    charging = []
    for step in range(18):
        step_start = midnight + timedelta(hours=8) + step * STEP
        for charger in charging:
            await charger.report_step(clock, step_start - STEP)
        clock.time = step_start
        if step < CHARGER_COUNT:
            await chargers[step].start_transaction(clock.time.isoformat())
        charging = [charger for charger in chargers if charger.register_wh < charger.target_wh]
        for charger in charging:
            if (share_w := min(FULL_POWER_W, LIMIT_W // len(charging))) != charger.power_w:
                await back_offices[charger.id].set_power(share_w)
    clock.time = midnight + timedelta(hours=17)
    for charger in chargers:
        stop = call.StopTransaction(charger.register_wh, clock.time.isoformat(), charger.transaction_id)
        await charger.call(stop, suppress=False)


async def connect_to_relay(url):
    async with asyncio.timeout(30):
        while True:
            with suppress(ConnectionRefusedError):
                return await connect(url, subprotocols=["ocpp1.6"], proxy=None)
            await asyncio.sleep(0.01)


async def run_site(frame_log, clock):
    relay_port, back_office_port = find_free_ports(2)
    chargers, back_offices = [], {}

    async def handle_charger(connection):
        back_office = BackOffice(connection.request.path[1:], connection)
        back_offices[back_office.id] = back_office
        with suppress(ConnectionClosed):
            await back_office.start()

    async with AsyncExitStack() as stack:
        await stack.enter_async_context(serve(handle_charger, "127.0.0.1", back_office_port, subprotocols=["ocpp1.6"]))
        server = relay.Relay(f"ws://127.0.0.1:{back_office_port}", frame_log)
        stack.callback(server._log.close, 30)
        stack.callback(asyncio.create_task(server.serve_forever("127.0.0.1", relay_port, None)).cancel)
        for name in map(str, range(CHARGER_COUNT)):
            connection = await stack.enter_async_context(await connect_to_relay(f"ws://127.0.0.1:{relay_port}/{name}"))
            chargers.append(Charger(name, connection))
            stack.callback(asyncio.create_task(chargers[-1].start()).cancel)
        for days_ago in range(DAY_COUNT, 0, -1):
            await run_day(chargers, back_offices, clock, TODAY - timedelta(days=days_ago))


def test_charging_profiles_give_demand_and_flexibility_over_http(tmp_path, monkeypatch):
    """Unthrottled, four cars draw 44 kW from 09:30 to 11:00. From 12:30 to 14:00, all their 132 kWh is deferrable."""
    frame_log, (port,) = tmp_path / "frames.jsonl", find_free_ports(1)
    clock = SimpleNamespace(now=lambda zone: clock.time)
    monkeypatch.setattr(relay, "datetime", clock)
    monkeypatch.setattr(Scheduler, "run_forever", lambda scheduler: scheduler._stop.wait())
    asyncio.run(run_site(frame_log, clock))

    with Station(tmp_path / "state", timezone="UTC") as station:
        station.configure(sources=[f"file:{frame_log}"], http=str(port))
        station.start()

        def read_energy_kwh():
            station.flush()
            return sum(filter(None, station.load_kw(TODAY - timedelta(days=DAY_COUNT), TODAY, 5))) / 12

        wait_until(lambda: read_energy_kwh() == pytest.approx(DAY_COUNT * 132, abs=0.5))
        assert len(station._state.sessions.read_limits(0, TODAY.timestamp()).start_s) >= DAY_COUNT * CHARGER_COUNT
        query = f"/forecast?at={(TODAY - timedelta(hours=6)).isoformat()}&above=33"
        load, demand = (json.loads(fetch_text(port, f"{query}&demand={flag}"))["days"][1] for flag in (0, 1))
        rows = parse_csv(fetch_text(port, f"{query}&format=flexibility"))

    assert load["peak_P50"] == pytest.approx(22, rel=0.1) and demand["peak_P50"] == pytest.approx(44, rel=0.1)
    assert load["risks"]["power"]["chance"] > 0.8 and load["risks"]["power"]["headroom_kw"] < -10
    by_time = {row["time"][11:16]: row for row in rows if row["time"].startswith(load["date"])}
    assert float(by_time["10:00"]["earliest_kw"]) == pytest.approx(44, rel=0.15)
    assert float(by_time["16:00"]["latest_kw"]) == pytest.approx(44, rel=0.15)
    assert float(by_time["13:00"]["deferrable_kwh"]) == pytest.approx(132, rel=0.15)
    assert 66 < float(by_time["13:00"]["deferrable_kwh_P10"]) <= 133
