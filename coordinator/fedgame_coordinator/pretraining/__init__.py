"""Pretraining of the frozen base on simulated charging sites."""
