"""The two files by which nodes and clients find the leader of a served directory, and get in.

The *contact* says where the leader listens. Each leader writes it once it is ready, and removes it
when it exits, so one that was killed leaves a stale contact behind. The *secret* is the key that
the leader admits. It stays the same from one leader to the next. Only the owner can read either.
"""

import errno
import json
import os
import re
from contextlib import suppress
from typing import NamedTuple

from flux_common.errors import invalid

CONTACT_FILE = "contact"
SECRET_FILE = "secret"

_KEY_PAIR = re.compile(rb"\s*([!-~]{40})\s+([!-~]{40})\s*")


class Contact(NamedTuple):
    host: str
    pid: int
    #: Counts the leaders that this directory has had.
    epoch: int
    #: For clients on the leader's host.
    local_uri: str
    #: For nodes that join, as ``tcp://ADDRESS:PORT``.
    overlay_address: str
    #: For clients on other hosts, as ``tcp://ADDRESS:PORT``.
    door_address: str
    #: The leader's CURVE key, in Z85.
    public_key: str


def read_contact(directory: str) -> Contact:
    """Raises ``FileNotFoundError`` if there is none. The leader that it names may have died."""
    path = os.path.join(directory, CONTACT_FILE)
    try:
        # NFS may remember that the file was missing, until its directory is opened.
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        with open(path, "rb") as file:
            fields = json.load(file)
        # A copy must not lead to the original's leader. Other hosts may lack the path it names.
        if os.path.isdir(home := fields["directory"]) and not os.path.samefile(home, directory):
            raise FileNotFoundError
        # A later release may add fields.
        return Contact(*(fields[name] for name in Contact._fields))
    except FileNotFoundError:
        raise _no_leader(directory) from None
    except (ValueError, KeyError, TypeError):
        raise invalid(f"{path} is not a contact file that 'flux serve' wrote") from None


def write_contact(directory: str, contact: Contact) -> None:
    fields = contact._asdict() | {"directory": os.path.realpath(directory)}
    _replace(os.path.join(directory, CONTACT_FILE), json.dumps(fields).encode())


def remove_contact(directory: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(directory, CONTACT_FILE))


def join_secret(directory: str, create: bool = False) -> tuple[bytes, bytes]:
    """The public and the secret CURVE key, in Z85, that joining nodes and remote clients use.

    With ``create``, a missing pair is made. Only the holder of the directory's lock may do that.
    """
    path = os.path.join(directory, SECRET_FILE)
    if create and not os.path.exists(path):
        import zmq

        _replace(path, b"\n".join(zmq.curve_keypair()))
    try:
        with open(path, "rb") as file:
            pair = _KEY_PAIR.fullmatch(file.read())
    except OSError as error:
        raise OSError(error.errno, f"cannot read the secret {path}: {error.strerror}") from None
    if not pair:
        raise invalid(f"{path} does not hold a pair of keys: remove it while no leader runs")
    return pair[1], pair[2]


def _no_leader(directory: str) -> OSError:
    if not os.path.isdir(directory):
        sentence = f"the directory {directory} does not exist"
    elif os.path.exists(os.path.join(directory, SECRET_FILE)):
        sentence = f"{directory} has no leader now: start one with 'flux serve {directory}'"
    else:
        sentence = f"{directory} is not served: see 'flux serve --help'"
    return OSError(errno.ENOENT, sentence)


def _replace(path: str, line: bytes) -> None:
    """Readers see the old file or the whole new one, even after a crash of this host."""
    draft = f"{path}.new"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(line + b"\n")
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
