"""Simulated cohorts with known effects, and loaders of real ones."""
