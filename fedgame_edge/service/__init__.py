"""The running station: lifecycle, configuration, scheduler, workers, forecast refresh and maintenance."""
