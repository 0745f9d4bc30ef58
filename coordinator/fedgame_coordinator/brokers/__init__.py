"""Configuration and supervision of MQTT brokers: Mosquitto, RabbitMQ and the embedded broker."""
