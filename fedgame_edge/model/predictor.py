"""Forecasts a site's load with a model, and exports the same forecaster as an ONNX file.

A `history` is load at five minutes or any multiple, independent of the model's interval.
"""

from collections.abc import Callable
from datetime import date, timedelta

import numpy as np
from numpy.typing import NDArray

from fedgame_edge.model.array_ops import take_along_rows
from fedgame_edge.model.mean_calibration import NO_MEAN_CALIBRATION
from fedgame_edge.model.onnx_session import Batch, Model, build_personal_vector
from fedgame_edge.model.package import SIGNAL_HOURS_AHEAD, SIGNAL_HOURS_BACK
from fedgame_edge.model.postprocessing import ModelOutputs, Prediction, postprocess_outputs
from fedgame_edge.model.preprocessing import LatestReadings, SignalMatrix, SlotLoad, Timeline
from fedgame_edge.model.site_parameters import SiteParameters, SiteTables
from fedgame_edge.model.throttling import NO_THROTTLING, Throttling
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.util import serialization
from fedgame_edge.util.serialization import Vector

EXPORT_TIME_RANGE_S = (1_262_304_000, 4_102_444_800)  # an exported file has the UTC offsets from 2010 to 2100
_VALUES_PER_BATCH = 160_000  # bounds the graphs' working memory
_VALUES_PER_LEAD = 200


class Predictor:
    """Serves the package's initial weights. `training.trainer.Learner` extends it to serve a trained head."""

    def __init__(self, model: Model, calendar: Calendar) -> None:
        self.model = model
        self.calendar = calendar
        self.site_parameters = SiteParameters()
        self.signals: SignalMatrix | None = None
        self.horizon = model.manifest.horizon

    def get_personal_vector(self) -> Vector:
        return build_personal_vector(self.model.package.weights, 0)

    def get_mean_calibration(self) -> NDArray[np.float32]:
        return NO_MEAN_CALIBRATION

    def read_history(
        self, read_load: Callable[[int, int], LoadSeries], find_end_s: Callable[[int], int | None], at_s: float
    ) -> LoadSeries:
        """Return the five-minute load that a forecast at `at_s` needs. The range grows where gap weeks are removed.

        `read_load` returns the load between two times. `find_end_s` returns the end of the load before a time.
        """
        manifest = self.model.manifest
        end_s = int(at_s) // SLOT_S * SLOT_S
        lookback_s = manifest.lookback_s + manifest.interval_s
        end_s = min(end_s, find_end_s(end_s) or end_s)
        history = read_load(end_s - lookback_s, end_s)
        while True:
            trimmed = history.trim_gaps()
            if not len(trimmed.kw):
                return history
            missing_s = lookback_s - _compute_length_without_gap_weeks_s(trimmed)
            earlier_s = find_end_s(trimmed.start_s) if missing_s > 0 else None
            if earlier_s is None or (trimmed.start_s - earlier_s) % WEEK_S >= missing_s:
                return history
            history = read_load(earlier_s - missing_s // SLOT_S * SLOT_S - DAY_S, end_s)

    def predict_load(
        self,
        history: LoadSeries,
        now_s: NDArray[np.int64],
        fresh: LatestReadings | None = None,
        signal_hours_ahead: NDArray[np.int64] | int = SIGNAL_HOURS_AHEAD,
    ) -> Prediction:
        """Return the forecasts at the sorted times `now_s`, at least one.

        Each reads only the whole slots before its time, and the signals for `signal_hours_ahead` from its local hour.
        """
        now_s = np.asarray(now_s, np.int64)
        hours_ahead = np.broadcast_to(signal_hours_ahead, now_s.shape)
        timeline = self.build_timeline(history, int(now_s[0]), int(now_s[-1]))
        readings = [np.asarray(values, np.float32) for values in fresh or create_empty_readings(len(now_s))]
        personal = self.get_personal_vector()
        base_personal = personal.copy()
        base_personal[len(self.model.package.weights)] = 0  # the trust
        batch_size = compute_batch_size(self.model, self.horizon)
        parts = []
        for start in range(0, len(now_s), batch_size):
            rows = slice(start, start + batch_size)
            batch_s = now_s[rows]
            batch_fresh = LatestReadings(*(values[rows] for values in readings))
            leads, lead_indices = timeline.select_leads(batch_s, self.horizon)
            inputs = timeline.build_inputs(batch_s, leads, batch_fresh)
            features, bounds_kw, days_kw = self.model.encode_inputs(inputs)
            signal_inputs = compute_signal_inputs(self.model, timeline, self.signals, inputs, hours_ahead[rows])
            batch = {**inputs, "features": features, **signal_inputs}
            intervals_kw = take_along_rows(np, self.model.run_head(personal, batch), lead_indices)
            base_kw = None if days_kw is None else intervals_kw
            if days_kw is not None and not np.array_equal(personal, base_personal):
                base_kw = take_along_rows(np, self.model.run_head(base_personal, batch), lead_indices)
            outputs = ModelOutputs(intervals_kw, bounds_kw, days_kw, base_kw)
            measured = timeline.compute_measured_part(batch_s, batch_fresh)
            parts.append(postprocess_outputs(timeline, batch_s, inputs, measured, outputs))
        return Prediction(*map(np.concatenate, zip(*parts, strict=True)))

    def export_onnx(self, throttling: Throttling = NO_THROTTLING) -> bytes:
        """Return the currently served forecaster as one ONNX file."""
        holidays = (date(1970, 1, 1) + timedelta(days) for days in self.calendar.holidays)
        metadata = {
            "interval_min": str(self.model.manifest.interval_s // 60),
            "timezone": str(self.calendar.zone),
            "holidays": ",".join(day.isoformat() for day in holidays),
        }
        site = SiteTables.build_tables(
            self.calendar, self.site_parameters, *EXPORT_TIME_RANGE_S, self.get_mean_calibration()
        )
        constants = serialization.to_primitive(site) | serialization.to_primitive(throttling)
        constants["site_contract_limit_kw"] = np.array([self.site_parameters.contract_limit_kw or np.nan], np.float32)
        return self.model.export_onnx({"personal": self.get_personal_vector(), **constants}, metadata)

    def build_timeline(self, history: LoadSeries, first_s: int, last_s: int) -> Timeline:
        """Return the timeline for forecasts made from `first_s` to `last_s`."""
        interval_s = self.model.manifest.interval_s
        slots_kw = np.repeat(history.kw, history.interval_s // SLOT_S) if len(history.kw) else np.full(1, np.nan)
        load = SlotLoad(slots_kw.astype(np.float32, copy=False), history.start_s, history.interval_s)
        start_s = min(history.start_s, first_s) - 3 * WEEK_S  # signals are read from two weeks before an origin
        end_s = max(history.end_s, last_s) + (self.horizon + 3) * interval_s + WEEK_S
        site = SiteTables.build_tables(self.calendar, self.site_parameters, start_s, end_s, self.get_mean_calibration())
        return Timeline(np, self.model.manifest, site, load, np.array([last_s], np.int64))


def compute_batch_size(model: Model, lead_count: int) -> int:
    values_per_origin = model.manifest.context + _VALUES_PER_LEAD * lead_count
    return max(1, model.batch_multiplier * _VALUES_PER_BATCH // values_per_origin)


def create_empty_readings(count: int) -> LatestReadings:
    unknown = np.full(count, np.nan, np.float32)
    return LatestReadings(unknown, unknown, np.zeros(count, np.float32))


def compute_signal_inputs(
    model: Model, timeline: Timeline, signals: SignalMatrix | None, inputs: Batch, hours_ahead: NDArray[np.int64] | int
) -> dict[str, NDArray[np.float32]]:
    """Return the head's signal inputs, which are empty if the site has no signals or the model takes none."""
    if signals is None or not model.manifest.signals:
        return {}
    window = timeline.get_signal_window(signals, inputs["origin_s"])
    is_published = np.arange(-SIGNAL_HOURS_BACK, SIGNAL_HOURS_AHEAD) < np.reshape(hours_ahead, (-1, 1, 1))
    return {"signal_features": model.encode_signals(np.where(is_published, window, np.float32("nan")), inputs)}


def _compute_length_without_gap_weeks_s(load: LoadSeries) -> int:
    """Return a lower bound: a clock change can extend a gap by an hour, to a whole week."""
    gaps_s = (np.diff(np.flatnonzero(~np.isnan(load.kw))) - 1) * load.interval_s
    return load.end_s - load.start_s - int(((gaps_s + 3600) // WEEK_S).sum()) * WEEK_S
