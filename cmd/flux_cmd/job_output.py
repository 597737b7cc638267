"""Prints the events of a job's output log (RFC 24)."""

import re
import syslog
from typing import BinaryIO

from flux._jobs.eventlog import data_of
from flux.job.event import EventLogEvent

_LINE_START = re.compile(rb"(?<=\n)(?=.)", re.DOTALL)
_LEVELS = {0: "FATAL: ", 3: "ERROR: ", 4: "WARN: "}


class OutputPrinter:
    """With ``label``, each line starts with ``prefix`` and its task's rank."""

    def __init__(
        self,
        stdout: BinaryIO,
        stderr: BinaryIO,
        label: bool,
        prefix: str = "",
        redirects: bool = True,
    ) -> None:
        self._files = {"stdout": stdout, "stderr": stderr}
        self._label = label
        self._prefix = prefix
        self._redirects = redirects
        self._mid_line: set[tuple[str, str]] = set()

    def show(self, event: EventLogEvent) -> None:
        context = event.context
        if event.name == "data" and "data" in context:
            self._write(
                context["stream"],
                self._labelled(context["stream"], context["rank"], data_of(context)),
            )
        elif event.name == "redirect" and self._redirects:
            self._say(f"{context['rank']}: {context['stream']} redirected to {context['path']}")
        elif event.name == "log" and context["level"] <= syslog.LOG_WARNING:
            shell = f"flux-shell[{context['rank']}]" if "rank" in context else "flux-shell"
            self._say(f"{shell}: {_LEVELS.get(context['level'], '')}{context['message']}")

    def _labelled(self, stream: str, rank: str, data: bytes) -> bytes:
        if not self._label:
            return data
        label, source = f"{self._prefix}{rank}: ".encode(), (stream, rank)
        start = b"" if source in self._mid_line else label
        (self._mid_line.discard if data.endswith(b"\n") else self._mid_line.add)(source)
        return start + _LINE_START.sub(label, data)

    def _say(self, text: str) -> None:
        self._write("stderr", f"{text}\n".encode(errors="surrogateescape"))

    def _write(self, stream: str, data: bytes) -> None:
        file, rest = self._files[stream], memoryview(data)
        # With PYTHONUNBUFFERED the file is raw, and may take only a part.
        while rest:
            rest = rest[file.write(rest) :]
        file.flush()
