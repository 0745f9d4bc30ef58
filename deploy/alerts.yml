# Prometheus alert rules for a fleet. They expect the scrape jobs `fedgame-coordinator` and `fedgame-station`.
# docs/monitoring.md describes them.
groups:
  - name: fedgame-coordinator
    rules:
      - alert: FedgameCoordinatorDown
        expr: up{job="fedgame-coordinator"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not answer. Check its service. Stations go on forecasting.

      - alert: FedgameCoordinatorNotServing
        expr: fedgame_serving == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The coordinator runs, but no uploads can arrive. The fleet page says why.

      - alert: FedgameNoRounds
        expr: time() - max without (model) (fedgame_last_round_timestamp_seconds) > 36 * 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No round has closed for a day and a half. Check that stations can reach the broker.

      - alert: FedgameSignalRanOut
        expr: fedgame_signal_end_timestamp_seconds < time()
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The signal {{ $labels.signal }} has no more values. Check the job that publishes it."

      - alert: FedgameSignalHasGap
        expr: fedgame_signal_gap_seconds > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The signal {{ $labels.signal }} has a gap in the next 48 hours. Publish the missing values."

  - name: fedgame-fleet
    rules:
      - alert: FedgameContractLimitAtRisk
        expr: fedgame_contract_chance_ratio >= 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.station }} has a {{ $value | humanizePercentage }} chance of passing its contract limit tomorrow."

      - alert: FedgameTotalImpaired
        expr: fedgame_total_problem
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.station }} impairs tomorrow's total: {{ $labels.problem }}. The fleet page has the details."

      - alert: FedgameMeterFault
        expr: fedgame_station_problem{problem=~"silent_meter|stuck_meter|duplicate_meter|wrong_unit|implausible_reading|wrong_clock|unreadable_source|stale_load"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.station }} reports {{ $labels.problem }}. Run `fedgame-edge status` on its gateway."

      # A new station's first upload may come before its first reading, and the next one comes a day later.
      - alert: FedgameNoLoad
        expr: fedgame_station_problem{problem="no_load"}
        for: 36h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.station }} has no load. Give it a meter, or import a file."

      - alert: FedgameStationAway
        expr: fedgame_station_problem{problem=~"late|silent|rejected"}
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.station }} is {{ $labels.problem }}. Run `fedgame-edge doctor` on its gateway."

      - alert: FedgameStationNeedsALook
        expr: fedgame_station_problem{problem!~"silent_meter|stuck_meter|duplicate_meter|wrong_unit|implausible_reading|wrong_clock|unreadable_source|stale_load|no_load|late|silent|rejected"}
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.station }} has the problem {{ $labels.problem }}. The fleet page says what to do."

  # For a site that scrapes its own station.
  - name: fedgame-station
    rules:
      - alert: FedgameStationDown
        expr: up{job="fedgame-station"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The station does not answer, so it gives no forecast. Check its service.

      - alert: FedgameForecastStale
        expr: fedgame_forecast_stale == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The station has had no reading for over an hour. Its page says why.

      - alert: FedgameSiteContractLimitAtRisk
        expr: fedgame_day_risk_chance_ratio{risk="contract_limit"} >= 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The site has a {{ $value | humanizePercentage }} chance of passing its contract limit {{ $labels.day }}."

      - alert: FedgameSiteWarning
        expr: fedgame_site_warnings{code!="short_history"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The station reports {{ $labels.code }}. Its page names the meter and the remedy."
