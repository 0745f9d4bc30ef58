"""Runs a whole fleet on one machine: the backtest, its report, and the demo."""
