"""Reads load and signals from files and live sources."""
