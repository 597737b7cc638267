"""The events of a job's output log (RFC 24)."""

import syslog
from collections.abc import Iterable
from typing import Any

from flux.job.event import EventLogEvent
from flux_common.formats.eventlog import data_of
from flux_common.formats.idset import IDset

_LEVELS = {0: "FATAL", 1: "FATAL", 2: "FATAL", 3: "ERROR", 4: "WARN", 7: "DEBUG", 8: "TRACE"}


class Taskset:
    """Some tasks, or all of them: ``*``."""

    def __init__(self, tasks: str | int | Iterable[int]) -> None:
        self.all = tasks in ("*", "all")
        self.ids = IDset("" if self.all else tasks)

    def intersect(self, tasks: "Taskset") -> "Taskset":
        if self.all or tasks.all:
            return tasks if self.all else self
        return Taskset(self.ids & tasks.ids)

    def __bool__(self) -> bool:
        return self.all or bool(self.ids)

    def __str__(self) -> str:
        return "all" if self.all else str(self.ids)


class OutputEvent(EventLogEvent):
    """``data`` is text, in which bytes that are not UTF-8 are surrogates, as in ``os.fsdecode``."""

    def __init__(self, entry: Any, labelio: bool = False) -> None:
        super().__init__(entry)
        context = self.context
        self.rank = Taskset(context["rank"])
        self.stream: str = context["stream"]
        self.eof = bool(context.get("eof"))
        self.data = data_of(context).decode(errors="surrogateescape") if "data" in context else None
        if labelio and self.data:
            self.data = "".join(f"{self.rank}: {line}" for line in lines_of(self.data))

    def render(self) -> str:
        return self.data or ""


def lines_of(text: str) -> list[str]:
    """With their ends. Only a newline ends a line, unlike in ``str.splitlines``."""
    *whole, rest = text.split("\n")
    return [f"{line}\n" for line in whole] + ([rest] if rest else [])


class LogEvent(EventLogEvent):
    def __init__(self, entry: Any) -> None:
        super().__init__(entry)
        self.level: int = self.context.get("level", syslog.LOG_INFO)
        self.message: str = self.context["message"]
        self.component: str | None = self.context.get("component")
        self.rank = Taskset(self.context.get("rank", "*"))

    @property
    def levelstr(self) -> str | None:
        return _LEVELS.get(self.level)

    def render(self) -> str:
        source = "flux-shell" if self.rank.all else f"flux-shell[{self.rank}]"
        return ": ".join(filter(None, (source, self.levelstr, self.component, self.message)))


class OutputHeaderEvent(EventLogEvent):
    def __init__(self, entry: Any) -> None:
        super().__init__(entry)
        counts, encodings = self.context["count"], self.context["encoding"]
        self.version = self.context["version"]
        self.stdout_count, self.stderr_count = counts["stdout"], counts["stderr"]
        self.stdout_encoding, self.stderr_encoding = encodings["stdout"], encodings["stderr"]


class RedirectEvent(EventLogEvent):
    def __init__(self, entry: Any) -> None:
        super().__init__(entry)
        self.rank = Taskset(self.context["rank"])
        self.stream: str = self.context["stream"]
        self.path: str = self.context["path"]

    def render(self) -> str:
        return f"{self.rank}: {self.stream} redirected to {self.path}"


class JobExceptionEvent(EventLogEvent):
    def __init__(self, entry: Any) -> None:
        super().__init__(entry)
        self.severity: int = self.context["severity"]
        self.exc_type: str = self.context["type"]
        self.note: str = self.context.get("note", "")

    def render(self) -> str:
        return f"job.exception: type={self.exc_type} severity={self.severity} {self.note}"


_KINDS: dict[str, type[EventLogEvent]] = {
    "log": LogEvent,
    "header": OutputHeaderEvent,
    "redirect": RedirectEvent,
    "exception": JobExceptionEvent,
}


def typed(event: EventLogEvent, labelio: bool) -> EventLogEvent:
    if event.name == "data":
        return OutputEvent(event, labelio)
    return _KINDS.get(event.name, EventLogEvent)(event)
