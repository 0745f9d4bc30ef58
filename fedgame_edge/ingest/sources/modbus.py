"""Polls a Modbus meter over TCP, RTU over TCP or a serial port: a named model, or a register that the URL describes.

The register maps were checked against the mbmd project's drivers, and against SunSpec's published models 203 and 213.
Addresses are 0-based, as on the wire.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Literal, NamedTuple

import numpy as np
from pymodbus import FramerType
from pymodbus.client import ModbusSerialClient, ModbusTcpClient
from pymodbus.exceptions import ModbusException

from fedgame_edge.ingest.sources.source import Source, create_reading
from fedgame_edge.ingest.tabular.headers import UNITS
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError, LinkError

DATA_TYPES = ("float32", "float64", "int16", "uint16", "int32", "uint32", "int64", "uint64")  # also NumPy's names
MAX_ADDRESS = 65_535
MAX_EXPONENT = 10  # of a scale register, as in SunSpec
Table = Literal["holding", "input"]
ReadWords = Callable[[Table, int, int], list[int]]  # by table, address and count

SUNSPEC = "sunspec"
_SUNSPEC_BASES = (40_000, 0, 50_000)
_SUNSPEC_MARKER = [0x5375, 0x6E53]  # "SunS"
_SUNSPEC_END = 0xFFFF
_MAX_SUNSPEC_MODELS = 100
_INTEGER_METERS = range(201, 205)
_FLOAT_METERS = range(211, 215)

TIMEOUT_S = 3
_PARITIES = {"none": "N", "even": "E", "odd": "O"}
_BAD_REQUEST_CODES = (1, 2, 3)  # an illegal function, address or count


class NoSuchRegisterError(LinkError):
    """The meter rejected the request's function, address or count."""


class RegisterPoint(NamedTuple):
    """The location and encoding of one value in a meter."""

    address: int
    type: str
    unit: str
    scale: float = 1  # negative for export
    table: Table = "holding"
    low_word_first: bool = False
    scale_address: int | None = None  # of an int16: the value is multiplied by ten to that power
    is_optional: bool = False  # some meters of the model lack it


def _create_export_point(point: RegisterPoint, address: int) -> RegisterPoint:
    return point._replace(address=address, scale=-point.scale, is_optional=True)


_SDM_IMPORT = RegisterPoint(0x48, "float32", "kwh", table="input")
_ABB_IMPORT = RegisterPoint(0x5000, "uint64", "kwh", 0.01)
_IEM_IMPORT = RegisterPoint(0x0C83, "int64", "wh")
MODELS = {
    "sdm630": [
        RegisterPoint(0x34, "float32", "w", table="input"),
        _SDM_IMPORT,
        _create_export_point(_SDM_IMPORT, 0x4A),
    ],
    "abb-b23": [RegisterPoint(0x5B14, "int32", "w", 0.01), _ABB_IMPORT, _create_export_point(_ABB_IMPORT, 0x5004)],
    "iem3000": [RegisterPoint(0x0BF3, "float32", "kw"), _IEM_IMPORT, _create_export_point(_IEM_IMPORT, 0x0C87)],
    # Its RS-485 and Ethernet versions have different energy addresses, but the same power address.
    "em24": [RegisterPoint(0x28, "int32", "w", 0.1, table="input", low_word_first=True)],
}


def read_point(point: RegisterPoint, read: ReadWords) -> float:
    """Return the value without `point.scale`. Raise InputError if the meter marks it as not available."""
    count = np.dtype(point.type).itemsize // 2
    if point.scale_address is None:
        return decode_words(point, read(point.table, point.address, count))
    # A meter may change a value and its scale together, so they are read in one request if they are close.
    first = min(point.address, point.scale_address)
    end = max(point.address + count, point.scale_address + 1)
    if end - first <= 20:
        block = read(point.table, first, end - first)
        words, scale_words = block[point.address - first :][:count], [block[point.scale_address - first]]
    else:
        words, scale_words = read(point.table, point.address, count), read(point.table, point.scale_address, 1)
    exponent = decode_words(RegisterPoint(point.scale_address, "int16", ""), scale_words)
    if abs(exponent) > MAX_EXPONENT:
        raise InputError(f"scale register {point.scale_address} must be within ±{MAX_EXPONENT}, got {exponent:g}")
    return decode_words(point, words) * math.pow(10, exponent)


def decode_words(point: RegisterPoint, words: Sequence[int]) -> float:
    high_first = list(reversed(words) if point.low_word_first else words)
    value = np.array(high_first, ">u2").view(np.dtype(point.type).newbyteorder(">")).item()
    if _is_marked_invalid(point.type, high_first) or not math.isfinite(value):
        raise InputError(f"the meter marks register {point.address} as not available")
    return float(value)


def _is_marked_invalid(number_type: str, high_first: list[int]) -> bool:
    """Vendors mark a missing value with the limit of its type's range. In a signed type, all ones is a valid -1."""
    high, *lower = high_first
    if number_type.startswith("int"):
        return high == 0x7FFF or (high == 0x8000 and not any(lower))
    is_high_max = high == 0xFFFF or (high == 0x7FFF and bool(lower))
    return number_type.startswith("uint") and is_high_max and all(word == 0xFFFF for word in lower)


def find_sunspec_points(read: ReadWords) -> list[RegisterPoint]:
    """Return the points of the first meter in a SunSpec device's model list.

    Only energy registers are used: their names give the direction, whereas the sign of power depends on the vendor.
    """
    address = _find_sunspec_base(read) + len(_SUNSPEC_MARKER)
    for _ in range(_MAX_SUNSPEC_MODELS):
        model, length = read("holding", address, 2)
        block = address + 2
        if model in _INTEGER_METERS:
            imported = RegisterPoint(block + 44, "uint32", "wh", scale_address=block + 52)
            return [imported, _create_export_point(imported, block + 36)]
        if model in _FLOAT_METERS:
            imported = RegisterPoint(block + 66, "float32", "wh")
            return [imported, _create_export_point(imported, block + 58)]
        address = block + length
        if model == _SUNSPEC_END or address > 0xFFFD:
            break
    raise LinkError("the SunSpec device has no meter (models 201-204, 211-214): the meter may have another ?device=")


def _find_sunspec_base(read: ReadWords) -> int:
    for base in _SUNSPEC_BASES:
        with suppress(NoSuchRegisterError):
            if read("holding", base, len(_SUNSPEC_MARKER)) == _SUNSPEC_MARKER:
                return base
    raise LinkError("the device has no SunSpec map at 40000, 0 or 50000")


@dataclass
class _Bus:
    lock: threading.Lock = field(default_factory=threading.Lock)
    last_device: int | None = None
    idle_since_s: float = 0  # on the monotonic clock


_buses: dict[str, _Bus] = {}


class ModbusConnection:
    """Serializes and spaces the requests to one port or address, because a TCP server may be an RTU gateway too."""

    def __init__(self, url: Url) -> None:
        self.device = int(url.pop_number_option("device", 0, 255, 1))
        # The default is openWB's pause between reads of an SDM. It is doubled between devices, as in mbmd.
        self._pause_s = url.pop_number_option("pause", 0, 2, 0.1)
        self._serial_port = "" if url.parts.netloc else url.path
        self.client: ModbusSerialClient | ModbusTcpClient
        self._is_rtu = not url.parts.netloc or url.pop_option("framing", "tcp", ("tcp", "rtu")) == "rtu"
        if url.parts.netloc:
            host, port = url.get_host(), url.port or 502
            framer = FramerType.RTU if self._is_rtu else FramerType.SOCKET
            self.client = ModbusTcpClient(host, port=port, framer=framer, timeout=TIMEOUT_S, retries=1)
            self.endpoint = f"{host}:{port}"
        else:
            self.client, self.endpoint = _create_serial_client(url), self._serial_port

    @property
    def _bus(self) -> _Bus:
        return _buses.setdefault(os.path.realpath(self._serial_port) if self._serial_port else self.endpoint, _Bus())

    @contextmanager
    def acquire_bus(self) -> Iterator[None]:
        logging.getLogger("pymodbus").setLevel(logging.CRITICAL)  # its errors are also raised
        with self._bus.lock:
            try:
                self._connect_client()
                yield
            finally:
                if self._is_rtu:  # a serial port or a converter serves one client at a time
                    self.client.close()

    def read_registers(self, table: Table, address: int, count: int) -> list[int]:
        client, bus = self.client, self._bus
        send_request = client.read_input_registers if table == "input" else client.read_holding_registers
        pause_s = self._pause_s if bus.last_device == self.device else 2 * self._pause_s
        time.sleep(max(0, bus.idle_since_s + pause_s - time.monotonic()))
        try:
            response = send_request(address, count=count, device_id=self.device)
        except (ModbusException, OSError, ValueError) as error:
            raise LinkError(f"device {self.device} at {self.endpoint} does not respond") from error
        finally:
            bus.last_device, bus.idle_since_s = self.device, time.monotonic()
        code = getattr(response, "exception_code", None)  # the class that has it moves between pymodbus's releases
        if response.isError() and code not in _BAD_REQUEST_CODES:
            raise LinkError(f"device {self.device} at {self.endpoint} returned Modbus exception {code}")
        if response.isError() or len(response.registers) != count:
            raise NoSuchRegisterError(f"the meter has no register {address} on device {self.device}")
        return list(response.registers)

    def _connect_client(self) -> None:
        """Connect, or raise a LinkError with the cause, which pymodbus does not report."""
        if self.client.connect():
            return
        if not self._serial_port:
            raise LinkError(f"cannot connect to {self.endpoint}")
        if not os.access(self._serial_port, os.F_OK):
            raise LinkError(f"there is no serial port {self.endpoint}, or the service has no access to it")
        if not os.access(self._serial_port, os.R_OK | os.W_OK):
            raise LinkError(f"the station's user has no permission to use {self.endpoint}")
        raise LinkError(f"cannot open {self.endpoint}: it is in use, or is not a serial port with these settings")


def _create_serial_client(url: Url) -> ModbusSerialClient:
    if not url.path.startswith("/") or "://" in url.path:  # pyserial would open it as one of its own URLs
        raise InputError(f"{url} needs a host or a serial port, as in modbus://HOST or modbus:///dev/ttyUSB0")
    import_module("serial")  # so that the error names pyserial if it is missing
    return ModbusSerialClient(
        url.path,
        baudrate=int(url.pop_number_option("baud", 300, 1_000_000, 9600)),
        parity=_PARITIES[url.pop_option("parity", "none", tuple(_PARITIES))],
        stopbits=int(url.pop_option("stopbits", "1", ("1", "2"))),
        timeout=TIMEOUT_S,
        retries=1,
    )


class ModbusSource(Source):
    remedy = "Check the wiring and the URL's options. If the serial port is new, install the station's service again."

    def __init__(self, url: Url, timezone: str) -> None:
        super().__init__(url)
        self._connection = ModbusConnection(url)
        self._poll_interval_s = url.pop_number_option("every", 0.1, 900, 10)
        self._scale = url.pop_number_option("scale", -1e9, 1e9, 1)
        self._model = url.pop_option("model", "", (*MODELS, SUNSPEC))
        self._legacy_name = None
        meter = f"device {self._connection.device}"
        if self._model:
            self._points = MODELS.get(self._model, [])
            options = f"model={self._model}"
        else:
            point = _parse_point(url)
            self._points = [point]
            self._legacy_name = f"{url} {self._connection.device} {point.address}"
            meter += f" {point.table} register {point.address}"
            options = f"{point.type} {point.unit} swapped={point.low_word_first} scale_register={point.scale_address}"
        source_id = f"modbus {self._connection.endpoint} {meter}"
        self.tag = self.tag._replace(id=source_id, label=f"{url} {meter}", options=f"{options} scale={self._scale:g}")

    def run(self, recorder: Recorder, stop: threading.Event) -> None:
        connection = self._connection
        with closing(connection.client):
            if self._model == SUNSPEC:
                with connection.acquire_bus():
                    self._points = find_sunspec_points(connection.read_registers)
            while not stop.is_set():
                with connection.acquire_bus():
                    for point in self._points:
                        self._poll_point(point, recorder)
                stop.wait(self._poll_interval_s)

    def _poll_point(self, point: RegisterPoint, recorder: Recorder) -> None:
        try:
            value = read_point(point, self._connection.read_registers)
            if point.is_optional and not value:  # most meters never export, and a register of 0 is not stored
                return
            reading = create_reading("", point.unit, time.time(), value, point.scale * self._scale)
            recorder.record_reading(reading, self.tag, self._legacy_name)
        except NoSuchRegisterError:
            if not point.is_optional:
                raise
        except InputError as error:
            if not point.is_optional:
                self.report_skipped_reading(recorder, str(error))


def _parse_point(url: Url) -> RegisterPoint:
    if not url.has_option("register"):
        raise InputError(f"{url} needs ?register=… or ?model=…, one of {', '.join((*MODELS, SUNSPEC))}")
    has_scale_register = url.has_option("scale_register")
    return RegisterPoint(
        address=int(url.pop_number_option("register", 0, MAX_ADDRESS)),
        type=url.pop_option("type", choices=DATA_TYPES),
        unit=url.pop_option("unit", choices=tuple(UNITS)),
        table="input" if url.pop_option("table", "holding", ("holding", "input")) == "input" else "holding",
        low_word_first=url.pop_option("words", "big", ("big", "little")) == "little",
        scale_address=int(url.pop_number_option("scale_register", 0, MAX_ADDRESS)) if has_scale_register else None,
    )
