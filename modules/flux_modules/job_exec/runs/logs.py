"""What a run writes in the job's exec eventlog and output log (RFC 24), other than output itself.

Most of it is the same for job after job, and so is encoded once.
"""

import json
import syslog
from functools import lru_cache

from flux_common.formats import eventlog
from flux_common.formats.eventlog import Encoded, data_event
from flux_common.formats.jobspec.spec import Spec

_STREAMS = ("stdout", "stderr")


def tasks_started(now: float, leader: int, nnodes: int, taskmap: list[list[int]]) -> str:
    """The two events with which flux-core's job shell begins, for tools that wait for them."""
    init, start = _shell_contexts(leader, nnodes, *map(tuple, taskmap))
    return eventlog.line(now, "shell.init", init) + eventlog.line(now, "shell.start", start)


@lru_cache(maxsize=256)
def _shell_contexts(leader: int, nnodes: int, *blocks: tuple[int, ...]) -> tuple[Encoded, Encoded]:
    init = Encoded({"leader-rank": leader, "size": nnodes})
    return init, Encoded({"taskmap": {"version": 1, "map": blocks}})


@lru_cache(maxsize=64)
def _header(ntasks: int) -> Encoded:
    encoding, count = dict.fromkeys(_STREAMS, "UTF-8"), dict.fromkeys(_STREAMS, ntasks)
    return Encoded({"version": 1, "encoding": encoding, "count": count, "options": {}})


@lru_cache(maxsize=64)
def _end_of_stream(stream: str, ntasks: int) -> Encoded:
    return Encoded(
        {"stream": stream, "rank": f"0-{ntasks - 1}" if ntasks > 1 else "0", "eof": True}
    )


def output_opening(now: float, spec: Spec, ntasks: int, expires: bool) -> bytes:
    text = eventlog.line(now, "header", _header(ntasks))
    for option in spec.exec_options.ignored_options:
        text += _warning(now, f"the shell option {option} is not known, and has no effect")
    if spec.exec_options.warning and not expires:
        text += _warning(now, "the job has no time limit, so --signal will send nothing")
    return text.encode()


def output_closing(now: float, spec: Spec, ntasks: int) -> bytes:
    text = ""
    if not spec.program.stdout.path:
        text += eventlog.line(now, "data", _end_of_stream("stdout", ntasks))
    if not spec.program.stderr.path:
        text += eventlog.line(now, "data", _end_of_stream("stderr", ntasks))
    return text.encode()


def truncated(line: bytes, room: int, limit: int) -> bytes:
    """In place of the data event that passes the limit: what fits of it, and a warning."""
    event = json.loads(line)
    now, context = event["timestamp"], event["context"]
    stream, data = context["stream"], eventlog.data_of(context)[:room]
    kept = data_event(now, stream, int(context["rank"]), data) if data else b""
    problem = f"{stream} is truncated at its limit of {limit} bytes (output.limit)"
    return kept + _warning(now, f"{problem}. With --output=FILE there is no limit").encode()


def _warning(now: float, message: str) -> str:
    return eventlog.line(now, "log", {"level": syslog.LOG_WARNING, "message": message})
