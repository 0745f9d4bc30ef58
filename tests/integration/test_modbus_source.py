"""Modbus meters, as pymodbus serves them: over TCP, as RTU over TCP, and as RTU on a pair of pseudo-terminals."""

import asyncio
import os
import select
import struct
import threading
import time
import tty
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest
from pymodbus import FramerType
from pymodbus.server import ModbusSerialServer, ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from fedgame_coordinator.simulation.demo import find_free_ports
from fedgame_edge import InputError, LinkError
from fedgame_edge.ingest.sources.modbus import RegisterPoint, decode_words
from fedgame_edge.ingest.sources.source import create_source
from fedgame_edge.timeseries.meters.readings import ReadingKind
from tests.support.fake_recorder import run_source
from tests.support.live_fleet import wait_until

POWER, REGISTER, EXPORT = ReadingKind.POWER_KW, ReadingKind.REGISTER_KWH, ReadingKind.EXPORT_REGISTER_KWH


def pack_words(struct_format, *values):
    data = struct.pack(">" + struct_format, *values)
    return list(struct.unpack(f">{len(data) // 2}H", data))


def build_sunspec_map(model, length, points):
    block = [0] * length
    for offset, values in points.items():
        block[offset : offset + len(values)] = values
    return [*pack_words("4s", b"SunS"), 1, 65, *[0] * 65, model, length, *block, 0xFFFF, 0]


# Each meter exports 7.4 kW. Its registers show an import of 1,234.5 kWh and an export of 60 kWh.
METERS = {
    1: {52: pack_words("f", -7400), 54: pack_words("I", 123_456)[::-1], 72: pack_words("ff", 1234.5, 60)},
    2: {20_480: pack_words("QQ", 123_450, 6000), 23_316: pack_words("i", -740_000)},
    3: {3059: pack_words("f", -7.4), 3203: pack_words("qq", 1_234_500, 60_000)},
    4: {40: pack_words("i", -74_000)[::-1]},
    5: {
        40_000: build_sunspec_map(
            203, 105, {36: pack_words("I", 6000), 44: pack_words("I", 123_450), 52: pack_words("h", 1)}
        )
    },
    6: {50_000: build_sunspec_map(213, 124, {58: pack_words("f", 60_000), 66: pack_words("f", 1_234_500)})},
    7: {20_480: pack_words("QQ", 123_450, 2**64 - 1), 23_316: pack_words("i", 2**31 - 1)},
    8: {0: pack_words("hh", 74, 2), 500: pack_words("h", -1), 40_000: build_sunspec_map(103, 50, {})},
}
BOTH_REGISTERS = {(REGISTER, 1234.5), (EXPORT, 60)}


def build_devices():
    return [
        SimDevice(
            number, [SimData(address, values=values, datatype=DataType.REGISTERS) for address, values in blocks.items()]
        )
        for number, blocks in METERS.items()
    ]


@contextmanager
def open_null_modem():
    """Yield the paths of two connected pseudo-terminals."""
    (first, first_terminal), (second, second_terminal) = os.openpty(), os.openpty()
    tty.setraw(first_terminal)
    tty.setraw(second_terminal)
    stop = threading.Event()

    def forward_bytes():
        while not stop.is_set():
            for ready in select.select([first, second], [], [], 0.1)[0]:
                os.write(second if ready == first else first, os.read(ready, 4096))

    thread = threading.Thread(target=forward_bytes, daemon=True)
    thread.start()
    yield os.ttyname(first_terminal), os.ttyname(second_terminal)
    stop.set()
    thread.join()
    for descriptor in (first, first_terminal, second, second_terminal):
        os.close(descriptor)


@pytest.fixture(scope="module")
def modbus_servers():
    tcp_port, rtu_port = find_free_ports(2)
    requests = []  # the arrival time and the device of each
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def record_request(is_sending, pdu):
        if not is_sending:
            requests.append((time.monotonic(), pdu.dev_id))
        return pdu

    async def start_servers(terminal):
        servers = [
            ModbusTcpServer(build_devices(), address=("127.0.0.1", tcp_port), trace_pdu=record_request),
            ModbusTcpServer(
                build_devices(), address=("127.0.0.1", rtu_port), framer=FramerType.RTU, trace_pdu=record_request
            ),
            ModbusSerialServer(build_devices(), port=terminal, baudrate=9600, trace_pdu=record_request),
        ]
        for server in servers:
            await server.serve_forever(background=True)
        return servers

    with open_null_modem() as (server_port, client_port):
        servers = asyncio.run_coroutine_threadsafe(start_servers(server_port), loop).result(30)
        yield SimpleNamespace(
            tcp=f"modbus://127.0.0.1:{tcp_port}?",
            requests=requests,
            rtu=f"modbus://127.0.0.1:{rtu_port}?framing=rtu&",
            serial=f"modbus://{client_port}?baud=9600&",
        )
        for server in servers:
            asyncio.run_coroutine_threadsafe(server.shutdown(), loop).result(30)


def wait_for_values(recorder, count):
    wait_until(lambda: len(recorder.readings) >= count)
    return {(kind, value) for _, kind, value in recorder.list_values()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("register=52&type=float32&unit=W&table=input", {(POWER, -7.4)}),
        ("register=0x36&type=uint32&words=little&unit=kWh&scale=0.01", {(REGISTER, 1234.56)}),
        ("device=8&register=0&scale_register=1&type=int16&unit=W", {(POWER, 7.4)}),
        ("device=8&register=0&scale_register=500&type=int16&unit=kW", {(POWER, 7.4)}),
        ("device=8&register=500&type=int16&unit=kW", {(POWER, -1)}),
        ("model=sdm630", {(POWER, -7.4), *BOTH_REGISTERS}),
        ("model=sdm630&scale=-1", {(POWER, 7.4), (EXPORT, 1234.5), (REGISTER, 60)}),
        ("device=2&model=ABB-B23", {(POWER, -7.4), *BOTH_REGISTERS}),
        ("device=3&model=iem3000", {(POWER, -7.4), *BOTH_REGISTERS}),
        ("device=4&model=em24", {(POWER, -7.4)}),
        ("device=5&model=sunspec", BOTH_REGISTERS),
        ("device=6&model=sunspec", BOTH_REGISTERS),
    ],
)
def test_meter_gives_expected_readings(modbus_servers, options, expected):
    with run_source(f"{modbus_servers.tcp}pause=0&{options}") as recorder:
        assert wait_for_values(recorder, len(expected)) == expected
    assert recorder.problems == []


def test_register_keeps_its_legacy_name(modbus_servers):
    with run_source(modbus_servers.tcp + "register=0x34&type=float32&unit=W") as recorder:
        wait_until(recorder.list_values)
    assert recorder.legacy_names == {f"{modbus_servers.tcp[:-1]} 1 52"}


@pytest.mark.parametrize("transport", ["tcp", "rtu", "serial"])
def test_two_meters_share_a_bus_with_pauses_between_requests(modbus_servers, transport):
    modbus_servers.requests.clear()
    url = getattr(modbus_servers, transport) + "every=0.1&"
    with run_source(url + "model=sdm630") as first, run_source(url + "device=5&model=sunspec") as second:
        assert wait_for_values(first, 6) == {(POWER, -7.4), *BOTH_REGISTERS}
        assert wait_for_values(second, 4) == BOTH_REGISTERS
    for (earlier_s, earlier_device), (later_s, later_device) in pairwise(modbus_servers.requests):
        assert later_s - earlier_s >= (0.1 if earlier_device == later_device else 0.2)
    assert {device for _, device in modbus_servers.requests} == {1, 5}


def test_value_marked_invalid_is_skipped_with_a_warning(modbus_servers):
    with run_source(modbus_servers.tcp + "device=7&model=abb-b23") as recorder:
        wait_until(recorder.list_values)
    assert wait_for_values(recorder, 1) == {(REGISTER, 1234.5)}
    assert set(recorder.problems) == {"readings are being skipped: the meter marks register 23316 as not available"}


@pytest.mark.parametrize(
    ("number_type", "high_first"),
    [
        ("int16", [0x7FFF]),
        ("int16", [0x8000]),
        ("uint16", [0xFFFF]),
        ("int32", [0x7FFF, 0x1234]),
        ("int32", [0x8000, 0]),
        ("uint32", [0x7FFF, 0xFFFF]),
        ("int64", [0x7FFF, 0xFFFF, 0xFFFF, 0xFFFF]),
        ("float32", [0x7FC0, 0]),
        ("float32", [0x7F80, 1]),
    ],
)
def test_invalid_markers_are_detected_in_either_word_order(number_type, high_first):
    for low_word_first, order in ((False, 1), (True, -1)):
        with pytest.raises(InputError, match="not available"):
            decode_words(RegisterPoint(0, number_type, "w", low_word_first=low_word_first), high_first[::order])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("register=900&type=int16&unit=W", "no register 900"),
        ("device=8&model=sunspec", "has no meter"),
        ("model=sunspec", "no SunSpec map"),
    ],
)
def test_error_names_the_missing_register_or_model(modbus_servers, options, reason):
    with pytest.raises(LinkError, match=reason):
        create_source(modbus_servers.tcp + options, "").run(None, threading.Event())


def test_error_names_the_missing_serial_port(tmp_path):
    with pytest.raises(LinkError, match="no serial port"):
        create_source(f"modbus://{tmp_path}/tty?model=em24", "").run(None, threading.Event())
