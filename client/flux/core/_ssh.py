"""Reaches a broker on another host, with ssh as the relay: it runs ``flux relay`` there."""

import os
import re
import shlex
import socket
import sysconfig

from flux.core import _relay
from flux_common.errors import describe, invalid

# No user or host starts with a dash, so none can pass for an option of ssh.
_AUTHORITY = re.compile(r"(\w[\w.@-]*@)?(?:(\w[\w.-]*)|\[([0-9a-fA-F:.]+)\])(?::([0-9]{1,5}))?")
# Ctrl-C is for the program that we serve, which may still need its connection. ssh stays in our
# process group all the same, so that it can ask for a password.
_IGNORING_CTRL_C = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "flux"]


def relay(authority: str, path: str, *options: str) -> socket.socket:
    """A socket that leads to the broker. Closing it ends ssh."""
    command = _command(authority, ["relay", *options, "--", path])
    try:
        return _relay.start(command, "ssh did not start flux relay")
    except OSError as error:
        sentence = f"Unable to connect to Flux on {authority}: {describe(error)}"
        raise OSError(error.errno, sentence) from None


def remote_flux() -> list[str]:
    """Clusters share their file systems, so flux is most likely where ours is."""
    if named := os.environ.get("FLUX_SSH_RCMD"):
        return [shlex.quote(named)]
    return ["env", f'PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"', "flux"]


def _command(authority: str, words: list[str]) -> list[str]:
    if not (match := _AUTHORITY.fullmatch(authority)):
        raise invalid(f"{authority!r} in a URI is not [USER@]HOST[:PORT]")
    user, name, address, port = match.groups()
    return [
        *_IGNORING_CTRL_C,
        os.environ.get("FLUX_SSH") or "ssh",
        *(["-p", port] if port else []),
        f"{user or ''}{name or address}",
        " ".join([*remote_flux(), shlex.join(words)]),
    ]
