"""A station's health warnings, and the `status` and `doctor` reports."""
