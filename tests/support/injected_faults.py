"""Patches that inject faults into the product, which the fault schedules must detect."""

from unittest import mock

from fedgame_coordinator.rounds import signal_sync
from fedgame_coordinator.rounds.core import CoordinatorCore
from fedgame_coordinator.storage.forecast_totals import SharedForecastStore
from fedgame_edge.federation.core import StationCore
from fedgame_edge.storage.signals import SignalValues
from fedgame_edge.timeseries.signal_series import Signal
from tests.support.fault_schedules import find_violation


def _patch_keep_outbox():
    decode_update = StationCore._decode_update

    def apply_and_keep_outbox(self, *arguments):
        outbox = self.outbox
        if heads := decode_update(self, *arguments):
            self.progress.upload_state.outbox = outbox
        return heads

    return mock.patch.object(StationCore, "_decode_update", apply_and_keep_outbox)


def _patch_skip_cohort_write():
    close_due_rounds = CoordinatorCore.close_due_rounds

    def close_and_clear_dirty(self, now_s):
        outgoing = close_due_rounds(self, now_s)
        self.dirty.cohorts.clear()
        return outgoing

    return mock.patch.object(CoordinatorCore, "close_due_rounds", close_and_clear_dirty)


def _patch_overwrite_past_values():
    merge = SignalValues.merge_signal
    return mock.patch.object(SignalValues, "merge_signal", lambda self, signal, _: merge(self, signal, 0))


def _patch_skip_corrections():
    return mock.patch.object(
        signal_sync,
        "_find_missing_values",
        lambda window, _, cursor: Signal.create_empty(window.name) if cursor else None,
    )


def _patch_keep_withdrawn_forecast():
    save = SharedForecastStore.save_forecasts
    return mock.patch.object(
        SharedForecastStore,
        "save_forecasts",
        lambda self, forecasts: save(self, {key: each for key, each in forecasts.items() if each}),
    )


# Keyed by the invariant violation that each must cause.
INJECTED_FAULTS = {
    "an update was applied twice": _patch_keep_outbox,
    "the coordinator's learned state was not stored": _patch_skip_cohort_write,
    "a past value of a signal has changed": _patch_overwrite_past_values,
    "a station lacks a signal's newest values": _patch_skip_corrections,
    "the operator's total is wrong": _patch_keep_withdrawn_forecast,
}


def count_schedules_until_detected(violation, max_schedules=100):
    """Inject the fault for `violation`. Return None if `max_schedules` schedules do not detect it."""
    with INJECTED_FAULTS[violation]():
        return next((seed + 1 for seed in range(max_schedules) if find_violation(seed)[0] == violation), None)
