"""Sessions from any sequence of plug states and any load, however short."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from fedgame_edge.timeseries.meters.readings import PlugState, ReadingKind
from fedgame_edge.timeseries.meters.session_detection import detect_sessions
from fedgame_edge.timeseries.resampling import SLOT_S
from fedgame_edge.timeseries.slot_series import FULL_COVERAGE, SlotSeries


@given(
    st.lists(st.sampled_from([np.nan, 0, 7, 11]), min_size=1, max_size=4),
    st.dictionaries(st.integers(0, 4 * SLOT_S), st.sampled_from(PlugState), min_size=1, max_size=5),
)
@example([0], {10: PlugState.PLUGGED_IN})
def test_sessions_have_at_most_the_energy_of_the_load(slots_kw, states_by_time_s):
    load = SlotSeries.create_empty(0, SLOT_S * len(slots_kw))
    load.kw[:] = slots_kw
    load.coverage[load.is_known()] = FULL_COVERAGE
    states = {ReadingKind.PLUG_STATE: np.array(sorted(states_by_time_s.items()), float).T}
    sessions = detect_sessions(states, load, 60, load.end_s + 1)
    assert (sessions.energy_kwh >= 0).all()
    assert sessions.energy_kwh.sum() <= load.compute_energy_kwh() + 1e-6
