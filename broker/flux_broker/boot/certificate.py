"""CURVE key pairs, and the ZeroMQ certificate files (its RFC 4) that hold one."""

import errno
import os
import re
from dataclasses import dataclass, field

import zmq

from flux_common.errors import invalid
from flux_common.host.reading import read_text

_KEY = re.compile(r"""(public|secret)-key\s*=\s*["']([!-~]{40})["']""")
_MAX_CERTIFICATE = 64 << 10


@dataclass(frozen=True)
class Keys:
    """In Z85."""

    public: str
    secret: str = field(repr=False)

    @classmethod
    def generate(cls) -> "Keys":
        return cls(*(key.decode() for key in zmq.curve_keypair()))


def load(path: str) -> Keys:
    if os.stat(path).st_mode & 0o077:
        raise OSError(errno.EPERM, f"{path}: others have access to this secret key: chmod 600 it")
    try:
        lines = read_text(os.path.abspath(path), _MAX_CERTIFICATE).split("\n")
    except ValueError as error:
        raise invalid(str(error)) from None
    found = {key[1]: key[2] for line in lines if (key := _KEY.fullmatch(line.strip()))}
    try:
        if zmq.curve_public(found["secret"].encode()).decode() == found["public"]:
            return Keys(found["public"], found["secret"])
    except (KeyError, zmq.ZMQError):
        pass
    raise invalid(f"{path} does not hold a pair of CURVE keys: make one with 'flux keygen'")


def save(path: str, keys: Keys, metadata: dict[str, str]) -> None:
    for name, value in metadata.items():
        if not re.fullmatch(r"[\w$@.&+/-]+", name) or '"' in value or not value.isprintable():
            raise invalid(f"a certificate cannot hold the metadata {name!r}={value!r}")
    lines = [
        "# A secret CURVE certificate. Whoever can read it can join the instances that use it.",
        "metadata",
        *(f'    {name} = "{value}"' for name, value in metadata.items()),
        "curve",
        f'    public-key = "{keys.public}"',
        f'    secret-key = "{keys.secret}"',
    ]
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(descriptor, "w", encoding="utf-8") as file:
        if os.path.isfile(path):
            os.fchmod(descriptor, 0o600)
        file.write("\n".join(lines) + "\n")
