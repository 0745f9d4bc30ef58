"""MQTT, TLS, URLs and the enrollment client. The station and the coordinator both use this package."""
