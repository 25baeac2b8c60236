"""Data sets, standardisation, and the conversion of users' arrays to checked tensors."""

from fnunsup.data import standardize
from fnunsup.data.arrays import as_matrix, as_tensors
from fnunsup.data.sets import Dataset, digits

__all__ = ["Dataset", "as_matrix", "as_tensors", "digits", "standardize"]
