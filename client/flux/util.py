"""Durations (RFC 23), dates, and dotted keys in nested dictionaries."""

from typing import TYPE_CHECKING

from flux_common.formats.fields import get_treedict as get_treedict
from flux_common.formats.fields import set_treedict as set_treedict
from flux_common.formats.units import fsd as fsd
from flux_common.formats.units import parse_fsd as parse_fsd

if TYPE_CHECKING:
    from datetime import datetime


def parse_datetime(string: str, now: "datetime | None" = None) -> "datetime":
    """A moment such as ``-6h``, ``+30m``, ``yesterday``, ``2030-06-21 6am`` or ``last Monday``."""
    from flux._dates import parse

    return parse(string, now)
