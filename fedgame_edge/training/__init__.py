"""Local training, validation, calibration and differential privacy of a model's head. No I/O."""
