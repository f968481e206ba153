"""Sepsis cohorts from the raw tables of MIMIC-III and MIMIC-IV."""

from .load import load_mimic

__all__ = ["load_mimic"]
