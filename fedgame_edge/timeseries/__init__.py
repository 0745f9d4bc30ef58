"""Time series, resampling, and the computation of a site's load from meter readings and imports. No I/O."""
