"""Sources that read lines: a log file that another program appends to and rotates, and standard input."""

import copy
import glob
import hashlib
import os
import re
import select
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple
from weakref import WeakKeyDictionary

from fedgame_edge.ingest.sources.log_parser import LogParser
from fedgame_edge.ingest.sources.source import Source, log
from fedgame_edge.ingest.sources.url_options import describe_log_error, format_options_key, parse_log_options
from fedgame_edge.ingest.tabular.decoding import (
    LENIENT_ERROR_HANDLER,
    MAX_LINE_CHARACTERS,
    NoRowsError,
    detect_encoding,
)
from fedgame_edge.schema.checkpoints import LogCheckpoint
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.timeseries.meters.readings import SourceTag
from fedgame_edge.transport.url import Url
from fedgame_edge.util.errors import InputError

CHUNK_BYTES = 65_536
_HEAD_BYTES = 2 * CHUNK_BYTES
_TAIL_BYTES = 256  # before a checkpoint's offset; their hash identifies the file
_LINE = re.compile(r"[^\r\n]++[\r\n]*+|[\r\n]++")  # with the empty lines that follow it
POLL_INTERVAL_S = 0.5
INFERENCE_INTERVAL_S = 30  # for a log of over CHUNK_BYTES whose schema is not final
MAX_SAMPLE_LINES = 2000  # of standard input, until its schema is final
MAX_BUFFERED_CHARACTERS = 4_000_000  # of those lines, and of lines that cannot be parsed yet

# The checkpoint names of the logs that each station follows now. No other source may adopt them.
_active_checkpoints: WeakKeyDictionary[Recorder, set[str]] = WeakKeyDictionary()


class Chunk(NamedTuple):
    lines: list[str]
    end: int  # the byte offset after the lines
    is_overlong: bool = False  # a part of a line, which is skipped


class LogFile:
    """Reads a log in chunks of lines. With `is_finished`, the last line is complete even without a line ending."""

    def __init__(self, file: BinaryIO, is_finished: bool = False) -> None:
        self._descriptor = file.fileno()
        self._is_finished = is_finished
        head = os.pread(self._descriptor, 4, 0)
        self._encoding = detect_encoding(head)
        if self._encoding in ("utf-16", "utf-32"):  # only the start of the file has the byte-order mark
            self._encoding += "-le" if head.startswith(b"\xff") else "-be"
        self._line_ends = [line_end.encode(self._encoding) for line_end in "\n\r"]

    def get_stat(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def read_chunk(self, offset: int, size: int = CHUNK_BYTES) -> Chunk:
        """Read complete lines from `offset`. `end` equals `offset` while the writer has not finished the next line.

        A chunk of only NULs and whitespace has no lines. A crash, or truncation under a writer, leaves runs of NULs.
        """
        data = os.pread(self._descriptor, size, offset)
        complete_size = max(data.rfind(end) + len(end) if end in data else 0 for end in self._line_ends)
        if not complete_size and len(data) == size < MAX_LINE_CHARACTERS:
            return self.read_chunk(offset, MAX_LINE_CHARACTERS)
        if self._is_finished and len(data) < size:
            complete_size = len(data)
        elif not complete_size and len(data) == size:
            after_nuls = (data.rfind(bytes(4)) + 4) // 4 * 4  # so that the line after them stays intact
            return Chunk([], offset + (after_nuls or size), is_overlong=True)
        if not data[:complete_size].translate(None, b"\0 \t\r\n"):
            return Chunk([], offset + complete_size)
        lines = _LINE.findall(data[:complete_size].decode(self._encoding, LENIENT_ERROR_HANDLER))
        return Chunk([line.replace("\ufeff", "").lstrip("\0") for line in lines], offset + complete_size)

    def matches_checkpoint(self, checkpoint: LogCheckpoint) -> bool:
        return bool(checkpoint.offset) and self._hash_tail(checkpoint.offset) == checkpoint.tail_hash

    def set_offset(self, checkpoint: LogCheckpoint, offset: int) -> None:
        checkpoint.offset, checkpoint.tail_hash = offset, self._hash_tail(offset)

    def _hash_tail(self, offset: int) -> bytes:
        tail = os.pread(self._descriptor, min(offset, _TAIL_BYTES), max(0, offset - _TAIL_BYTES))
        return hashlib.sha256(tail).digest()[:16]

    def count_line_bytes(self, line_count: int, offset: int) -> int:
        """Return the size in bytes of the first `line_count` lines from `offset`."""
        data = os.pread(self._descriptor, MAX_LINE_CHARACTERS, offset)
        line_end = b"(?:%s|%s)++" % tuple(self._line_ends)
        return [0, *(match.end() for match in re.finditer(line_end, data))][line_count]

    def read_sample(self, start: int, next_offset: int) -> list[str]:
        """Return the first lines from `start`, the lines at `next_offset`, and the last lines of the file."""
        lines, end, _ = self.read_chunk(start, _HEAD_BYTES)
        if next_offset + CHUNK_BYTES > end:
            more, end, _ = self.read_chunk(max(next_offset, end))
            lines += more
        last = (self.get_stat().st_size - CHUNK_BYTES) // 4 * 4
        return lines + (self.read_chunk(last).lines[1:] if last > end else self.read_chunk(end).lines)


def _list_siblings(path: Path) -> list[Path]:
    """Return the files that the log may have been renamed to, oldest first."""
    matches = set(path.parent.glob(f"{glob.escape(path.stem)}[-._]*")) - {path}
    return sorted(filter(Path.is_file, matches), key=lambda sibling: (sibling.stat().st_mtime_ns, sibling.name))


def _select_rotated_files(siblings: list[Path], path: Path) -> list[Path]:
    """Return the numbered or dated copies of `path`. For meter.csv, meter-2.csv is none: it is another meter's log."""
    dated = r"[-._]\d{4}[-._]?\d\d[-._T\d]*"
    name, stem, suffix = map(re.escape, (path.name, path.stem, path.suffix))
    pattern = rf"{name}[-._][-._T\d]+|{stem}({dated}|\.\d+){suffix}"
    return [sibling for sibling in siblings if re.fullmatch(pattern, sibling.name)]


class _LogSource(Source):
    def __init__(self, url: Url, timezone: str) -> None:
        super().__init__(url)
        self._parser = LogParser(self, parse_log_options(url, timezone))
        self._problem = ""
        self._next_inference_at = 0.0

    def _report_error(self, recorder: Recorder, error: InputError | OSError) -> None:
        """Report why the log cannot be read. Its lines are read later, so no data is lost."""
        if isinstance(error, NoRowsError):
            return
        problem, remedy = describe_log_error(error)
        recorder.report_problem(self.tag, problem, remedy)
        if problem != self._problem:
            log.warning("%s: %s. %s", self.url, problem, remedy)
        self._problem = problem

    def _clear_error(self, recorder: Recorder) -> None:
        if self._problem:
            self._problem = ""
            recorder.report_problem(self.tag, None)


class FileSource(_LogSource):
    def __init__(self, url: Url, timezone: str) -> None:
        super().__init__(url, timezone)
        if url.parts.netloc or not url.path:
            raise InputError(f"{url} needs a path, as in file:meter.csv or file:/var/log/meter.csv")
        self._path = Path(url.path).absolute()
        self._column_key = self._parser.options.value_columns.casefold()
        self._name = f"{url}?{self._column_key}" if self._column_key else str(url)
        self.tag = self.tag._replace(id=self._name, label=f"{url} {self._parser.options.value_columns}".strip())

    def get_tags(self, recorder: Recorder) -> list[SourceTag]:
        _active_checkpoints.setdefault(recorder, set()).add(self._name)
        checkpoints = [
            recorder.copy_checkpoint(self._name, LogCheckpoint),
            *self._find_renamed_checkpoints(recorder).values(),
        ]
        return [self.tag._replace(id=each.id if each and each.id else self._name) for each in checkpoints]

    def run(self, recorder: Recorder, stop: threading.Event) -> None:
        _active_checkpoints.setdefault(recorder, set()).add(self._name)
        last_version = None
        while not stop.is_set():
            try:
                status = self._path.stat()
                if (version := (status.st_ino, status.st_size, status.st_mtime_ns)) != last_version:
                    last_version = version
                    self.read_new_lines(recorder, stop)
            except OSError as error:
                last_version = None
                self._report_error(recorder, error)
            stop.wait(POLL_INTERVAL_S)
        _active_checkpoints[recorder].discard(self._name)

    def read_new_lines(self, recorder: Recorder, stop: threading.Event) -> None:
        """Record the lines that were written since the last call. May raise OSError."""
        try:
            with recorder.lock:
                paths = self._list_unread_files(self._load_checkpoint(recorder))
            for path in paths:
                with path.open("rb") as file:
                    self._read_file(LogFile(file, is_finished=path != self._path), recorder, stop)
        except InputError as error:
            self._report_error(recorder, error)

    def _load_checkpoint(self, recorder: Recorder) -> LogCheckpoint:
        """A renamed log resumes from its old checkpoint. With other options or another column, it is read again."""
        checkpoint = recorder.get_checkpoint(self._name, LogCheckpoint)
        if not checkpoint.offset:
            # Storage format 1 had one checkpoint for all columns, named by the URL, so that one is always available.
            active = _active_checkpoints.get(recorder, set()) - {str(self.url)}
            renamed = [name for name in self._find_renamed_checkpoints(recorder) if name not in active]
            if names := renamed[:1] or ([] if checkpoint.has_read else self._find_orphaned_checkpoints(recorder)):
                self._adopt_checkpoints(checkpoint, names, recorder)
        checkpoint.id = checkpoint.id or self._name
        self.tag = self.tag._replace(id=checkpoint.id)
        options_key = format_options_key(self._parser.options)
        if checkpoint.given_options and checkpoint.given_options != options_key:
            reset = LogCheckpoint(id=checkpoint.id, header=checkpoint.header, was_rotated=checkpoint.was_rotated)
            reset.reread_count = checkpoint.reread_count + 1
            _overwrite_checkpoint(checkpoint, reset)
        elif not checkpoint.given_options and checkpoint.offset and self._parser.options.counts == "interval":
            checkpoint.inferred.is_end_labeled = True  # as release 0.1.0 read such a log
        checkpoint.given_options = options_key
        return checkpoint

    def _adopt_checkpoints(self, checkpoint: LogCheckpoint, names: list[str], recorder: Recorder) -> None:
        """Continue as the source of the checkpoint `names[0]`, and become the successor of the others' sources."""
        adopted = [recorder.get_checkpoint(name, LogCheckpoint) for name in names]
        source_id = adopted[0].id or (f"{names[0]}?{self._column_key}" if self._column_key else names[0])
        if predecessor_ids := [each.id for each in adopted[1:] if each.id]:
            recorder.set_successor(predecessor_ids, source_id)  # before any checkpoint changes, to survive a crash
        _overwrite_checkpoint(checkpoint, copy.deepcopy(adopted[0]))
        checkpoint.id = source_id
        for name, previous in zip(names, adopted, strict=True):
            if previous.id:
                _overwrite_checkpoint(previous, LogCheckpoint(id=f"{name}?since {time.time_ns()}"))

    def _copy_other_checkpoints(self, recorder: Recorder) -> dict[str, LogCheckpoint]:
        names = [name for name in recorder.list_checkpoints() if name.startswith("file:") and name != self._name]
        return {name: other for name in names if (other := recorder.copy_checkpoint(name, LogCheckpoint))}

    def _find_renamed_checkpoints(self, recorder: Recorder) -> dict[str, LogCheckpoint]:
        """Return the checkpoints of this log and column that have another name. Those of format 1 have no `id`."""
        return {
            name: other
            for name, other in self._copy_other_checkpoints(recorder).items()
            if other.offset > len(other.header) + 8
            and (name.partition("?")[2] == self._column_key or not other.id)
            and ((name == str(self.url) and not other.id) or _matches_path(self._path, other))
        }

    def _find_orphaned_checkpoints(self, recorder: Recorder) -> list[str]:
        """Return this log's checkpoints that no source uses. Beside a new column, their load would count twice."""
        active = _active_checkpoints.get(recorder, set())
        used = [name for name, other in self._copy_other_checkpoints(recorder).items() if other.has_read]
        return [name for name in used if name not in active and name.partition("?")[0] == str(self.url)]

    def _list_unread_files(self, checkpoint: LogCheckpoint) -> list[Path]:
        """Return the file of `checkpoint`, under its current name, and all newer files of the log."""
        if _matches_path(self._path, checkpoint) or not (checkpoint.offset or checkpoint.was_rotated):
            return [self._path]
        siblings = _list_siblings(self._path)
        for index, path in enumerate(siblings):
            if _matches_path(path, checkpoint):
                return [path, *_select_rotated_files(siblings[index + 1 :], self._path), self._path]
        return [self._path] if checkpoint.offset else [*_select_rotated_files(siblings, self._path), self._path]

    def _read_file(self, log_file: LogFile, recorder: Recorder, stop: threading.Event) -> None:
        with recorder.lock:
            checkpoint = recorder.get_checkpoint(self._name, LogCheckpoint)
            if checkpoint.offset and not log_file.matches_checkpoint(checkpoint):
                checkpoint.start_next_file()
            if not checkpoint.offset:
                self._parser.reset_schema()
        has_inferred = False
        while not stop.is_set():
            offset = checkpoint.offset
            lines, end, is_overlong = log_file.read_chunk(offset)
            if is_overlong:
                self.report_skipped_reading(recorder, f"a line is over the limit of {MAX_LINE_CHARACTERS:,} bytes")
            if end == offset:
                self._clear_error(recorder)
                return
            with recorder.lock:
                recorder.get_checkpoint(self._name, LogCheckpoint)  # schedules the flush that saves it
                is_table_start = checkpoint.table_offset == offset
                if not lines:
                    checkpoint.table_offset = end if is_table_start else checkpoint.table_offset
                    log_file.set_offset(checkpoint, end)
                    continue
                if not has_inferred and self._needs_inference(log_file, checkpoint):
                    has_inferred = True
                    self._infer_schema(log_file, checkpoint)
                    continue
                self._clear_error(recorder)
                count = self._parser.record_lines(lines, is_table_start, checkpoint, recorder)
                if count is None:
                    self._infer_schema(log_file, checkpoint)
                elif count < len(lines):  # another header follows
                    log_file.set_offset(checkpoint, offset + log_file.count_line_bytes(count, offset))
                    checkpoint.table_offset = checkpoint.offset
                    has_inferred = False
                else:
                    log_file.set_offset(checkpoint, end)

    def _needs_inference(self, log_file: LogFile, checkpoint: LogCheckpoint) -> bool:
        is_due = log_file.get_stat().st_size < CHUNK_BYTES or time.monotonic() > self._next_inference_at
        return not self._parser.has_schema or (is_due and not checkpoint.inferred.is_final)

    def _infer_schema(self, log_file: LogFile, checkpoint: LogCheckpoint) -> None:
        self._next_inference_at = time.monotonic() + INFERENCE_INTERVAL_S
        sample = log_file.read_sample(checkpoint.table_offset, checkpoint.offset)
        if self._parser.infer_schema(sample, checkpoint, log_file.get_stat().st_mtime):
            log_file.set_offset(checkpoint, checkpoint.table_offset)
            checkpoint.reset_rows()


def _overwrite_checkpoint(target: LogCheckpoint, source: LogCheckpoint) -> None:
    """Update `target` in place, because the recorder keeps a reference to it."""
    vars(target).update(vars(source))


def _matches_path(path: Path, checkpoint: LogCheckpoint) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return LogFile(file).matches_checkpoint(checkpoint)
    return False


class StdinSource(_LogSource):
    def __init__(self, url: Url, timezone: str) -> None:
        super().__init__(url, timezone)
        self._checkpoint = LogCheckpoint(id=self.tag.id)
        self._first_lines: list[str] = []  # kept to be read again if the schema changes
        self._pending_lines: list[str] = []

    def run(self, recorder: Recorder, stop: threading.Event) -> None:
        buffer = bytearray()
        while not stop.is_set():
            if select.select([sys.stdin], [], [], POLL_INTERVAL_S)[0]:
                block = os.read(sys.stdin.fileno(), CHUNK_BYTES)
                del buffer[:-MAX_LINE_CHARACTERS]
                buffer += block or b"\n"
                if b"\n" in block or not block:
                    data, _, buffer = buffer.rpartition(b"\n")
                    lines = data.strip(b"\r\n").decode("utf-8", LENIENT_ERROR_HANDLER).split("\n")
                    self.process_lines([line.lstrip("\0\ufeff") for line in lines if line], recorder, is_last=not block)
                if not block:
                    recorder.flush_readings()
                    return

    def process_lines(self, lines: list[str], recorder: Recorder, is_last: bool = False) -> None:
        """Record `lines`, or buffer them if they cannot be parsed yet. A long buffer is retried less often."""
        has_backlog = sum(map(len, self._pending_lines)) > CHUNK_BYTES
        self._pending_lines = self._pending_lines[-10 * MAX_SAMPLE_LINES :] + lines
        while sum(map(len, self._pending_lines)) > MAX_BUFFERED_CHARACTERS:
            del self._pending_lines[: len(self._pending_lines) // 4 + 1]
        if has_backlog and not is_last and time.monotonic() < self._next_inference_at:
            return
        self._next_inference_at = time.monotonic() + INFERENCE_INTERVAL_S
        try:
            with recorder.lock:
                while self._pending_lines:
                    self._process_pending_lines(recorder)
        except InputError as error:
            self._report_error(recorder, error)

    def _process_pending_lines(self, recorder: Recorder) -> None:
        checkpoint, parser, sample = self._checkpoint, self._parser, self._first_lines
        has_capacity = len(sample) < MAX_SAMPLE_LINES and sum(map(len, sample)) < MAX_BUFFERED_CHARACTERS
        can_reread = has_capacity and not checkpoint.inferred.is_final
        if can_reread or not parser.has_schema:
            lines = sample + self._pending_lines
            if parser.infer_schema(lines, checkpoint, time.time()) and can_reread:
                self._pending_lines, self._first_lines = lines, []
                checkpoint.reset_rows()
        self._clear_error(recorder)
        count = parser.record_lines(self._pending_lines, not self._first_lines, checkpoint, recorder)
        if count is None:
            return
        if has_capacity:
            self._first_lines += self._pending_lines[:count]
        self._pending_lines = self._pending_lines[count:]
        if self._pending_lines:  # another header follows
            self._first_lines = []
