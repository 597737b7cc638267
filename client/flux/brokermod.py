"""Write a broker module in Python, for ``flux module load FILE.py``.

The file defines one subclass of ``BrokerModule``, or a function ``mod_main(handle, *args)`` that
runs the handle's reactor. It runs in a process of its own.
"""

import syslog
import traceback
from collections.abc import Callable
from functools import partialmethod
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from flux.core.handle import Flux
from flux.message import Message
from flux_common.constants import FLUX_MSGTYPE_EVENT, FLUX_MSGTYPE_REQUEST
from flux_common.errors import invalid
from flux_common.protocol.log import LEVEL_NAMES

F = TypeVar("F", bound=Callable[..., Any])


class _Route(NamedTuple):
    kind: int
    topic: str
    prefix: bool


def _marker(route: _Route) -> Callable[[F], F]:
    if not isinstance(route.topic, str):
        raise TypeError('a handler needs its topic, as in @request_handler("get")')

    def mark(method: F) -> F:
        method.__dict__.setdefault("_routes", []).append(route)
        return method

    return mark


def request_handler(topic: str, prefix: bool = True, allow_guest: bool = False) -> Callable[[F], F]:
    """Call ``method(message)`` for requests to ``NAME.topic``, or to ``topic`` without ``prefix``.

    It answers, now or later, with ``self.handle.respond``. An instance has no guests.
    """
    return _marker(_Route(FLUX_MSGTYPE_REQUEST, topic, prefix))


def event_handler(topic: str, prefix: bool = True) -> Callable[[F], F]:
    """Call ``method(message)`` for events of ``NAME.topic``, or of ``topic`` without ``prefix``."""
    return _marker(_Route(FLUX_MSGTYPE_EVENT, topic, prefix))


class BrokerLogger:
    """Writes to the log that ``flux dmesg`` shows, with a method for each syslog level."""

    LEVEL_NAMES = {name: level for level, name in enumerate(LEVEL_NAMES)} | {
        "error": syslog.LOG_ERR,
        "critical": syslog.LOG_CRIT,
    }

    def __init__(self, h: Flux) -> None:
        self._handle = h
        self._level = syslog.LOG_DEBUG

    @property
    def level(self) -> int:
        """Less severe lines are left out. It may be set by name."""
        return self._level

    @level.setter
    def level(self, level: int | str) -> None:
        number = self.LEVEL_NAMES.get(level) if isinstance(level, str) else level
        if number is None or number not in range(len(LEVEL_NAMES)):
            raise ValueError(f"{level!r} is not a log level: use one of {', '.join(LEVEL_NAMES)}")
        self._level = number

    @property
    def level_name(self) -> str:
        return LEVEL_NAMES[self._level]

    def __call__(self, level: int, msg: str) -> None:
        if level <= self._level:
            self._handle.log(level, msg)

    debug = partialmethod(__call__, syslog.LOG_DEBUG)
    info = partialmethod(__call__, syslog.LOG_INFO)
    notice = partialmethod(__call__, syslog.LOG_NOTICE)
    warning = partialmethod(__call__, syslog.LOG_WARNING)
    error = partialmethod(__call__, syslog.LOG_ERR)
    critical = partialmethod(__call__, syslog.LOG_CRIT)
    alert = partialmethod(__call__, syslog.LOG_ALERT)
    emerg = partialmethod(__call__, syslog.LOG_EMERG)


class BrokerModule:
    """A module whose methods are marked with ``request_handler`` or ``event_handler``.

    An ``OSError`` from a request's handler is the answer to that request. Any other exception
    from a handler is logged too. The module goes on in both cases.
    """

    def __init__(self, h: Flux, *args: str) -> None:
        if h._module_name is None:
            raise invalid("a broker module must be started with 'flux module load FILE.py'")
        self.__handle, self.__name, self.__args = h, h._module_name, args
        self.log = BrokerLogger(h)
        for attribute in dir(type(self)):
            marks = getattr(getattr(type(self), attribute), "__dict__", {})
            for route in marks.get("_routes", ()):
                self.__serve(route, getattr(self, attribute))

    @property
    def handle(self) -> Flux:
        return self.__handle

    @property
    def name(self) -> str:
        return self.__name

    @property
    def args(self) -> tuple[str, ...]:
        """The words that followed the file on the command line."""
        return self.__args

    def run(self) -> None:
        """Serve until the module is stopped or removed."""
        if self.handle.reactor_run() < 0:
            raise invalid("the module stopped with an error")

    def set_running(self) -> None:
        """Let ``flux module load`` return now, and not only when the reactor runs."""
        self.handle._module_started()

    def stop(self) -> None:
        self.handle.reactor_stop()

    def stop_error(self) -> None:
        self.handle.reactor_stop_error()

    def __serve(self, route: _Route, method: Callable[[Message], object]) -> None:
        topic = f"{self.name}.{route.topic}" if route.prefix else route.topic
        if route.kind == FLUX_MSGTYPE_EVENT:
            self.handle.event_subscribe(topic.partition("*")[0])
        self.handle.msg_watcher_create(self.__call, route.kind, topic, method).start()

    def __call(
        self, handle: Flux, _: object, message: Message, method: Callable[[Message], object]
    ) -> None:
        try:
            method(message)
        except Exception as error:
            if not (isinstance(error, OSError) and message._tag):
                self.log.error(f"the handler of {message.topic} raised {error!r}")
                self.log.debug(traceback.format_exc())
            handle._mailbox.refuse_with(message, error)


def resolve_entry_point(mod: ModuleType) -> Callable[..., object]:
    """The file's ``mod_main``, or one that runs the file's only subclass of ``BrokerModule``."""
    if callable(main := getattr(mod, "mod_main", None)):
        return main  # type: ignore[no-any-return]
    classes = {
        value
        for value in vars(mod).values()
        if isinstance(value, type) and issubclass(value, BrokerModule)
        if value.__module__ == mod.__name__
    }
    if len(classes) != 1:
        raise invalid("the file must define mod_main(), or exactly one subclass of BrokerModule")
    return lambda handle, *args: next(iter(classes))(handle, *args).run()
