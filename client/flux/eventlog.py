"""The entries of eventlogs (RFC 18)."""

from flux.job.event import EventLogEvent

__all__ = ["EventLogEvent"]
