"""The one way to the data: `rows.reduce(block_fn, *args, merge=...)`."""

from jaxreg.rows.base import Block, Rows, add
from jaxreg.rows.device import DeviceRows
from jaxreg.rows.host import HostRows, collect
from jaxreg.rows.stream import StreamRows

__all__ = ["Block", "DeviceRows", "HostRows", "Rows", "StreamRows", "add", "collect"]
