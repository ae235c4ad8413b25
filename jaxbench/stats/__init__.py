"""Pure functions that compute confidence intervals and verdicts from samples."""
