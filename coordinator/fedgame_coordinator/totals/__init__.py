"""Sums the forecasts that sites share: tomorrow's total with its quantiles, and the sites at risk. No I/O."""
