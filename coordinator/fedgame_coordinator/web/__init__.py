"""The fleet page and the HTTP API."""
