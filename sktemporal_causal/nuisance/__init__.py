"""Regressions, propensities and cross-fitting, shared by estimators, scorers and diagnostics."""
