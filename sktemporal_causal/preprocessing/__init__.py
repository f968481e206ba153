"""Transformers of patient histories. None lets a later reading change an earlier step."""

from .flatten import FlattenHistory
from .imputer import SequenceImputer
from .scaler import SequenceScaler
from .stepwise import StepTransformer

__all__ = ["FlattenHistory", "SequenceImputer", "SequenceScaler", "StepTransformer"]
