"""The types that a station stores, sends or reports. Each has explicit keys, which never change."""
