"""Flux's named numbers."""

from flux_common.constants import *  # noqa: F403
