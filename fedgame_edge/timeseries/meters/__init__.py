"""Converts live meter readings to load, and handles registers, wrong clocks, gaps and replaced meters."""
