"""The one way to the data: `rows.reduce(block_fn, *args, merge=...)`."""

from jaxreg.rows.base import Block, Rows, View, add, sparse_safe, traceable
from jaxreg.rows.device import DeviceRows
from jaxreg.rows.host import HostRows, collect
from jaxreg.rows.placement import held, placed, rows_of

__all__ = [
    "Block",
    "DeviceRows",
    "HostRows",
    "Rows",
    "View",
    "add",
    "collect",
    "held",
    "placed",
    "rows_of",
    "sparse_safe",
    "traceable",
]
