"""The connection to a broker, and its event loop."""

from typing import TYPE_CHECKING

from flux._lazy import lazy_attributes

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_attributes(globals(), {"handle": "", "watchers": ""})
