"""Human review of stored calls, and the calibration and failure rates computed from its labels."""
