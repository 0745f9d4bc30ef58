"""Converts databases and model packages from earlier formats."""
