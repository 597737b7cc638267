"""Pickles of a ``ResourceSet`` from release 0.1 look for ``Share`` in ``flux._jobs.allocation``."""

import sys

from flux_common.formats import allocation

sys.modules[f"{__name__}.allocation"] = allocation
