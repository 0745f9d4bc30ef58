"""Files in the layouts that chargers, back offices, home automation and utilities export, with synthetic values."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from fedgame_edge.ingest.meter_file import read_meter_file
from fedgame_edge.ingest.signal_file import read_signal_file
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, ReadOptions
from fedgame_edge.util.errors import InputError

CASES = Path(__file__).parents[3] / "data" / "file_cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())
DAY = datetime(2024, 3, 25, tzinfo=UTC)
IMPORT_KW = [0.4] * 6 + [7.2, 11.0, 18.4, 22.0, 14.4, 0.0, 0.0, 0.0, 3.6, 7.2, 11.0, 7.2] + [0.4] * 6
EXPORT_KW = [0.0] * 11 + [2.5, 4.0, 1.5] + [0.0] * 10
NET_KW = np.subtract(IMPORT_KW, EXPORT_KW)


def compute_hourly_kw(meter_file):
    """Return the nonzero hourly sums over all stations, by Unix time."""
    loads = list(meter_file.to_fleet_series(3600).values())
    total = np.nansum([load.kw for load in loads], axis=0)
    return {loads[0].start_s + 3600 * hour: kw for hour, kw in enumerate(total.tolist()) if abs(kw) > 1e-3}


def index_by_hour(load_kw):
    return {int(DAY.timestamp()) + 3600 * hour: kw for hour, kw in enumerate(load_kw) if kw}


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        path = tmp_path / ("meter.json" if text[0] in "[{" else "meter.csv")
        path.write_text(text)
        return read_meter_file(path, ReadOptions(**{"timezone": "UTC"} | options))

    return read_text


@pytest.mark.parametrize("name", EXPECTED)
def test_export_of_a_real_product(name):
    case = EXPECTED[name]
    options = dict(zip(case["options"][::2], case["options"][1::2], strict=True))
    load_kw = compute_hourly_kw(
        read_meter_file(CASES / name, ReadOptions(options["--timezone"], options.get("--unit")))
    )
    if "peak_kw" in case:
        assert max(load_kw.values()) == pytest.approx(case["peak_kw"], abs=0.05)
    assert sum(load_kw.values()) == pytest.approx(case["kwh"], abs=case["tolerance"])
    assert [min(load_kw), max(load_kw)] == [datetime.fromisoformat(case[end]).timestamp() for end in ("from", "to")]


def make_series(header, row, count=24, comma=False):
    """`row` is a template: t and e are an hour's start and end, p and x its import and export, r and q their totals."""
    lines = []
    for hour in range(count):
        start = DAY + timedelta(hours=hour)
        import_kw, export_kw = [*IMPORT_KW, 0][hour], [*EXPORT_KW, 0][hour]
        values = {"p": import_kw, "x": export_kw, "n": import_kw - export_kw, "h": import_kw / 2}
        values |= {"r": 1520.5 + sum(IMPORT_KW[:hour]), "q": 88.25 + sum(EXPORT_KW[:hour]), "d": sum(IMPORT_KW[:hour])}
        values |= {name.upper(): round(1000 * value) for name, value in values.items()}
        values = {name: str(round(value, 2)).replace(".", "," if comma else ".") for name, value in values.items()}
        end = start + timedelta(hours=1)
        times = {"t": start, "e": end, "last": end - timedelta(minutes=1), "late": start + timedelta(seconds=3)}
        times["ahead_end"] = end + timedelta(hours=1)
        counts = {"i": hour, "j": hour + 1, "unix": int(start.timestamp()), "volts": 228 + hour * 7 % 5}
        lines.append(row.format(**values, **times, **counts, ahead=start + timedelta(hours=1)))
    return "\n".join([header, *lines]) + "\n"


def make_day_header(header, cell):
    return f"{header}{','.join(map(cell, range(24)))}\n"


TIME = "{t:%Y-%m-%d %H:%M}"
END = "{e:%Y-%m-%d %H:%M}"
UTC_TIME = "{t:%Y-%m-%dT%H:%M:%SZ}"
DAY_VALUES = ",".join(map(str, IMPORT_KW))
HOURLY_RECORDS = [{"time": f"2024-03-25 {hour:02}:00", "kwh": kwh} for hour, kwh in enumerate(IMPORT_KW)]
IMPORT_SERIES = {
    "hungarian": make_series("Időpont;Teljesítmény [kW]", "{t:%Y.%m.%d. %H:%M};{p}", comma=True),
    "unknown words": make_series("Wakati,Nguvu (W)", TIME + ",{P}"),
    "russian": make_series("Дата;Мощность, кВт", "{t:%d.%m.%Y %H:%M};{p}", comma=True),
    "chinese": make_series("时间,功率(kW)", "{t:%Y年%m月%d日 %H:%M},{p}"),
    "spaced unit": make_series("time,Power (K W)", TIME + ",{p}"),
    "octopus": make_series(
        "Consumption (kWh), Estimated Cost Inc. Tax (p), Start, End", "{p}, {P}, " + TIME + ", " + END
    ),
    "hours from 1": make_series("CUPS;Fecha;Hora;Consumo_kWh;Metodo", "ES00AB;{t:%d/%m/%Y};{j};{p};R", comma=True),
    "up to 24:00": make_series("Fecha;Hora;Consumo_kWh", "2024/03/25;{j:02}:00;{p}", comma=True),
    "hours from 0": make_series("date,hour,kwh", "{t:%Y-%m-%d},{i},{p}"),
    "date in parts": make_series("Year,Month,Day,Hour,Load (kW)", "2024,3,25,{i},{p}"),
    "digits": make_series("Date,Time,kW", "{t:%Y%m%d},{t:%H%M},{p}"),
    "dotted clock": make_series("Päivä;Aika;Kulutus (kWh)", "{t:%d.%m.%Y};{t:%H.%M};{p}", comma=True),
    "clock range": make_series("Date,Interval,Usage (kWh)", "{t:%Y-%m-%d},{t:%H:%M} - {e:%H:%M},{p}"),
    "time range": make_series("MTU (UTC),Load [kW]", "{t:%d.%m.%Y %H:%M} - {e:%d.%m.%Y %H:%M},{p}"),
    "ends at 59": make_series("time,kwh", "{last:%Y-%m-%d %H:%M},{p}"),
    "whole day by ends": make_series("Zeitstempel;Wirkleistung [kW]", "{e:%d.%m.%Y %H:%M};{p}", comma=True),
    "hour ending": make_series("Hour Ending,kW", END + ",{p}"),
    "local and utc": make_series("Local,UTC,kW", "{ahead:%Y-%m-%d %H:%M}," + UTC_TIME + ",{p}"),
    "offset in header": make_series("Time (UTC+1),kW", "{ahead:%Y-%m-%d %H:%M},{p}"),
    "zone in header": make_series("Time (Europe/Berlin),kW", "{ahead:%Y-%m-%d %H:%M},{p}"),
    "zone in preamble": make_series("Zeitzone;MEZ/MESZ\nZeit;kW", "{ahead:%d.%m.%Y %H:%M};{p}", comma=True),
    "zone of the report's own time": make_series("Created (local time) 2024-04-01 10:00 CEST\ntime,kW", TIME + ",{p}"),
    "zone after each time": make_series("time,kW", "{ahead:%Y-%m-%d %H:%M} (CET),{p}"),
    "zone of the start only": make_series("From (CET),To,kWh", "{ahead:%Y-%m-%d %H:%M},{ahead_end:%Y-%m-%d %H:%M},{p}"),
    "day ends at 00:00": make_series("Date,Time,kW", "{t:%Y-%m-%d},{e:%H:%M},{p}"),
    "numbered hour ending": make_series("Date,Hour Ending,kWh", "{t:%Y-%m-%d},{j},{p}"),
    "import with other words": make_series("time,Verbrauch (kWh),Vom Versorger bezogen (kWh)", TIME + ",{volts},{p}"),
    "offset column": make_series("time,zone,kW", "{ahead:%Y-%m-%d %H:%M},+01:00,{p}"),
    "stored later": make_series("id,measured,stored,kW", "{j}," + TIME + ",{late:%Y-%m-%d %H:%M:%S},{p}"),
    "unix": make_series("zzz,kW", "{unix},{p}"),
    "start and seconds": make_series("start,duration,value (Wh)", "{unix},3600,{P}"),
    "units in cells": make_series("Time,wallbox", TIME + ",{P} W"),
    "unit in preamble": make_series("Meter,12\nUnit,Wh\n\nTime,Value", TIME + ",{P}"),
    "unit in title": make_series("Charging power in W\nTime,Value", TIME + ",{P}"),
    "rating in title": make_series("Charger 22 W-type, 50 kWh\nTime,Power", TIME + ",{p}"),
    "unit column": make_series("time,power,unit", TIME + ",{P},W"),
    "phases": make_series("time,L1 (W),L2 (W),L3 (W),Voltage (V)", TIME + ",{H},{H},0,{volts}"),
    "lettered phases": make_series(
        "time,Energy Wh (A),Energy Wh (B),Energy Wh (C),Current (A)", TIME + ",{H},0,{H},{volts}"
    ),
    "status W": make_series("Zeit;Wert;Status", TIME + ";{p};W", comma=True),
    "code W beside a unit": make_series("Zeit;Wert (kW);Kennung", TIME + ";{p};W", comma=True),
    "code W below a unit": make_series("Einheit;kW\n\nZeit;Wert;Kennung", TIME + ";{p};W", comma=True),
    "unknown unit header": make_series("time,power,Birim", TIME + ",{P},W"),
    "phases and total": make_series("time,Power L1 (W),Power L2 (W),Power total (W)", TIME + ",{H},{H},{P}"),
    "stations and total": make_series("time,North,South,Total", TIME + ",{h},{h},{p}"),
    "chargers and total": make_series("time,Charger 1 (kW),Charger 2 (kW),Total (kW)", TIME + ",{h},{h},{p}"),
    "limit": make_series("time,Limit (kW),Max power (kW),Power (kW),SoC (%)", TIME + ",50,30,{p},{i}"),
    "power and register": make_series("time,Energy (kWh),Power (kW),Current (A)", TIME + ",{r},{p},{volts}"),
    "bare power and register": make_series("time,power,energy", TIME + ",{P},{r}", 25),
    "energy and total": make_series("time,Total energy (kWh),Energy (kWh)", TIME + ",{r},{p}"),
    "total that is none": make_series("time,Total energy (kWh)", TIME + ",{p}"),
    "register from zero": make_series("time,Zähler [Wh]", TIME + ",{D}", 25),
    "given out": make_series("time,Energy out (kWh)", TIME + ",{p}"),
    "session counter": make_series("time,Current session energy (kWh)", TIME + ",{d}", 25),
    "serial numbers": make_series(
        "Tunnus;Tyyppi;Alkuaika;Määrä", "643000000000000000;kWh;" + UTC_TIME + ";{p}", comma=True
    ),
    "row numbers": make_series("Nr,time,Depot", "{j}," + TIME + ",{p}"),
    "charger's log": make_series("time,Power (kW),Charging time,Session energy (kWh)", TIME + ",{p},{i}:00:00,{d}"),
    "unknown station header": make_series("time,Kituo,kW", TIME + ",a,{h}\n" + TIME + ",b,{h}"),
    "connectors": make_series("time,charger,connector,kW", TIME + ",a,1,{h}\n" + TIME + ",a,2,{h}"),
    "station named as a label": make_series("time,site,kW", TIME + ",Export Dock,{h}\n" + TIME + ",Energy Centre,{h}"),
    "entities": make_series(
        "entity_id,state,last_changed",
        f"sensor.box_power,{{p}},{UTC_TIME}\nsensor.box_energy,{{r}},{UTC_TIME}\nsensor.box_voltage,{{volts}},{UTC_TIME}\nswitch.box,on,{UTC_TIME}",
    ),
    "measurands": make_series(
        "charge_box_id,value_timestamp,value,measurand,unit",
        f"A,{UTC_TIME},{{P}},Power.Active.Import,W\nA,{UTC_TIME},{{R}},Energy.Active.Import.Register,Wh\nA,{UTC_TIME},16,Current.Import,A",
    ),
    "day by starts": make_day_header("Date,", "{:02}:00".format) + f"25/03/2024,{DAY_VALUES}\n",
    "day by numbers": make_day_header("Meter ID,Date,Total,", lambda hour: f"H{hour + 1}")
    + f"7,2024-03-25,99,{DAY_VALUES}\n",
    "day by ranges": make_day_header("Day,", lambda hour: f"{hour:02}:00-{hour + 1:02}:00")
    + f"2024-03-25,{DAY_VALUES}\n",
    "json map": json.dumps({"unit": "kWh", "data": {f"2024-03-25T{h:02}:00Z": kw for h, kw in enumerate(IMPORT_KW)}}),
    "json pairs": json.dumps([[DAY.timestamp() * 1000 + 3.6e6 * hour, kw] for hour, kw in enumerate(IMPORT_KW)]),
}
BIDIRECTIONAL_SERIES = {
    "signed": make_series("time,kw", TIME + ",{n}"),
    "german": make_series("Zeit;Bezug [kWh];Einspeisung [kWh]", TIME + ";{p};{x}", comma=True),
    "negative export": make_series("time,From grid (W),To grid (W)", TIME + ",{P},-{X}"),
    "delivered": make_series("time,Delivered (kWh),Received (kWh)", TIME + ",{p},{x}"),
    "in and out": make_series("time,Energy in (kWh),Energy out (kWh)", TIME + ",{p},{x}"),
    "unknown tariff": make_series("time,Import day (kWh),Import usiku (kWh),Export day (kWh)", TIME + ",{h},{h},{x}"),
    "obis": make_series("time,1.8.0 (kWh),2.8.0 (kWh)", TIME + ",{r},{q}", 25),
    "tariffs": make_series(
        "time,Import T1 kWh,Import T2 kWh,Export T1 kWh,Export T2 kWh", TIME + ",{r},77.5,{q},3.25", 25
    ),
    "signs": make_series("time,A+ (kWh),A- (kWh),R+ (kvarh)", TIME + ",{p},{x},{h}"),
    "solar portal": make_series(
        "time,Produced (Wh),Consumed (Wh),Exported (Wh),Imported (Wh)", TIME + ",{H},{H},{X},{P}"
    ),
    "grid consumption": make_series(
        "time,Grid consumption (kWh),Return to grid (kWh),PV yield (kWh)", TIME + ",{p},{x},{h}"
    ),
    "export with other words": make_series("time,Verbruik (kWh),Teruglevering aan het net (kWh)", TIME + ",{p},{x}"),
    "battery": make_series("time,Import (kWh),Export (kWh),Battery discharge (kWh)", TIME + ",{p},{x},{h}"),
    "plain export": make_series(
        "time,Usage (kWh),Drawn from the grid (kWh),Fed into the grid (kWh)", TIME + ",{volts},{p},{x}"
    ),
    "named production": make_series("time,Consumption (kWh),PV production (kWh)", TIME + ",{p},{x}"),
    "named import and export": make_series(
        "time,Usage (kWh),Utility import (kWh),Solar export (kWh)", TIME + ",{volts},{p},{x}"
    ),
    "a list for each": json.dumps(
        {
            "unit": "kWh",
            "meters": [
                {"type": name, "values": [{"date": f"2024-03-25 {h:02}:00", "value": v} for h, v in enumerate(values)]}
                for name, values in (("Purchased", IMPORT_KW), ("FeedIn", EXPORT_KW))
            ],
        }
    ),
    "net beside both": make_series("time,Import (kW),Export (kW),Net (kW)", TIME + ",{p},{x},{n}"),
    "groups above": make_series(",Import,Export\ntime,Energy (kWh),Energy (kWh)", TIME + ",{p},{x}"),
    "rows": make_series("time,direction,kWh", TIME + ",Levering,{p}\n" + TIME + ",Teruglevering,{x}"),
    "rows with units": make_series(
        "time,type,value", f"{TIME},Active Import (kW),{{p}}\n{TIME},Active Export (kW),{{x}}"
    ),
    "nested": make_series("", '{{"ts":{unix},"import":{{"wh":{P}}},"export":{{"wh":{X}}}}}').lstrip(),
}


@pytest.mark.parametrize("name", [*IMPORT_SERIES, *BIDIRECTIONAL_SERIES])
def test_time_series_layouts_give_the_same_load(read_text, name):
    expected_kw = IMPORT_KW if name in IMPORT_SERIES else NET_KW
    assert compute_hourly_kw(read_text((IMPORT_SERIES | BIDIRECTIONAL_SERIES)[name])) == pytest.approx(
        index_by_hour(expected_kw), abs=0.01
    )


NEM_DAYS = "".join(f"300,2024032{day},{DAY_VALUES},A,,,20240401000000\n" for day in (5, 6))
NEM_STREAM = f"200,6001,E1,E1,E1,N1,123,kWh,60,\n{NEM_DAYS}900\n"
UNNAMED_DAYS = "".join(f"2024-03-2{day},{DAY_VALUES}\n" for day in (5, 6))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"100,NEM12,202404010000,X,Y\n{NEM_STREAM}", "NEM12"),
        (NEM_STREAM, "NEM12"),
        ("100,NEM13,202404010000,X,Y\n250,6001,11,1,11,,,E,412,20240101000000,A,,,512,20240301000000\n", "NEM13"),
        (UNNAMED_DAYS, "each column's clock time"),
    ],
    ids=["NEM12", "NEM12 with no first record", "NEM13", "days with no header"],
)
@pytest.mark.parametrize("columns", [{}, {"time": "#2", "energy": "#3"}])
def test_unsupported_format_has_no_choices(read_text, text, cause, columns):
    with pytest.raises(InputError, match=cause) as error:
        read_text(text, columns=columns)
    assert not isinstance(error.value, AmbiguousError)


def test_choices_are_unique(read_text):
    with pytest.raises(AmbiguousError) as error:
        read_text("".join(f"300,2024032{day},0.4,7.2,11.0,A,20240401000000\n" for day in (5, 6)))
    commands = [tuple(choice.to_arguments()) for choice in error.value.choices]
    assert len(set(commands)) == len(commands) > 1


SESSIONS = [
    (1, 2, 5, 14.4),
    (5, 1, 1, 10.9),
    (8, 3, 4, 33.6),
    (13, 1, 6, 3.7),
    (20, 2, 3, 21.0),
]  # start hour, charging hours, plugged-in hours, kWh


def make_sessions(header, row, comma=False):
    """`row` is a template: s, c and e are the start, the end of charging and the end, k and K the energy.

    p is a plug-in two hours before the start.
    """
    lines = []
    register = 4120.5
    for number, (hour, charging_h, plugged_in_h, kwh) in enumerate(SESSIONS):
        start = DAY + timedelta(hours=hour)
        values = {
            "k": kwh,
            "a": register,
            "b": register + kwh,
            "h": kwh / 2,
            "third": kwh / 3,
            "kw": kwh / plugged_in_h,
        }
        values |= {name.upper(): round(1000 * value) for name, value in values.items()}
        values = {name: str(round(value, 3)).replace(".", "," if comma else ".") for name, value in values.items()}
        times = {"s": start, "c": start + timedelta(hours=charging_h), "e": start + timedelta(hours=plugged_in_h)}
        times["p"] = start - timedelta(hours=2)
        durations = {
            "total": plugged_in_h + 2,
            "ch": charging_h,
            "st": plugged_in_h,
            "idle": plugged_in_h - charging_h,
            "sec": 3600 * plugged_in_h,
        }
        lines.append(row.format(**values, **times, **durations, i=number + 1, unix=int(start.timestamp())))
        register += kwh
    return "\n".join([header, *lines]) + "\n"


START = "{s:%Y-%m-%d %H:%M}"
START_END = f"{START},{END}"
WITHOUT_CHARGING_TIME = {
    "unknown words": make_sessions("Mwisho,Nambari,Mwanzo,Nishati (kWh)", f"{END},{{i}},{START},{{k}}"),
    "polish": make_sessions("Rozpoczęcie;Zakończenie;Koszt;Energia", f"{START};{END};{{third}};{{k}}", comma=True),
    "unknown dates and clocks": make_sessions("a,b,c,d,kWh", "{s:%d.%m.%Y},{s:%H:%M},{e:%d.%m.%Y},{e:%H:%M},{k}"),
    "unknown clocks": make_sessions("Siku,Mwanzo,Mwisho,kWh", "{s:%d.%m.%Y},{s:%H:%M},{e:%H:%M},{k}"),
    "end clock only": make_sessions("Start,End,kWh", START + ",{e:%H:%M},{k}"),
    "french months": make_sessions(
        "Début;Fin;Énergie (kWh)", "{s:%d} mars 2024 {s:%Hh%M};{e:%d} mars 2024 {e:%Hh%M};{k}"
    ),
    "invoice": make_sessions(
        "Invoice date,From,To,Volume (kWh),Price per kWh", f"2024-04-01 08:00,{START_END},{{k}},0.39"
    ),
    "bare watt-hours": make_sessions("start,end,energy", START_END + ",{K}"),
    "unknown registers": make_sessions("x,y,Kwanza,Pili", START_END + ",{A},{B}"),
    "registers in wh": make_sessions(
        "Start,End,Meter start (Wh),Meter end (Wh),Consumption", START_END + ",{A},{B},{k}"
    ),
    "running total": make_sessions("Start,End,Meter (kWh),Charged (kWh)", START_END + ",{b},{k}"),
    "solar share": make_sessions(
        "Start,End,Green energy (kWh),Grid energy (kWh),Energy (kWh)", START_END + ",{h},{h},{k}"
    ),
    "tariffs": make_sessions("Start,End,Peak (kWh),Off-peak (kWh)", START_END + ",{h},{h}"),
    "battery": make_sessions("Start,End,Battery capacity (kWh),Requested kWh,Delivered kWh", START_END + ",77,40,{k}"),
    "fed back": make_sessions("Start,End,Charged (kWh),Discharged (kWh)", START_END + ",{k},0"),
    "grace period": make_sessions("Start,End,Grace period start,kWh", START_END + ",{c:%Y-%m-%d %H:%M},{k}"),
    "idle time": make_sessions("Start,End,Idle time,kWh", START_END + ",{idle}:00:00,{k}"),
    "unknown idle time": make_sessions("Start,End,Kusubiri,kWh", START_END + ",{idle}:00:00,{k}"),
    "unit column": make_sessions("Start,End,Energy,Unit", START_END + ",{K},Wh"),
    "seconds": make_sessions("timestamp,duration,energy_wh", "{unix},{sec},{K}"),
    "spelled": make_sessions("Date,Wakati,kWh", START + ",{st}h 0m,{k}"),
    "date, clock and duration": make_sessions("Date,Time,Duration,kWh", "{s:%Y-%m-%d},{s:%H:%M},{st}:00,{k}"),
    "end and duration": make_sessions("End time,Duration (h),kWh", END + ",{st},{k}"),
    "mean power": make_sessions("Start,End,Average power (kW),Max power (kW)", START_END + ",{kw},22"),
    "wrong total": make_sessions("Start,End,Total cost,Total energy", START_END + ",{third},{k}")
    + "Total,,27.9,83.6\n",
}
WITH_CHARGING_TIME = {
    "charge end": make_sessions("Plugged in,Unplugged,Charge end,kWh", START_END + ",{c:%Y-%m-%d %H:%M},{k}"),
    "dutch": make_sessions("Starttijd,Eindtijd,Laadtijd,Verbruik (kWh)", START_END + ",{ch}:00:00,{k}"),
    "unknown charging time": make_sessions("x,y,z,kWh", START_END + ",{ch}h0m,{k}"),
}


@pytest.mark.parametrize("name", [*WITHOUT_CHARGING_TIME, *WITH_CHARGING_TIME])
def test_session_layouts_give_the_same_load(read_text, name):
    expected_kw = np.zeros(30)
    for hour, charging_h, plugged_in_h, kwh in SESSIONS:
        hours = plugged_in_h if name in WITHOUT_CHARGING_TIME else charging_h
        expected_kw[hour : hour + hours] += kwh / hours
    meter_file = read_text((WITHOUT_CHARGING_TIME | WITH_CHARGING_TIME)[name])
    assert meter_file.kind == "sessions"
    assert compute_hourly_kw(meter_file) == pytest.approx(index_by_hour(expected_kw), abs=0.01)


PLUG_IN = "{p:%Y-%m-%d %H:%M}"
CHARGE_END = "{c:%Y-%m-%d %H:%M}"
BOTH_PERIODS = {
    "four times": make_sessions(
        "Plugged in,Charging started,Charging ended,Unplugged,kWh", f"{PLUG_IN},{START},{CHARGE_END},{END},{{k}}"
    ),
    "no word for charging": make_sessions(
        "Disconnected,Stopped,Started,Connected at,kWh", f"{END},{CHARGE_END},{START},{PLUG_IN},{{k}}"
    ),
    "fully charged": make_sessions(
        "Arrival,Start,Fully charged,Departure,kWh", f"{PLUG_IN},{START},{CHARGE_END},{END},{{k}}"
    ),
    "charging time": make_sessions(
        "Session start,Charge start,Session end,Charging time,kWh", f"{PLUG_IN},{START},{END},{{ch}}:00,{{k}}"
    ),
    "durations": make_sessions(
        "Plugged in,Charge start,Total duration,Charging time,kWh", f"{PLUG_IN},{START},{{total}}:00,{{ch}}:00,{{k}}"
    ),
    "clocks": make_sessions(
        "Date,Plug in,Charge start,Charge end,Plug out,kWh", "{p:%Y-%m-%d,%H:%M},{s:%H:%M},{c:%H:%M},{e:%H:%M},{k}"
    ),
    "planned departure": make_sessions(
        "Arrival,Charge start,Charge end,Planned departure,Departure,kWh",
        f"{PLUG_IN},{START},{CHARGE_END},{{p:%Y-04-%d %H:%M}},{END},{{k}}",
    ),
}


@pytest.mark.parametrize("name", BOTH_PERIODS)
def test_charging_period_and_plug_in_period_are_separate(read_text, name):
    meter_file = read_text(BOTH_PERIODS[name])
    spans = meter_file.stations["site"]
    hours = (np.transpose([spans.start_s, spans.end_s, *meter_file.plug_in_periods["site"]]) - DAY.timestamp()) / 3600
    assert hours.tolist() == [
        [hour, hour + charging, hour - 2, hour + plugged_in] for hour, charging, plugged_in, _ in SESSIONS
    ]


@pytest.mark.parametrize("name", WITH_CHARGING_TIME)
def test_plug_in_period_is_kept_when_charging_starts_at_plug_in(read_text, name):
    hours = (np.transpose(read_text(WITH_CHARGING_TIME[name]).plug_in_periods["site"]) - DAY.timestamp()) / 3600
    assert hours.tolist() == [[hour, hour + plugged_in] for hour, _, plugged_in, _ in SESSIONS]


def test_export_field_that_appears_late_is_not_dropped(read_text):
    records = [{"time": int(DAY.timestamp()) + 3600 * hour, "import_kwh": 1 + hour % 2} for hour in range(1600)]
    records[-1]["export_kwh"] = 50
    with pytest.raises(InputError, match="record 1600 has the field 'export_kwh'"):
        read_text(json.dumps(records))
    records[0]["export_kwh"] = 0
    assert read_text(json.dumps(records)).stations["site"].kwh.sum() == 2400 - 50


def test_session_that_lacks_one_of_two_starts_uses_the_other(read_text):
    text = BOTH_PERIODS["four times"].replace("\n2024-03-25 03:00,", "\n,").replace(",2024-03-25 08:00,", ",,")
    starts_s = read_text(text).stations["site"].start_s
    assert ((starts_s - DAY.timestamp()) / 3600).tolist() == [1, 5, 6, 13, 20]


def test_workbook_with_two_tables_needs_a_series(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    for title, factor in (("North", 1), ("South", 2)):
        worksheet = workbook.create_sheet(title)
        for row in [("time", "kW"), *((f"2024-03-25 {hour:02}:00", factor * kw) for hour, kw in enumerate(IMPORT_KW))]:
            worksheet.append(row)
    workbook.save(path := tmp_path / "meter.xlsx")
    with pytest.raises(AmbiguousError, match="--series North or --series South"):
        read_meter_file(path, ReadOptions("UTC"))
    meter_file = read_meter_file(path, ReadOptions("UTC", series="south"))
    assert compute_hourly_kw(meter_file) == pytest.approx(index_by_hour(2 * np.array(IMPORT_KW)))
    assert meter_file.skipped == {"other lists or sheets: 'Sheet', 'North'": 2}


def test_each_occurrence_of_the_repeated_hour_lasts_one_hour(read_text):
    rows = "".join(f"27.10.2024,{hour:02}:00,{(hour + 1) % 24:02}:00,4\n" for hour in [0, 1, 2, *range(2, 24)])
    assert list(compute_hourly_kw(read_text("Date,From,To,kW\n" + rows, timezone="Europe/Berlin")).values()) == [4] * 25


@pytest.mark.parametrize(
    ("text", "kwh"),
    [
        (make_series("time,value", TIME + ",{r}", 25), sum(IMPORT_KW)),
        (make_series("time,North,South", TIME + ",{r},{r}", 25), 2 * sum(IMPORT_KW)),
        (make_series("time,power", TIME + ",{P}"), sum(IMPORT_KW)),
        (make_series("time,Nguvu", TIME + ",{P}"), sum(IMPORT_KW)),
        (make_series("time,Consumption", TIME + ",{P}"), sum(IMPORT_KW)),
        (make_series("time,Import kWh", TIME + ",84.5"), 0),
        (make_series("time,Power (W),Energy (kWh)", TIME + ",{p},{r}", 25), sum(IMPORT_KW)),
        (make_series("time,station,a,b", TIME + ",A,{p},{volts}"), sum(IMPORT_KW)),
        (make_series("time;Energie", "{t:%H:%M} 01/02/2024;{p}00", comma=True), sum(IMPORT_KW)),
        (
            json.dumps({"hourly": HOURLY_RECORDS, "daily": [{"time": "2024-03-25 00:00", "kwh": 95.8}] * 2}),
            sum(IMPORT_KW),
        ),
        (json.dumps({"north": HOURLY_RECORDS, "south": HOURLY_RECORDS}), 2 * sum(IMPORT_KW)),
        (make_sessions("x,y,Gharama,Nishati", START_END + ",{third},{k}"), 83.6),
        (make_sessions("x,y,z,kWh", START_END + ",{c:%Y-%m-%d %H:%M},{k}"), 83.6),
        (make_sessions("Start,End,Energy (Wh)", START_END + ",{k}"), 83.6),
        (
            make_sessions("Start,End,Meter start (kWh),Meter end (kWh),Energy (kWh)", START_END + ",{a},{b},{third}"),
            83.6,
        ),
    ],
    ids=lambda value: str(value).partition("\n")[0][:60],
)
def test_ambiguous_file_has_a_correct_choice(read_text, text, kwh):
    with pytest.raises(AmbiguousError) as error:
        read_text(text)
    totals = [sum(compute_hourly_kw(read_text(text, **choice.changes)).values()) for choice in error.value.choices]
    assert len(totals) > 1 and pytest.approx(kwh, abs=0.01) in totals


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (make_sessions("Start,End,kWh", "{s:%Y-%m-%d},{e:%Y-%m-%d},{k}"), "no clock times"),
        (make_sessions("Date,Duration (h),kWh", "{s:%Y-%m-%d},{st},{k}"), "no clock times"),
        (make_sessions("Date,kWh", "{s:%Y-%m-%d},{k}"), "need a clock time"),
        (make_sessions("Wakati,kWh", START + ",{k}"), "no end"),
        (
            make_series("time,kW", TIME + ",{p}") + make_series("time,W", "{t:%Y-04-%d %H:%M},{P}"),
            "line 26 starts a table",
        ),
        (make_series("time,Voltage (V)", TIME + ",{volts}"), "no column of power or energy"),
    ],
    ids=lambda value: value[:20],
)
def test_file_that_gives_no_load_is_rejected(read_text, text, reason):
    with pytest.raises(InputError, match=reason):
        read_text(text)


def test_naming_the_time_of_sessions_does_not_make_them_a_series(read_text):
    text = WITHOUT_CHARGING_TIME["unknown words"]
    assert compute_hourly_kw(read_text(text, columns={"time": "Mwanzo"})) == compute_hourly_kw(read_text(text))


def test_empty_site_column_is_not_the_station_column(read_text):
    assert len(read_text(make_sessions("Site,Station,Start,End,kWh", ",S{i}," + START_END + ",{k}")).stations) == 5


def test_table_with_a_column_for_each_station_stays_in_kw_however_large(read_text):
    assert (
        max(compute_hourly_kw(read_text(make_series("time,Water Street,Energy Park 2", TIME + ",{P},{H}"))).values())
        == 33_000
    )


def test_daily_ramp_is_not_a_counter(read_text):
    rows = (f"{DAY + timedelta(hours=hour):%Y-%m-%d %H:%M},7,{hour % 24}\n" for hour in range(96))
    assert sum(compute_hourly_kw(read_text("time,A,B\n" + "".join(rows))).values()) == 96 * 7 + 4 * 276


def test_sessions_that_all_last_two_hours_leave_idle_time(read_text):
    starts = [DAY + timedelta(days=day, hours=hour) for day in range(5) for hour in (8, 10, 15)]
    rows = [f"{start:%Y-%m-%d %H:%M},{start + timedelta(hours=2):%Y-%m-%d %H:%M},14\n" for start in starts]
    load_kw = read_text("start,end,kwh\n" + "".join(rows)).to_load_series("site", 3600).kw
    assert load_kw[:24].tolist() == [7, 7, 7, 7, 0, 0, 0, 7, 7] + [0] * 15


@pytest.mark.parametrize(("year", "reason"), [(2099, "dated in the future"), (2014, "dated far from all the others")])
def test_row_with_a_mistyped_year_is_skipped_and_counted(read_text, year, reason):
    for text, outlier in (
        (IMPORT_SERIES["spaced unit"], f"{year}-03-25 09:00,50"),
        (WITHOUT_CHARGING_TIME["bare watt-hours"], f"{year}-03-25 09:00,{year}-03-25 11:00,9000"),
    ):
        meter_file = read_text(text + outlier)
        assert meter_file.skipped == {reason: 1} and compute_hourly_kw(meter_file) == compute_hourly_kw(read_text(text))


def test_downsampled_archive_has_no_gaps(read_text):
    times = [DAY + timedelta(hours=hour) for hour in range(6)]
    times += [DAY + timedelta(hours=6, minutes=5 * step) for step in range(24)]
    meter_file = read_text("time,kw\n" + "".join(f"{time:%Y-%m-%d %H:%M},4\n" for time in times))
    assert meter_file.to_load_series("site").kw.tolist() == [4] * 96


@pytest.mark.parametrize(
    "name", ["solar-60min", "shenzhen-60min", "palo-alto-8-sites-daily", "shenzhen-247-zones-60min"]
)
def test_real_fleet_values_are_unchanged(real_data, name):
    path = real_data / "fleets" / f"{name}.csv.gz"
    meter_file = read_meter_file(path, ReadOptions())
    written = np.genfromtxt(path, delimiter=",", skip_header=1)[:, 1:]
    read_kw = [load.kw for load in meter_file.to_fleet_series(meter_file.interval_s).values()]
    np.testing.assert_allclose(np.transpose(read_kw), written, rtol=1e-5, atol=1e-4)


PRICES = [80.5, -12.25, 0, 40]
HOURS_S = [4_000_000_000 // 3600 * 3600 + 3600 * hour for hour in range(4)]
HOURS = [datetime.fromtimestamp(time_s, UTC) for time_s in HOURS_S]
PRICE_ROWS = list(zip(HOURS_S, HOURS, PRICES, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "Zeit;Preis (€/MWh)\n"
        + "".join(
            f"{at:%d.%m.%Y %H:%M};{price}\n".replace(".25", ",25").replace(".5", ",5") for _, at, price in PRICE_ROWS
        ),
        "time,wind,price\n" + "".join(f"{at.isoformat()},3,{price}\n" for _, at, price in PRICE_ROWS),
        "time,name,value\n" + "".join(f"{s},wind,3\n{s},price,{price}\n" for s, _, price in PRICE_ROWS),
        "Interval end,ct\n" + "".join(f"{s + 3600},{price}\n" for s, _, price in PRICE_ROWS),
        json.dumps({"unix_seconds": HOURS_S, "price": PRICES, "unit": "EUR / MWh"}),
        json.dumps({"hourly": {"time": [f"{at:%Y-%m-%dT%H:%M}" for at in HOURS], "shortwave_radiation": PRICES}}),
        json.dumps(
            {
                "data": [
                    {"start_timestamp": s * 1000, "end_timestamp": (s + 3600) * 1000, "marketprice": price}
                    for s, _, price in PRICE_ROWS
                ]
            }
        ),
    ],
    ids=range(7),
)
def test_signal_accepts_negative_values_and_future_times(tmp_path, text):
    path = tmp_path / ("price.json" if text[0] == "{" else "price.csv")
    path.write_text(text)
    options = ReadOptions("UTC")
    for source in (path, text.encode()):
        signal = read_signal_file(source, "price", options).signal
        assert (signal.start_s, signal.step_s, signal.values.tolist()) == (HOURS_S[0], 3600, PRICES)


@pytest.mark.parametrize(
    ("text", "reason"),
    [("time,a\n2024-03-25 14:00,1", "--timezone"), (f"t,a,b\n{HOURS_S[0]},1,2\n{HOURS_S[1]},3,4", "value=a")],
)
def test_ambiguous_signal_is_rejected(text, reason):
    with pytest.raises(InputError, match=reason):
        read_signal_file(text.encode(), "price", ReadOptions())


def test_json_field_that_first_appears_late_is_named_in_the_summary(read_text):
    records = [{"time": DAY.timestamp() + 900 * index, "power_kw": index % 7} for index in range(1100)]
    assert not read_text(json.dumps(records)).skipped
    records[1050]["annex_kw"] = 5
    expected = "  skipped 1: fields that the first 1,000 records lack: 'annex_kw'"
    assert expected in read_text(json.dumps(records)).format_summary()
    lines = "\n".join(map(json.dumps, records)).encode()
    assert expected in read_signal_file(lines, "price", ReadOptions()).format_summary()


@pytest.mark.parametrize("open_rows", [{5}, {5, 6}, {5, 9}])
def test_unclosed_quote_is_rejected_and_a_multiline_cell_is_not(read_text, open_rows):
    def format_file(note):
        rows = [
            f"2024-03-25 {hour:02}:00,{kw},{note if hour in open_rows else ''}" for hour, kw in enumerate(IMPORT_KW)
        ]
        return "\n".join(["time,kW,note", *rows])

    with pytest.raises(InputError, match="line 7 opens a quote"):
        read_text(format_file('"open'))
    assert compute_hourly_kw(read_text(format_file('"a, b,\nand c"'))) == pytest.approx(index_by_hour(IMPORT_KW))


@pytest.mark.parametrize("header", ["Energy (MJ)", "energy_gj", "Energy (0.1 kWh)", "Energy (10 Wh)", "Power kW x 10"])
def test_unsupported_unit_is_rejected(read_text, header):
    series = [f"2024-03-25 {hour:02}:00,{kw}" for hour, kw in enumerate(IMPORT_KW)]
    sessions = [f"2024-03-{day} 10:00,2024-03-{day} 12:{day},{day}" for day in (20, 22, 25)]
    for lines in ([f"time,{header}", *series], [f"start,end,{header}", *sessions]):
        with pytest.raises(InputError, match="unit that is not supported"):
            read_text("\n".join(lines))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{utc:%Y-%m-%dT%H:%M:%SZ},{local:%H:%M},London"),
        ("Date,Time,Region,Price", "{utc:%Y-%m-%dT%H:%M:%SZ},{local:%H:%M},London"),
        ("Ajatempel (UTC),Kuupäev,Price", "{unix_s:.0f},{local:%d.%m.%Y %H:%M}"),
    ],
)
@pytest.mark.parametrize("timezone", [None, "Europe/London"])
def test_absolute_time_outranks_a_local_time_beside_it(header, row, timezone):
    times = [datetime(2026, 7, 13, 23, tzinfo=UTC) + timedelta(hours=index) for index in range(48)]
    rows = [row.format(utc=time, local=time + timedelta(hours=1), unix_s=time.timestamp()) for time in times]
    text = "\n".join([header, *(f"{each},{index}.5" for index, each in enumerate(rows))])
    signal = read_signal_file(text.encode(), "price", ReadOptions(timezone)).signal
    assert (signal.start_s, signal.values.tolist()) == (times[0].timestamp(), [index + 0.5 for index in range(48)])


def test_signal_summary_reports_gaps_and_daylight_saving():
    rows = [f"2026-07-13 {hour:02}:00,{hour}.5" for hour in (0, 1, 2, 3, 6, 7)]
    signal_file = read_signal_file("\n".join(["Time (EST),p", *rows]).encode(), "price", ReadOptions("America/Toronto"))
    summary = "".join(signal_file.format_summary())
    assert "2 more in the span have no value" in summary and "EST, read as America/Toronto" in summary
    standard = read_signal_file("\n".join(["Time (EST no DST),p", *rows]).encode(), "price", ReadOptions()).signal
    assert standard.start_s == datetime(2026, 7, 13, 5, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("late_days", [set(), {1}, set(range(1, 60, 2))])
def test_sessions_that_start_at_midnight_are_not_read_as_a_series(read_text, late_days):
    starts = [DAY + timedelta(days=day, hours=day in late_days) for day in range(60)]
    ends = [start + timedelta(minutes=150 + index) for index, start in enumerate(starts)]
    rows = [f"{start:%F %T},{end:%F %T},{10 + start.day}" for start, end in zip(starts, ends, strict=True)]
    text = "\n".join(["Start,End,kWh", *rows])
    if not late_days:
        with pytest.raises(InputError, match="give --column start=HEADER"):
            read_text(text)
    meter_file = read_text(text, columns={} if late_days else {"start": "Start"})
    assert meter_file.kind == "sessions"
    assert meter_file.stations["site"].start_s.tolist() == [start.timestamp() for start in starts]


def test_unnamed_clock_beside_an_end_is_a_duration(read_text):
    rows = [f"2024-03-{day} 1{day % 7}:30:00,2:{day}:00,{day}" for day in (20, 21, 23, 24, 28)]
    spans = read_text("\n".join(["End,xyz,kWh", *rows])).stations["site"]
    assert (spans.end_s[0], spans.end_s[0] - spans.start_s[0]) == (DAY.timestamp() - 103.5 * 3600, 8400)
