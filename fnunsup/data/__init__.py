"""Data sets, standardisation, and the conversion of users' arrays to checked tensors."""

from fnunsup.data import augment, splits, standardize
from fnunsup.data._csv import read_table
from fnunsup.data.arrays import as_matrix, as_tensors
from fnunsup.data.auditing import audit
from fnunsup.data.sets import FASHION_CLASSES, Dataset, digits, fashion_mnist, fleet
from fnunsup.data.windowing import Windows, segments, windows

__all__ = [
    "FASHION_CLASSES",
    "Dataset",
    "Windows",
    "as_matrix",
    "as_tensors",
    "audit",
    "augment",
    "digits",
    "fashion_mnist",
    "fleet",
    "read_table",
    "segments",
    "splits",
    "standardize",
    "windows",
]
