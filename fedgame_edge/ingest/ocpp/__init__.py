"""Conversion of OCPP messages to readings, and the relay that logs the messages."""
