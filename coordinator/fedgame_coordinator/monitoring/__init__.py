"""Fleet status, station problems and Prometheus metrics."""
