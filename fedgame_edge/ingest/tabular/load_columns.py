"""Selects the channels of a time series whose signed sum is each station's load.

Channels with a unit, or a keyword for power or energy, are grouped by subject. If a group has several candidates, such
as power and a register, they must agree. A table without such channels has one column for each station.
"""

import contextlib
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fedgame_edge.ingest.tabular import unit_inference
from fedgame_edge.ingest.tabular.headers import DIRECTIONS, QUANTITIES, UNITS, Header, Tag
from fedgame_edge.ingest.tabular.read_options import AmbiguousError, Choice, build_column_choices
from fedgame_edge.ingest.tabular.sampling_intervals import infer_sampling_pattern
from fedgame_edge.ingest.tabular.series_reader import Channel, SeriesSchema, Trace
from fedgame_edge.ingest.tabular.unit_inference import ChangeStatistics, LoadTerm, get_explicit_unit, group_by_station
from fedgame_edge.ingest.tabular.value_types import Column
from fedgame_edge.timeseries.resampling import Spans
from fedgame_edge.util.errors import InputError

_COMPARISON_ROWS = 5000
_RELATIVE_TOLERANCE = 0.05
_LOAD_TAGS = QUANTITIES | Tag.VALUE | Tag.TOTAL | Tag.NET | Tag.PART
type Candidate = list[LoadTerm]  # one way to compute a station's load
type Formula[T] = list[tuple[int, T]]  # pairs of a sign and a column or channel, to be summed


def format_formula(formula: Formula[Column]) -> str:
    """Format a signed sum of columns in the syntax of --column."""
    return "".join(("+" if sign > 0 else "-") + column.reference for sign, column in formula).removeprefix("+")


def find_formulas[T: (Column, Channel)](items: list[T], signed: Collection[T]) -> list[Formula[T]]:
    """Return the signed sums of `items` that could be one station's load by their headers, the simplest first.

    Load is import minus export. A total outranks its phases or tariffs. `signed` are the items that have negative
    values, and so are already net.
    """

    def select_columns(candidates: list[T], tags: Tag) -> list[T]:
        return [item for item in candidates if item.header.has_tag(tags)]

    outflows = [item for item in items if item.header.is_outflow]
    inflows = [item for item in items if item not in outflows]
    net = [item for item in inflows if item in signed or item.header.has_tag(Tag.NET)]
    imports, consumed = select_columns(inflows, Tag.IMPORT), select_columns(inflows, Tag.CONSUMPTION)
    exports = select_columns(outflows, Tag.EXPORT | Tag.OUTPUT)
    produced = [item for item in outflows if item not in exports]
    if net and outflows:
        return _build_sum_formulas(net, 1)
    if not inflows:
        return _build_sum_formulas(exports or produced, -1 if select_columns(items, Tag.EXPORT | Tag.PRODUCTION) else 1)

    # Grid import and export outrank consumption and production behind the meter.
    if imports:
        inflows, outflows = imports, exports or ([] if consumed else produced)
    else:
        outflows = produced if consumed and produced else exports
    added, subtracted = _build_sum_formulas(inflows, 1), _build_sum_formulas(outflows, -1)
    return [each + subtracted[0] for each in added] + [added[0] + each for each in subtracted[1:]]


def _build_sum_formulas[T: (Column, Channel)](items: list[T], sign: int) -> list[Formula[T]]:
    totals = [item for item in items if not item.header.has_tag(Tag.PART)]
    subjects: set[str] = {item.header.subject for item in items if item not in totals}
    # Beside a tariff column, a column with a different subject is another tariff.
    if not totals or (subjects and all(item.header.subject not in {"", *subjects} for item in totals)):
        return [[(sign, item) for item in items]]
    return [[(sign, item)] for item in sorted(totals, key=lambda item: item.header.has_tag(Tag.REGISTER | Tag.TOTAL))]


def find_load_terms(traces: list[Trace], schema: SeriesSchema) -> list[LoadTerm]:
    channels = list(dict.fromkeys(trace.channel for trace in traces))
    named = schema.parser.options.value_columns
    if named and not schema.labels:
        return [LoadTerm(Channel(column), sign) for sign, column in schema.sheet.parse_column_expression(named)]
    channels = [channel for channel in channels if not _is_other_quantity(channel)]
    measured = _select_load_channels(channels, traces)
    if not measured:
        return _find_unitless_terms(channels, traces, schema)
    groups = _resolve_total_group(_group_by_subject(measured), traces)
    if len(groups) > 1 and schema.stations and not schema.labels:
        candidates = [[LoadTerm(channel)] for group in groups for channel in group]
        raise _build_load_error(candidates, "several columns could be the load")
    terms = [term for group in groups for term in _select_group_terms(group, len(groups) > 1, traces, schema)]
    _require_distinct_names(groups)
    return terms


def _is_other_quantity(channel: Channel) -> bool:
    """A keyword alone does not exclude a possible station name, such as "Water Street"."""
    header = channel.header
    is_other_sensor = channel.label and not header.unit and (header.is_other_quantity or not header.has_tag(QUANTITIES))
    if header.has_other_unit or is_other_sensor:
        return True
    if not header.subject or header.has_quantity:
        is_number = header.has_tag(Tag.IDENTIFIER) and not header.unit and not header.has_tag(QUANTITIES)
        is_name = bool(header.unit and header.subject) and not (
            header.last_word_tags & Tag.OTHER or header.tags & QUANTITIES
        )
        return (header.has_tag(Tag.OTHER) and not is_name) or is_number
    return bool(header.last_word_tags & (Tag.OTHER | Tag.IDENTIFIER))


def _select_load_channels(channels: list[Channel], traces: list[Trace]) -> list[Channel]:
    """Empty columns and extremes are selected only if there is no alternative."""

    def is_explicit(header: Header) -> bool:
        ends_in_quantity = bool(header.last_word_tags & (Tag.POWER | Tag.ENERGY))
        return bool(header.unit) or (header.has_tag(QUANTITIES) and (not header.subject or ends_in_quantity))

    with_quantity = [channel for channel in channels if channel.header.has_quantity]
    if len(with_quantity) < len(channels) and not any(is_explicit(channel.header) for channel in with_quantity):
        with_quantity = []
    with_value = [channel for channel in channels if channel.header.has_tag(Tag.VALUE) and not channel.header.subject]
    measured = with_quantity or with_value
    means = [channel for channel in measured if not channel.header.has_tag(Tag.EXTREME) or channel.header.subject]
    if measured and not means:
        cause = "it has only maxima or minima, and no mean power or energy"
        raise _build_load_error([[LoadTerm(channel)] for channel in measured], cause)
    nonempty = {trace.channel for trace in traces if np.isfinite(trace.value).any()}
    known = {channel.header.subject for channel in means if channel in nonempty}
    kept = [each for each in means if each in nonempty or each.header.is_outflow or each.header.subject not in known]
    mean_subjects = {each.header.subject for each in kept if not each.header.has_tag(Tag.EXTREME)}
    return [each for each in kept if not each.header.has_tag(Tag.EXTREME) or each.header.subject not in mean_subjects]


def _group_by_subject(channels: list[Channel]) -> list[list[Channel]]:
    """A channel without a subject measures the site, and outranks those of its chargers or generators."""
    by_subject: dict[str, list[Channel]] = {}
    for channel in channels:
        header = channel.header
        is_plain_name = header.words and not header.has_tag(_LOAD_TAGS)
        by_subject.setdefault(header.name.casefold() if is_plain_name else header.subject, []).append(channel)
    groups = list(by_subject.values())
    outflows = [group for group in groups if all(channel.header.is_outflow for channel in group)]
    differ_in_kind = len({group[0].header.is_energy for group in groups}) == 2
    is_one_meter = len(groups) == 2 and (len(outflows) == 1 or differ_in_kind)
    site = by_subject.get("", [])
    imports = [group for group in groups if any(channel.header.has_tag(Tag.IMPORT) for channel in group)]
    exports = [channel for group in outflows for channel in group if channel.header.has_tag(Tag.EXPORT)]
    # A single import is the grid connection, regardless of its subject. Consumption includes solar self-supply.
    if len(imports) == 1 and (site or exports) and all(channel.header.has_tag(DIRECTIONS) for channel in site):
        exports = [channel for channel in site if channel.header.has_tag(Tag.EXPORT)] or exports
        site = imports[0]
    is_total = site not in imports and not outflows and all(channel.header.has_tag(Tag.TOTAL) for channel in site)
    if site and site not in outflows and not is_total:
        if all(channel.header.has_tag(Tag.PART) and channel.header.has_tag(DIRECTIONS) for channel in site):
            return [[channel for channel in channels if channel.header.has_tag(DIRECTIONS)]]
        others = exports if imports else [channel for group in outflows for channel in group]
        return [site + [channel for channel in others if channel not in site]]
    return [channels] if is_one_meter else groups


def _resolve_total_group(groups: list[list[Channel]], traces: list[Trace]) -> list[list[Channel]]:
    """Drop a total that equals the sum of the stations. Any other total is the site's load."""
    totals = [group for group in groups if group[0].header.has_tag(Tag.TOTAL) or group[0].header.words == ("sum",)]
    totals = [group for group in totals if not group[0].header.subject]
    others = [group for group in groups if group not in totals]
    if not totals or not others:
        return groups

    def compute_total(group: list[Channel]) -> float:
        values = (trace.value[:_COMPARISON_ROWS] for trace in traces if trace.channel == group[0])
        return sum(float(np.nansum(value)) for value in values) * UNITS[group[0].header.unit or "kw"]

    total = compute_total(totals[0])
    equals_sum = abs(total - sum(map(compute_total, others))) <= _RELATIVE_TOLERANCE * abs(total)
    return others if equals_sum and len(others) > 1 else totals[:1]


def _find_unitless_terms(channels: list[Channel], traces: list[Trace], schema: SeriesSchema) -> list[LoadTerm]:
    """By default, only a table without durations or counters has one column of kW for each station."""
    channels = [channel for channel in channels if not (len(channels) > 1 and channel.column.is_row_counter)]
    channels = [channel for channel in channels if channel.column.values or channel.column.header.text]
    channels = [channel for channel in channels if not channel.column.is_serial_number]
    if not channels:
        raise InputError("it has no column of power or energy: if one is, name it with --column power=HEADER")
    is_fleet = len(channels) > 1 and not schema.stations and all(channel.header.name for channel in channels)
    has_unit = get_explicit_unit(channels[0], schema.parser)
    if len(channels) == 1 and (has_unit or not schema.durations):
        return [LoadTerm(channels[0], station="" if schema.stations else _get_station_name(channels[0]))]
    statistics = (ChangeStatistics.from_traces([trace]) for trace in traces if trace.channel in channels)
    if is_fleet and (has_unit or not (schema.durations or any(each.is_probable_counter(True) for each in statistics))):
        groups = _resolve_total_group([[channel] for channel in channels], traces)
        _require_distinct_names(groups)
        return [LoadTerm(channel, 1, _get_station_name(channel), is_station_column=True) for (channel,) in groups]

    texts = [channel.column.reference for channel in channels[:3]]
    choices = [each for role in ("energy", "power") for each in build_column_choices("{!r} is " + role, role, texts)]
    if is_fleet:
        choices[3:3] = [Choice(f"each column is a station, in {unit}", {"unit": unit}) for unit in ("kWh", "kW")]
    raise AmbiguousError("no header states whether its values are power or energy", choices)


def _get_station_name(channel: Channel) -> str:
    return channel.label.removesuffix(" (kW)").removesuffix(" (kWh)") or channel.header.name


def _require_distinct_names(groups: list[list[Channel]]) -> None:
    for name, count in Counter(_get_station_name(group[0]) for group in groups).items():
        if count > 1:
            raise InputError(f"two columns are both named {name!r}")


def _select_group_terms(group: list[Channel], is_fleet: bool, traces: list[Trace], schema: SeriesSchema) -> Candidate:
    signed = {trace.channel for trace in traces if trace.channel in group and np.any(trace.value[:99_999] < -0.1)}
    kinds = ([channel for channel in group if channel.header.is_energy == is_energy] for is_energy in (False, True))
    formulas = (formula for channels in filter(None, kinds) for formula in find_formulas(channels, signed))
    candidates = [[LoadTerm(channel, sign) for sign, channel in formula] for formula in formulas]
    candidates = [terms for terms in candidates if terms[0].sign > 0] or candidates
    candidates = [terms for terms in candidates if get_explicit_unit(terms[0].channel, schema.parser)] or candidates
    candidates.sort(key=lambda terms: not (terms[-1].sign < 0 or terms[0].channel in signed))

    chosen = candidates[0] if len(candidates) == 1 else _select_consistent_candidate(candidates, traces, schema)
    if not chosen and not schema.labels:
        raise _build_load_error(candidates, "its columns of power and energy do not agree")
    has_subject = any(map(str.isalpha, candidates[0][0].channel.header.subject))
    if chosen and not is_fleet and (schema.stations or not has_subject):
        return chosen
    offered = [chosen] if chosen else candidates  # no option selects a label, so each becomes a station
    return [term._replace(station=_get_station_name(terms[0].channel)) for terms in offered for term in terms]


def _select_consistent_candidate(
    candidates: list[Candidate], traces: list[Trace], schema: SeriesSchema
) -> Candidate | None:
    """Return the first candidate if another confirms it. Energy outranks undersampled power that deviates."""
    read = [(terms, _compute_sample_spans(terms, traces, schema)) for terms in candidates]
    readable = [(terms, spans) for terms, spans in read if spans]
    if len(readable) < 2:
        return readable[0][0] if readable else candidates[0]
    first, first_spans = readable[0]
    ratios = [(terms, _compute_energy_ratio(spans, first_spans)) for terms, spans in readable[1:]]
    if any(abs(ratio - 1) <= _RELATIVE_TOLERANCE for _, ratio in ratios):
        return first
    is_power = not first[0].channel.header.is_energy
    is_unitless = get_explicit_unit(first[0].channel, schema.parser) is None
    for terms, ratio in ratios:
        if is_power and terms[0].channel.header.is_energy:
            if 0.5 <= ratio <= 2:
                return terms if sum(len(spans.kwh) for spans in first_spans) >= 12 else first
            if is_unitless and 0.5 <= ratio * 1000 <= 2:
                return terms
            if is_unitless and 0.5 <= ratio / 1000 <= 2:
                return first
    return None


def _compute_sample_spans(terms: list[LoadTerm], traces: list[Trace], schema: SeriesSchema) -> list[Spans] | None:
    """Return each station's spans, or None if `terms` cannot be read without further options."""
    channels = {term.channel for term in terms}
    term_traces = [trace.select_rows(slice(_COMPARISON_ROWS)) for trace in traces if trace.channel in channels]
    default_unit = "kwh" if terms[0].channel.header.is_energy else "kw"
    terms = [term._replace(unit=get_explicit_unit(term.channel, schema.parser) or default_unit) for term in terms]
    with contextlib.suppress(InputError):
        stations = []
        for parts in group_by_station(term_traces, unit_inference.infer_units(terms, term_traces, schema)).values():
            sampling = infer_sampling_pattern([part.trace for part in parts], schema)
            stations.append(unit_inference.compute_station_spans(parts, sampling, Counter()))
        return stations if any(len(spans.kwh) for spans in stations) else None
    return None


def _compute_energy_ratio(numerators: list[Spans], denominators: list[Spans]) -> float:
    """Return the ratio of the energies over their common time range, or 1 if there is too little data."""
    totals, row_count = [0.0, 0.0], 0
    for pair in zip(numerators, denominators, strict=False):
        if not all(len(spans.kwh) for spans in pair):
            continue
        first_s = max(spans.start_s[0] for spans in pair)
        last_s = min(spans.end_s[-1] for spans in pair)
        for side, spans in enumerate(pair):
            overlap_s = np.minimum(spans.end_s, last_s) - np.maximum(spans.start_s, first_s)
            totals[side] += float(np.abs(spans.kwh) @ (overlap_s.clip(0) / (spans.end_s - spans.start_s)))
        row_count += min(len(spans.kwh) for spans in pair)
    return 1 if row_count < 3 or max(totals) < 1 else totals[0] / max(totals[1], 1e-9)


def _build_load_error(candidates: list[Candidate], cause: str) -> AmbiguousError:
    choices = []
    for terms in candidates:
        text = format_formula([(term.sign, term.channel.column) for term in terms])
        role = "energy" if terms[0].channel.header.is_energy else "power"
        choices += build_column_choices("the load is {!r}", role, [text])
    return AmbiguousError(cause, choices)


def read_series(
    schema: SeriesSchema, skipped: Counter[str], lenient: bool = False
) -> tuple[SeriesSchema, list[Trace], list[LoadTerm]]:
    """Select the load columns from the sample, so that only they are parsed. Select labels after all rows."""
    terms: list[LoadTerm] = []
    if not schema.labels:
        sample = schema.read_traces(schema.sheet.sample, Counter(), lenient=True)
        if not sample:  # a strict read raises the cause
            return schema, schema.read_traces(schema.sheet.sample, Counter(), lenient), []
        terms = find_load_terms(sample, schema)
        schema = replace(schema, values=list(dict.fromkeys(term.channel.column for term in terms)))
    schema.parser.require_unambiguous_numbers(schema.values)
    traces = schema.read_traces(schema.sheet.iterate_rows(), skipped, lenient)
    if schema.labels and traces:
        terms = find_load_terms(traces, schema)
    return schema, traces, terms
