"""Reads the stored signals as model inputs, and applies the privacy filter to them."""

from typing import NamedTuple

from fedgame_edge.model.preprocessing import SignalMatrix
from fedgame_edge.schema.federation import SignalState
from fedgame_edge.schema.signals import SIGNAL_CHANNEL_COUNT
from fedgame_edge.schema.training import Manifest
from fedgame_edge.signals import privacy_filter
from fedgame_edge.signals.privacy_filter import share_names
from fedgame_edge.storage.signals import SignalStore
from fedgame_edge.timeseries.load_series import DAY_S, WEEK_S, LoadSeries
from fedgame_edge.training.trainer import Learner

LOOKBACK_S = 3 * WEEK_S  # a forecast reads over a week of a signal's past
LOOKAHEAD_S = 4 * DAY_S


class SignalChanges(NamedTuple):
    has_new_signal: bool = False  # one that the head has not been trained on
    has_reassigned_input: bool = False  # its weights belonged to another signal, and were reset


def read_forecast_signals(store: SignalStore, manifest: Manifest, at_s: float) -> SignalMatrix | None:
    """Omit the signals that were withheld from training, and those whose input still has another signal's weights."""
    state = store.read_state()
    if not state.indices or not manifest.signals:
        return None
    matrix = _read_matrix(store, state, at_s, at_s)
    withheld = [index for name, index in state.indices.items() if name in state.withheld_names]
    return (
        None if matrix is None else privacy_filter.mask_signals(matrix, [*withheld, *state.list_reassigned_indices()])
    )


def set_training_signals(store: SignalStore, learner: Learner, history: LoadSeries) -> SignalChanges:
    """Set the signals that `learner` may train on with `history`, and the inputs whose weights it must not upload."""
    with store.edit_state() as state:
        matrix = _read_matrix(store, state, history.start_s, history.end_s)
        if matrix is None:
            return SignalChanges()
        isolating = privacy_filter.find_isolating_signals(matrix, history)
        state.withheld_names = [name for name, index in state.indices.items() if index in isolating]
        learner.signals = privacy_filter.mask_signals(matrix, isolating)
        reassigned = state.list_reassigned_indices()
        for index in reassigned:
            learner.reset_signal_weights(index)
        trainable = privacy_filter.find_trainable_signals(learner.signals, history)
        trainable_names = [name for name, index in state.indices.items() if index in trainable]
        share_names(state, trainable_names, history.end_s)
        sparse = privacy_filter.find_sparse_signals(learner.signals, history)
        learner.private_channels = (*state.list_unshared_indices(), *sparse)
        new_names = [name for name in trainable_names if name not in state.quick_trained_names]
        state.quick_trained_names = [name for name in state.indices if name in (*state.quick_trained_names, *new_names)]
        state.record_training()
    return SignalChanges(bool(new_names), bool(reassigned))


def _read_matrix(store: SignalStore, state: SignalState, start_s: float, end_s: float) -> SignalMatrix | None:
    span_s = start_s - LOOKBACK_S, end_s + LOOKAHEAD_S
    signals = {index: store.read_hourly_means(state, name, *span_s) for name, index in state.indices.items()}
    return privacy_filter.build_signal_matrix([signals.get(index) for index in range(SIGNAL_CHANNEL_COUNT)])
