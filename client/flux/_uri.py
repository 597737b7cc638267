"""Reaches the broker that a URI names."""

import errno
import os
import socket

from flux._errors import invalid


def open_socket(url: str | bytes | None) -> socket.socket:
    """A connected, blocking socket. With no URI, to the instance that we run in."""
    text = os.fsdecode(url or os.environ.get("FLUX_URI", ""))
    if not text:
        sentence = "no Flux instance is running here (FLUX_URI is not set); try 'flux start'"
        raise FileNotFoundError(errno.ENOENT, f"Unable to connect to Flux: {sentence}")
    if not text.startswith("local://"):
        raise invalid(f"{text} is not a Flux URI, such as local:///tmp/flux-x/local-0")
    return _open_local(text.removeprefix("local://"))


def _open_local(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError as error:
        connection.close()
        missing = error.errno == errno.ENOENT
        problem = "was not found" if missing else f"failed: {error.strerror or error}"
        sentence = f"Unable to connect to Flux: broker socket {path} {problem}"
        raise OSError(error.errno or errno.ENAMETOOLONG, sentence) from None
    return connection
