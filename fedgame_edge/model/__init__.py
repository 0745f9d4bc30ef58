"""Model packages and forecasting with them, independent of the network's architecture. No I/O."""
