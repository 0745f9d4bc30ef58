"""Corrects the timestamps of a charger's messages from their receive times.

A timestamp in the future, or older than any backlog can be, proves that the clock is wrong. A delay of hours has two
possible causes: in the backlog of a charger that was offline the delay decreases from message to message, and with a
slow clock it stays constant. So a late event is pending until the next message, unless it is evidently part of a
backlog: its timestamp is in the message gap that has just ended, or its register value is stale.
"""

from dataclasses import replace
from datetime import tzinfo
from typing import Any, NamedTuple

from fedgame_edge.ingest.tabular.time_zones import WallClock
from fedgame_edge.ingest.tabular.timestamps import parse_time
from fedgame_edge.schema.checkpoints import ChargerClock, MessageDelay, OcppEvent, ReceivedEvent
from fedgame_edge.timeseries.load_series import DAY_S

MAX_BACKLOG_S = 60 * DAY_S
CLOCK_TOLERANCE_S = 300  # a clock that is ahead by less counts as correct
MAX_LIVE_DELAY_S = 1200  # likewise if behind: some chargers label a 15-minute interval with its start
MIN_COMPARISON_GAP_S = 30  # the delays of messages that are closer together are not compared
BACKLOG_WINDOW_S = 120  # a backlog is accepted for this long; then its delay must decrease again
MAX_PENDING_S = DAY_S
MAX_PENDING_EVENTS = 100


def parse_timestamp(value: Any, zone: tzinfo | None, received_s: float) -> float | None:
    """Return Unix time, or None. A `value` with no offset is local time, unless only UTC matches `received_s`."""
    if value is None:
        return None
    try:
        timestamp = parse_time(str(value), "ymd")
        if timestamp.is_utc:
            return timestamp.seconds
        local_s, second_pass_s = WallClock(zone).to_utc_s(timestamp)
    except (ValueError, OverflowError, OSError):
        return None
    for time_s in (local_s, local_s + second_pass_s, timestamp.seconds):
        if abs(time_s - received_s) <= CLOCK_TOLERANCE_S:
            return time_s
    return local_s


class TimedEvent(NamedTuple):
    event: OcppEvent  # all its timestamps are set and corrected
    received_s: float
    clock_error_s: float  # the error that was subtracted from them


def process_event(clock: ChargerClock, event: OcppEvent, received_s: float, is_stale: bool) -> list[TimedEvent]:
    """Return the events whose times are now known, in the order of receipt."""
    if clock.is_checked and received_s - clock.last_received_s > CLOCK_TOLERANCE_S:  # a backlog may follow this gap
        clock.backlog_from_s = clock.last_received_s - CLOCK_TOLERANCE_S
        clock.backlog_until_s = received_s + BACKLOG_WINDOW_S
    clock.last_received_s = max(clock.last_received_s, received_s)
    received = ReceivedEvent(event, received_s)
    pending = clock.pending_events
    is_overdue = len(pending) >= MAX_PENDING_EVENTS or (pending and received_s - pending[0].received_s > MAX_PENDING_S)
    overdue = release_pending_events(clock) if is_overdue else []
    stated_s = event.newest_s
    if stated_s is None:
        # The result with a transaction id must stay after the start call that it answers.
        if clock.pending_events and (event.transaction or event.samples or event.starts_session):
            clock.pending_events.append(received)
            return overdue
        return [*overdue, _correct_event_times(clock, received)]
    if _is_live_message(clock, stated_s, received_s):
        return [*overdue, *_process_live_event(clock, received, stated_s)]
    return [*overdue, *_process_late_event(clock, received, stated_s, is_stale)]


def release_pending_events(clock: ChargerClock) -> list[TimedEvent]:
    """Accept the pending events with the current clock error."""
    released = [_correct_event_times(clock, received) for received in clock.pending_events]
    clock.pending_events = []
    return released


def _is_live_message(clock: ChargerClock, stated_s: float, received_s: float) -> bool:
    """A timestamp that is too old for a backlog also counts as live: it gives the clock error."""
    delay_s = received_s - stated_s + clock.current_error_s
    if not MAX_LIVE_DELAY_S < delay_s <= MAX_BACKLOG_S:
        return True
    # A fast clock has been corrected, unless this is a backlog whose age equals the clock error.
    return _is_on_time(received_s - stated_s) and not _is_backlog_after_gap(clock, stated_s, received_s)


def _is_backlog_after_gap(clock: ChargerClock, stated_s: float, received_s: float) -> bool:
    return stated_s - clock.current_error_s >= clock.backlog_from_s and received_s <= clock.backlog_until_s


def _process_live_event(clock: ChargerClock, received: ReceivedEvent, stated_s: float) -> list[TimedEvent]:
    if clock.min_delay and _is_on_time(clock.min_delay.delay_s) and _is_on_time(received.received_s - stated_s):
        clock.is_wrong = False  # the pending event was the first one after the clock was corrected
    backlog = release_pending_events(clock)
    error_s = stated_s - received.received_s
    fits_known_error = clock.error_s != 0 and _is_on_time(clock.error_s - error_s)
    is_still_slow = clock.is_wrong and fits_known_error and error_s < -CLOCK_TOLERANCE_S
    clock.is_wrong = is_still_slow or not _is_on_time(-error_s)
    if clock.is_wrong and not fits_known_error:
        clock.error_s = error_s
    clock.is_checked = True
    clock.min_delay = None
    return [*backlog, _correct_event_times(clock, received)]


def _process_late_event(clock: ChargerClock, event: ReceivedEvent, stated_s: float, is_stale: bool) -> list[TimedEvent]:
    received_s, delay_s = event.received_s, event.received_s - stated_s
    clock.pending_events.append(event)
    if previous := clock.min_delay:
        elapsed_s = received_s - previous.received_s
        jitter_s = min(10 + 0.05 * elapsed_s, CLOCK_TOLERANCE_S)
        if elapsed_s >= MIN_COMPARISON_GAP_S and abs(delay_s - previous.delay_s) <= jitter_s:
            clock.is_wrong = not _is_on_time(delay_s)
            if clock.is_wrong:
                clock.error_s = -min(delay_s, previous.delay_s)
            clock.is_checked = True
            clock.min_delay = None
            return release_pending_events(clock)
        if delay_s < previous.delay_s - jitter_s:  # the delay decreases, so this is a backlog
            clock.min_delay = MessageDelay(received_s, delay_s)
            clock.backlog_from_s = 0
            clock.backlog_until_s = received_s + BACKLOG_WINDOW_S
            return release_pending_events(clock)
    # An old minimum belongs to another outage, or to another setting of the clock.
    if previous is None or (received_s - previous.received_s > BACKLOG_WINDOW_S and not is_stale):
        clock.min_delay = MessageDelay(received_s, delay_s)
    is_backlog = _is_backlog_after_gap(clock, stated_s, received_s) and not _is_on_time(delay_s)
    return release_pending_events(clock) if len(clock.pending_events) == 1 and (is_backlog or is_stale) else []


def _correct_event_times(clock: ChargerClock, received: ReceivedEvent) -> TimedEvent:
    event, received_s = received.event, received.received_s
    error_s = clock.current_error_s if event.newest_s is not None else 0
    samples = [replace(sample, time_s=_correct_time_s(clock, sample.time_s, received_s)) for sample in event.samples]
    if event.time_s is None and samples:
        time_s = max(sample.time_s or 0 for sample in samples)
    else:
        time_s = _correct_time_s(clock, event.time_s, received_s)
    return TimedEvent(replace(event, time_s=time_s, samples=samples), received_s, error_s)


def _correct_time_s(clock: ChargerClock, stated_s: float | None, received_s: float) -> float:
    """Correct each timestamp separately, because the clock may have been set between two of one message."""
    if stated_s is None:
        return received_s
    for error_s in (clock.current_error_s, 0, clock.error_s):
        if -CLOCK_TOLERANCE_S <= received_s - (stated_s - error_s) <= MAX_BACKLOG_S:
            return stated_s - error_s
    return received_s


def _is_on_time(delay_s: float) -> bool:
    return -CLOCK_TOLERANCE_S <= delay_s <= MAX_LIVE_DELAY_S
