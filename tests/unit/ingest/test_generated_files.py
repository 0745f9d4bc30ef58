"""Known loads and signals in random layouts. The result is correct, or the error prints a correct command."""

import csv
import io
import json
import random
import shlex
import sys
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from fedgame_cli.file_reading import load_signal_file
from fedgame_cli.main import app
from fedgame_edge import InputError, Station
from fedgame_edge.ingest.tabular.read_options import ReadOptions

ZONE = ZoneInfo("Europe/Berlin")
ROLES = "time start end power energy register import export station cost number voltage charging"
LANGUAGES = [
    dict(zip(ROLES.split(), words.split("|"), strict=True))
    for words in (
        "Time|Start|End|Power|Energy|Meter reading|Import|Export|Station|Cost|No|Voltage|Charging time",
        "Zeit|Beginn|Ende|Leistung|Verbrauch|Zählerstand|Bezug|Einspeisung|Ladepunkt|Kosten|Nr|Spannung|Ladezeit",
        "Date|Début|Fin|Puissance|Énergie|Index|Soutirage|Injection|Borne|Coût|Numéro|Tension|Durée de charge",
        "Tijd|Van|Tot|Vermogen|Verbruik|Meterstand|Afname|Teruglevering|Laadpaal|Kosten|Nummer|Spanning|Laadtijd",
        "Aika|Alku|Loppu|Teho|Kulutus|Lukema|Osto|Myynti|Latausasema|Hinta|Rivi|Jännite|Latausaika",
        # The reader has no keywords for these two languages, so import and export cannot be distinguished.
        "Wakati|Mwanzo|Mwisho|Nguvu|Nishati|Usomaji|||Kituo|Gharama|Nambari|Umeme|Muda",
        "Ordua|Hasiera|Amaiera|Indarra|Kopurua|Irakurketa|||Gunea|Ordaina|Zenbakia|Tentsioa|Iraupena",
    )
]
TIME_FORMATS = ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S%z", "%d.%m.%Y %H:%M", "%d/%m/%Y %H.%M", "%m/%d/%Y %I:%M %p", "%s"]
SERIES_LAYOUTS = [
    "power",
    "energy",
    "register",
    "both",
    "end-labeled",
    "intervals",
    "bidirectional",
    "bidirectional in rows",
]
SESSION_LAYOUTS = ["energy", "registers", "both"]


class MeterFileWriter:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.words = rng.choice(LANGUAGES)
        self.time_format = rng.choice(TIME_FORMATS)
        self.separator = rng.choice(",;\t")
        self.uses_decimal_comma = self.separator != "," and rng.random() < 0.7
        self.start = datetime(2024, rng.choice([1, 2, 6, 11]), rng.randint(1, 20), rng.randint(2, 9), tzinfo=ZONE)
        self.uses_kilo = rng.random() < 0.6
        self.unit_style = rng.choice(["{} ({})", "{} [{}]", "{}_{}", "{} in {}", "{}"])
        self.columns = []
        self.kwh = np.zeros(24 * 30)  # the expected energy of each hour from the start

    def add_time_column(self, role, minutes):
        times = [self.start + timedelta(minutes=each) for each in minutes]
        if self.time_format == "%s":
            cells = [f"{time.timestamp():.0f}" for time in times]
        else:
            cells = [time.strftime(self.time_format) for time in times]
        self.columns.append((self.words[role], cells))

    def add_number_column(self, header, values, digits=2):
        cells = [f"{value:.{digits}f}" for value in values]
        self.columns.append((header, [cell.replace(".", ",") for cell in cells] if self.uses_decimal_comma else cells))

    def add_load_column(self, name, unit, values):
        header = self.unit_style.format(name, f"k{unit}" if self.uses_kilo else unit)
        self.add_number_column(
            header, np.multiply(values, 1 if self.uses_kilo else 1000), self.rng.choice([2, 3]) * self.uses_kilo
        )

    def add_unrelated_columns(self, count):
        rng = self.rng
        if rng.random() < 0.5:
            self.add_number_column(self.words["number"], range(101, 101 + count), 0)
        if rng.random() < 0.5:
            self.add_number_column(self.words["cost"], [rng.uniform(1, 30) for _ in range(count)])
        if rng.random() < 0.5:
            self.add_number_column(f"{self.words['voltage']} (V)", [rng.uniform(225, 235) for _ in range(count)], 1)
        if rng.random() < 0.3:
            self.columns.append(("Note", [rng.choice(["ok", "", "checked"]) for _ in range(count)]))

    def generate_series(self):
        rng, words = self.rng, self.words
        layout = rng.choice(SERIES_LAYOUTS[: None if words["import"] else -2])
        if not words["import"] and layout in ("power", "energy", "end-labeled") and self.unit_style == "{}":
            self.unit_style = "{} ({})"  # with neither a unit nor a known word, a column is by rule a station in kW
        step = rng.choice([15, 30, 60])
        count = rng.randint(20, 40) * 60 // step
        kwh = np.round([rng.choice([0, rng.uniform(3, 22)]) * step / 60 for _ in range(count)], 2)
        export_kwh = np.round([0 if each else rng.uniform(0, 4) * step / 60 for each in kwh], 2) * layout.startswith(
            "bidirectional"
        )
        np.add.at(self.kwh, np.arange(count) * step // 60, kwh - export_kwh)
        minutes = [step * row for row in range(count)]
        if layout in ("register", "both"):
            minutes.append(step * count)
            self.add_load_column(words["register"], "Wh", rng.randint(0, 9000) + np.cumsum([0, *kwh]))
        if layout in ("power", "both"):
            self.add_load_column(words["power"], "W", [*(kwh * 60 / step), 0][: len(minutes)])
        if layout in ("energy", "end-labeled", "intervals"):
            self.add_load_column(words["energy"], "Wh", kwh)
        if layout == "bidirectional":
            self.add_load_column(words["import"], "Wh", kwh)
            self.add_load_column(words["export"], "Wh", export_kwh)
        if layout == "bidirectional in rows":
            minutes = np.repeat(minutes, 2).tolist()
            self.columns.append(("Type", [words["import"], words["export"]] * count))
            self.add_load_column(words["energy"], "Wh", np.stack([kwh, export_kwh], axis=1).ravel())
        if layout == "intervals" or (layout == "end-labeled" and words["import"]):
            self.add_time_column("end", [each + step for each in minutes])
        if layout != "end-labeled" or not words["import"]:
            self.add_time_column("start" if layout == "intervals" else "time", minutes)
        self.add_unrelated_columns(len(minutes))

    def generate_sessions(self):
        rng, words = self.rng, self.words
        count = rng.randint(6, 30)
        starts = np.cumsum([rng.randint(20, 900) for _ in range(count)]).tolist()
        plugged_in_min = [rng.randint(40, 600) for _ in starts]
        charging_min = plugged_in_min
        if rng.random() < 0.4:
            charging_min = [rng.randint(30, limit_min) for limit_min in plugged_in_min]
            self.columns.append(
                (words["charging"], [f"{duration_min // 60}h{duration_min % 60}m" for duration_min in charging_min])
            )
        kwh = np.round([rng.uniform(9, 11) * duration_min / 60 for duration_min in charging_min], 2)
        for start, duration_min, energy in zip(starts, charging_min, kwh, strict=True):
            np.add.at(self.kwh, np.arange(start, start + duration_min) // 60, energy / duration_min)
        self.add_time_column("start", starts)
        self.add_time_column("end", np.add(starts, plugged_in_min).tolist())
        layout = rng.choice(SESSION_LAYOUTS)
        if layout != "registers":
            self.add_load_column(words["energy"], "Wh", kwh)
        if layout != "energy":
            register = rng.randint(200, 9000) + np.cumsum([0, *kwh])
            self.add_load_column(f"{words['register']} {words['start']}", "Wh", register[:-1])
            self.add_load_column(f"{words['register']} {words['end']}", "Wh", register[1:])
        self.columns.append((words["station"], [rng.choice(["A", "B's & C"]) for _ in starts]))
        self.add_unrelated_columns(count)

    def write(self, path):
        rng = self.rng
        rng.choice([self.generate_series, self.generate_sessions])()
        rng.shuffle(self.columns)
        headers, cells = zip(*self.columns, strict=True)
        rows = list(zip(*cells, strict=True))[:: rng.choice([1, 1, -1])]
        text = io.StringIO()
        csv.writer(text, delimiter=self.separator).writerows([["Report"]] * rng.randint(0, 1) + [headers, *rows])
        path.write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"])))
        return self

    def is_correct(self, output):
        kwh = np.zeros(len(self.kwh))
        for time, _, kw in list(csv.reader(io.StringIO(output)))[1:]:
            hour = (datetime.fromisoformat(time) - self.start) // timedelta(hours=1)
            if not 0 <= hour < len(kwh):
                return False
            kwh[hour] += float(kw)
        return np.allclose(kwh, self.kwh, atol=0.05)


@pytest.fixture(scope="module")
def command():
    from typer.main import get_command

    return get_command(app)


@pytest.fixture
def run_cli(command, monkeypatch, capsys):
    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedgame-edge", *map(str, arguments)])
        command.main(sys.argv[1:], standalone_mode=False)
        return capsys.readouterr()

    return run_cli


def parse_commands(error):
    return [shlex.split(line)[1:] for line in str(error).splitlines() if line.startswith("  fedgame-edge ")]


def check_meter_file(seed, path, run_cli):
    """Return whether the file was read without further options."""
    writer = MeterFileWriter(seed).write(path)
    try:
        output = run_cli("convert", path, "--timezone", ZONE.key, "--interval", "60min").out
    except InputError as error:
        assert any([writer.is_correct(run_cli(*each).out) for each in parse_commands(error)]), f"seed {seed}: {error}"  # noqa: C419
        return False
    assert writer.is_correct(output), f"seed {seed}"
    return True


def test_random_meter_file_is_correct_or_has_a_correct_command(tmp_path, run_cli):
    results = [check_meter_file(seed, tmp_path / "it's a $file.csv", run_cli) for seed in range(150)]
    assert 0.7 < np.mean(results) < 1


class SignalFileWriter:
    """Writes prices for three days around a DST transition, in a zone that differs from the site's."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.zone = ZoneInfo(rng.choice(["Europe/Berlin", "Europe/Helsinki", "America/New_York"]))
        changes = [(3, 7), (10, 31)] if self.zone.key.startswith("America") else [(3, 28), (10, 24)]
        first = datetime(2026, *rng.choice(changes), tzinfo=self.zone)
        self.step_s = rng.choice([1800, 3600])
        self.starts_s = range(int(first.timestamp()), int((first + timedelta(days=3)).timestamp()), self.step_s)
        self.names = rng.sample(["NO1", "BZN|DE-LU", "it's $5"], rng.choice([1, 1, 2, 3]))
        self.prices = {name: [round(rng.uniform(-20, 300), 2) for _ in self.starts_s] for name in self.names}
        self.zone_source = rng.choice(["option", "header", "metadata", "fixed offset", "suffix", "offset"])
        self.edges = rng.choice([["time"], ["end"], ["start", "end"]])
        self.site_zone = self.zone.key if self.zone_source == "option" else "Asia/Tokyo"
        self.metadata = {"timezone": self.zone.key} if self.zone_source in ("metadata", "fixed offset") else {}
        if self.zone_source == "fixed offset":
            self.zone = timezone(first.utcoffset())
            self.metadata["utc_offset_seconds"] = int(first.utcoffset().total_seconds())

    def make_times(self):
        """Return the time fields of each row."""
        time_format = self.rng.choice(["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M:%S"])
        time_format += {"suffix": self.rng.choice([" %Z", " (%Z)"]), "offset": "%z"}.get(self.zone_source, "")
        suffix = ""
        if self.zone_source == "header":
            names = [datetime(2026, month, 1, tzinfo=self.zone).tzname() for month in (1, 7)]
            suffix = f" ({self.rng.choice([self.zone.key, '/'.join(names)])})"
        return [
            {
                edge + suffix: datetime.fromtimestamp(start_s + self.step_s * (edge == "end"), self.zone).strftime(
                    time_format
                )
                for edge in self.edges
            }
            for start_s in self.starts_s
        ]

    def make_json(self, times):
        layout = self.rng.choice(["keys", "days", "objects", "arrays"])
        lists = {
            name: [each | {"price": price} for each, price in zip(times, prices, strict=True)]
            for name, prices in self.prices.items()
        }
        data = {
            "keys": lists,
            "days": {name: {"today": rows[:10], "tomorrow": rows[10:]} for name, rows in lists.items()},
            "objects": [{"area": name, "values": rows} for name, rows in lists.items()],
            "arrays": {key: [each[key] for each in times] for key in times[0]} | self.prices,
        }[layout]
        return json.dumps({"meta": self.metadata, "result": {"data": data}})

    def make_csv(self, times):
        rng = self.rng
        order = list(range(len(times)))[:: rng.choice([1, -1])]
        if rng.random() < 0.5:
            rows = [times[index] | {name: self.prices[name][index] for name in self.names} for index in order]
        else:
            rows = [
                times[index] | {"Area": name, "EUR/MWh": self.prices[name][index]}
                for index in order
                for name in self.names
            ]
            rows = sorted(rows, key=lambda row: row["Area"]) if rng.random() < 0.5 else rows
        text = io.StringIO()
        table = [*self.metadata.items(), rows[0].keys(), *(row.values() for row in rows)]
        csv.writer(text, delimiter=rng.choice(",;")).writerows(table)
        return text.getvalue()

    def write(self, directory):
        is_json = self.rng.random() < 0.5
        path = directory / ("prices.json" if is_json else "prices.csv")
        path.write_text((self.make_json if is_json else self.make_csv)(self.make_times()))
        return path

    def find_series(self, output):
        """Return the name of the series whose hourly means were exported, or None."""
        rows = list(csv.reader(io.StringIO(output)))[1:]
        times_s = [datetime.fromisoformat(row[0]).timestamp() for row in rows]
        values = [float(row[-1]) for row in rows]
        hourly = {name: np.reshape(prices, (-1, 3600 // self.step_s)).mean(1) for name, prices in self.prices.items()}
        matches = (name for name, means in hourly.items() if values == pytest.approx(means, abs=0.001))
        return next(matches, None) if times_s == list(self.starts_s[:: 3600 // self.step_s]) else None


def check_signal_file(seed, directory, run_cli):
    """Return whether the file was read without further options."""
    writer = SignalFileWriter(seed)
    arguments = ["signal", "spot", writer.write(directory), "--timezone", writer.site_zone, "--dry-run", "--export"]
    try:
        output = run_cli(*arguments, "--state", directory / "state").out
    except InputError as error:
        found = [writer.find_series(run_cli(*command).out) for command in parse_commands(error)]
        assert len(writer.names) > 1 and sorted(found, key=str) == sorted(writer.names), f"seed {seed}: {error}"
        return False
    assert [writer.find_series(output)] == writer.names, f"seed {seed}"
    return True


def test_random_signal_file_is_correct_or_has_a_command_for_each_series(tmp_path, run_cli):
    results = [check_signal_file(seed, tmp_path, run_cli) for seed in range(50)]
    assert 0.3 < np.mean(results) < 0.7


def test_command_without_signal_options_prints_an_export_for_each_series(tmp_path, run_cli, monkeypatch):
    path = tmp_path / "prices.csv"
    path.write_text("time,north,south\n2026-11-17 10:00,1.5,7.5\n2026-11-17 11:00,2.5,8.5\n")
    monkeypatch.setenv("FEDGAME_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "argv", ["fedgame-edge", "simulate", "fleet.csv", "--signal", f"price={path}"])
    with pytest.raises(InputError, match="Save what the right command prints") as error:
        load_signal_file(path, "price", ReadOptions("UTC"))
    assert [run_cli(*each).out.splitlines()[1] for each in parse_commands(error.value)] == [
        "2026-11-17T10:00:00+00:00,1.5",
        "2026-11-17T10:00:00+00:00,7.5",
    ]


def test_each_command_that_import_prints_runs(tmp_path, run_cli):
    path = tmp_path / "my meter; 1.csv"
    path.write_text("time;a b;-c\n01/02/2024 10:00;1,250;2,000\n01/02/2024 11:00;3,500;1,000\n")
    with pytest.raises(InputError) as error:
        run_cli("import", "--timezone", "UTC", "--state", tmp_path / "state", "--", path)
    reports = {run_cli(*each).out.partition(" to ")[0] for each in parse_commands(error.value)}
    assert reports == {
        f"Imported {kwh} kWh, from 2024-{day} 10:00" for kwh in (8, "7,750") for day in ("01-02", "02-01")
    }


def test_dry_run_prints_the_summary_and_stores_nothing(tmp_path, run_cli):
    path = tmp_path / "meter.csv"
    path.write_text(
        "time,Import (W),Export (W)\n2024-03-25 10:00,7000,0\n2024-03-25 11:00,0,2000\n1999-01-01 00:00,1,1\n"
    )
    result = run_cli("import", path, "--timezone", "Europe/Oslo", "--dry-run", "--state", tmp_path / "state")
    assert result.out == "" and not (tmp_path / "state").exists()
    for expected in (
        "'Import (W)' is power in W; 'Export (W)' is power in W, fed back",
        "stations  1: 'site'",
        "2024-03-25 10:00 to 2024-03-25 12:00 (Europe/Oslo)",
        "5.0 kWh net, after 2.0 kWh fed back",
        "peak      7.0 kW",
        "skipped 1: no usable time",
    ):
        assert expected in result.err
    assert run_cli("convert", path).out.splitlines()[1:] == [
        "2024-03-25T10:00:00,site,7.000",
        "2024-03-25T11:00:00,site,-2.000",
    ]
    run_cli("import", path, "--timezone", "UTC", "--state", tmp_path / "state")
    start = datetime(2024, 3, 25, 10, tzinfo=ZoneInfo("UTC"))
    assert Station(tmp_path / "state").load_kw(start, start + timedelta(hours=2), 60) == pytest.approx([7, -2])
