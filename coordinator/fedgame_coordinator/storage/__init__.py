"""The coordinator's database: settings, roster, round states, signals and shared forecasts."""
