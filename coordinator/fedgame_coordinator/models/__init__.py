"""The forecasting networks in torch, and their export as model packages."""
