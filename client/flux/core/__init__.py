"""The connection to a broker, and the event loop that runs a program's callbacks.

Read ``handle.py`` first. Under the handle, ``_connection`` moves bytes, ``_session`` matches
responses to requests, ``_mailbox`` keeps all other messages, and ``_reactor`` is the loop.
"""

from typing import TYPE_CHECKING

from flux._lazy import lazy_attributes

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_attributes(globals(), {}, "handle watchers")
