"""The one way to the data: `rows.reduce(block_fn, *args, merge=...)`."""

from jaxreg.rows.base import Block, Rows, View, add, sparse_safe, traceable
from jaxreg.rows.host import HostRows, collect
from jaxreg.rows.placement import held, placed, rows_of
from jaxreg.rows.traced import TracedRows

__all__ = [
    "Block",
    "HostRows",
    "Rows",
    "TracedRows",
    "View",
    "add",
    "collect",
    "held",
    "placed",
    "rows_of",
    "sparse_safe",
    "traceable",
]
