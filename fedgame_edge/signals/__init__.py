"""A station's signals, such as prices: their sources, sync schedule, monitoring and privacy filter."""
