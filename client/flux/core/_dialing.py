"""Reaches the broker that a native URI names: ``local:///PATH`` or ``ssh://HOST/PATH``.

A path is taken as it stands: nothing in it is an escape, a query or shell syntax.
"""

import errno
import os
import socket

from flux_common.errors import invalid


def split(uri: str) -> tuple[str, str]:
    """The ``[USER@]HOST[:PORT]`` of a URI, empty if it is local, and its path."""
    scheme, _, rest = uri.partition("://")
    authority, slash, path = rest.partition("/")
    if scheme == "local" and rest:
        return "", rest
    if scheme == "ssh" and authority and path:
        return authority, slash + path
    examples = "local:///tmp/flux-x/local-0 or ssh://node1/tmp/flux-x/local-0"
    raise invalid(f"{uri} is not a Flux URI, such as {examples}")


def is_here(authority: str) -> bool:
    """Whether ssh would only lead back to this user on this machine."""
    ours = os.uname().nodename
    if authority in ("", ours, "localhost", "127.0.0.1"):
        return True
    # One name may be the other with a domain added.
    same = authority.partition(".")[0] == ours or ours.partition(".")[0] == authority
    return same and ":" not in authority


def enclosing() -> str:
    """The URI of the instance that we run in."""
    if uri := os.environ.get("FLUX_URI"):
        return uri
    sentence = "no Flux instance is running here (FLUX_URI is not set); try 'flux start'"
    raise FileNotFoundError(errno.ENOENT, f"Unable to connect to Flux: {sentence}")


def open_socket(url: str | bytes | None) -> socket.socket:
    """A connected, blocking socket. With no URI, to the instance that we run in."""
    authority, path = split(os.fsdecode(url) if url else enclosing())
    if is_here(authority):
        return open_local(path)
    from flux.core import _ssh

    return _ssh.relay(authority, path)


def open_local(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(True)  # The program may have called socket.setdefaulttimeout.
    try:
        connection.connect(path)
    except OSError as error:
        connection.close()
        missing = error.errno == errno.ENOENT
        problem = "was not found" if missing else f"failed: {error.strerror or error}"
        sentence = f"Unable to connect to Flux: broker socket {path} {problem}"
        raise OSError(error.errno or errno.ENAMETOOLONG, sentence) from None
    return connection
