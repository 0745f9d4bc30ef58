"""Records the lines of a followed log, which holds OCPP frames or a table."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from fedgame_edge.ingest.ocpp.log_reader import is_ocpp_line, parse_log_line
from fedgame_edge.ingest.sources.source import Source, record_ocpp
from fedgame_edge.ingest.sources.url_options import require_timezone
from fedgame_edge.ingest.tabular.read_options import ReadOptions
from fedgame_edge.ingest.tabular.time_zones import WallClock
from fedgame_edge.schema.checkpoints import InferredLogFormat, LogCheckpoint
from fedgame_edge.storage.recorder import Recorder
from fedgame_edge.timeseries.calendar import find_zone
from fedgame_edge.util.errors import InputError

if TYPE_CHECKING:
    from fedgame_edge.ingest.sources.log_tables import LogTableParser


class LogParser:
    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self.options = options
        self._table_parser: LogTableParser | None = None
        self._is_ocpp = False

    @property
    def has_schema(self) -> bool:
        return self._is_ocpp or bool(self._table_parser and self._table_parser.schema)

    def reset_schema(self) -> None:
        self._is_ocpp = False
        if self._table_parser:
            self._table_parser.schema = None

    def infer_schema(self, sample: list[str], checkpoint: LogCheckpoint, mtime_s: float) -> bool:
        """Return whether the log must be read again. Raise InputError if it is unreadable, or still ambiguous."""
        self.reset_schema()
        if any(map(is_ocpp_line, sample)):
            self._is_ocpp = checkpoint.inferred.is_final = True
            return False
        from fedgame_edge.ingest.sources.log_tables import LogTableParser  # lazily, since its imports take 2 MB

        self._table_parser = self._table_parser or LogTableParser(self.options)
        return self._table_parser.infer_schema(sample, checkpoint, mtime_s)

    @np.errstate(all="ignore")
    def record_lines(
        self, lines: list[str], is_table_start: bool, checkpoint: LogCheckpoint, recorder: Recorder
    ) -> int | None:
        """Record the lines before any other header, and return their count, or None if they need a new inference."""
        tables = self._table_parser
        count = tables.count_table_lines(lines, is_table_start) if tables else len(lines)
        frames = [line for line in lines[:count] if self._is_ocpp or is_ocpp_line(line)]
        others = [line for line in lines[:count] if not frames or not is_ocpp_line(line)]
        skipped: Counter[str] = Counter()
        readings = tables.parse_readings(others, checkpoint, skipped) if tables else []
        if readings is None:
            self.reset_schema()
            return None
        self._record_frames(frames, recorder)
        tag = self._source.tag._replace(id=checkpoint.id, options=checkpoint.record_options)
        for station, reading in readings:
            try:
                recorder.record_reading(reading, tag, f"{checkpoint.id.partition('?')[0]} {station} meter")
            except InputError as error:
                skipped[str(error)] += 1
        if reason := next(iter(+skipped), None):
            self._source.report_skipped_reading(recorder, reason)
        if count < len(lines):
            checkpoint.inferred = InferredLogFormat()
            self.reset_schema()
        return count

    def _record_frames(self, lines: list[str], recorder: Recorder) -> None:
        clock = WallClock(find_zone(self.options.timezone) if self.options.timezone else None)
        for line in filter(str.strip, lines):
            try:
                if (entry := parse_log_line(line, clock)) and not clock.assumed_utc:
                    record_ocpp(recorder, *entry, clock.zone)
            except (ValueError, RecursionError) as error:
                self._source.report_skipped_reading(recorder, str(error))
            require_timezone(clock)
