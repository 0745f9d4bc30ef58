"""Live sources of readings: MQTT, Modbus, followed log files and standard input."""
