"""Recorded scores on the test days. They apply unless a new run of a reference forecaster scores better."""

from typing import NamedTuple


class RecordedScores(NamedTuple):
    lightgbm_pooled: float
    chronos_2: float
    first_release: float  # this project's release 0.1.0


# Scaled QS, by fleet file and horizon.
SHORT_TERM = {
    ("palo-alto-60min", 12): RecordedScores(0.2411, 0.2384, 0.2346),
    ("boulder-60min", 12): RecordedScores(0.3079, 0.3144, 0.2967),
    ("dundee-60min", 12): RecordedScores(0.2378, 0.2292, 0.2195),
    ("jpl-60min", 12): RecordedScores(0.1563, 0.1457, 0.1397),
    ("trondheim-60min", 12): RecordedScores(0.3216, 0.3335, 0.3091),
    ("shenzhen-60min", 12): RecordedScores(0.0573, 0.0512, 0.0521),
    ("palo-alto-5min", 6): RecordedScores(0.1125, 0.1364, 0.1153),
    ("dundee-5min", 6): RecordedScores(0.0882, 0.0853, 0.0781),
    ("jpl-5min", 6): RecordedScores(0.0446, 0.0490, 0.0418),
    ("palo-alto-5min", 12): RecordedScores(0.1681, 0.1923, 0.1689),
    ("dundee-5min", 12): RecordedScores(0.1318, 0.1241, 0.1156),
    ("jpl-5min", 12): RecordedScores(0.0655, 0.0695, 0.0612),
    ("palo-alto-15min", 96): RecordedScores(0.2659, 0.2658, 0.2543),
    ("dundee-15min", 96): RecordedScores(0.2676, 0.2641, 0.2521),
    ("jpl-15min", 96): RecordedScores(0.1731, 0.1688, 0.1584),
}


class BestPeer(NamedTuple):
    """The best of the daily profile, OpenSTEF, pooled LightGBM and Chronos-2, a day ahead and with no signal."""

    scaled_qs: float
    portfolio_error: float


DAY_AHEAD = {
    "palo-alto-60min": BestPeer(0.2402, 0.341),
    "boulder-60min": BestPeer(0.3117, 0.487),
    "dundee-60min": BestPeer(0.2548, 0.311),
    "jpl-60min": BestPeer(0.1627, 0.369),
    "trondheim-60min": BestPeer(0.3440, 0.410),
    "shenzhen-60min": BestPeer(0.0648, 0.071),
    "solar-60min": BestPeer(0.2183, 0.343),
}
