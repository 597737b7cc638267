"""What a broker and the process of a user's module say on their control socket.

The broker sends ``Load``. The process answers ``Started``, then ``Running`` once the module serves
requests, and at last ``Ended``. The broker hangs up after that, or earlier to make the module stop.
"""

from typing import NamedTuple

from flux_common.protocol.messages import Codec


class Load(NamedTuple):
    name: str
    path: str
    args: list[str]
    uri: str


class Started(NamedTuple):
    pid: int


class Running(NamedTuple):
    pass


class Ended(NamedTuple):
    failure: str | None


ModuleReport = Started | Running | Ended
REPORTS: Codec[ModuleReport] = Codec(ModuleReport)
