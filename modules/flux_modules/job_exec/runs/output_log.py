"""A run's part of the job's output log (RFC 24): its first and last events, and its limit."""

import json
import syslog

from flux_common.formats import eventlog
from flux_common.formats.data_event import data_event
from flux_common.formats.jobspec.spec import Spec


def opening(now: float, spec: Spec, ntasks: int, expires: bool) -> bytes:
    text = (
        f'{{"timestamp":{now:.6f},"name":"header","context":{{"version":1,'
        '"encoding":{"stdout":"UTF-8","stderr":"UTF-8"},'
        f'"count":{{"stdout":{ntasks},"stderr":{ntasks}}},"options":{{}}}}}}\n'
    )
    for option in spec.exec_options.ignored_options:
        text += _warning(now, f"the shell option {option} is not known, and has no effect")
    if spec.exec_options.warning and not expires:
        text += _warning(now, "the job has no time limit, so --signal will send nothing")
    return text.encode()


def closing(now: float, spec: Spec, ntasks: int) -> bytes:
    ranks = f"0-{ntasks - 1}" if ntasks > 1 else "0"
    start = f'{{"timestamp":{now:.6f},"name":"data","context":{{"stream":'
    end = f',"rank":"{ranks}","eof":true}}}}\n'
    stdout = "" if spec.program.stdout.path else f'{start}"stdout"{end}'
    stderr = "" if spec.program.stderr.path else f'{start}"stderr"{end}'
    return (stdout + stderr).encode()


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
