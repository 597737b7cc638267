"""Loads and unloads the modules that ``etc/modules.toml`` lists, and users' own modules."""

import asyncio
import errno
import re
import syslog
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import tomli

from flux_broker.loading.user_module import UserModule
from flux_broker.router import Port, Router
from flux_broker.services.local_socket import Client
from flux_common.errors import describe, invalid, plain
from flux_common.module import Host, Module, Request, request
from flux_common.module.base import ENDING, LOADED
from flux_common.protocol.wire import EVENT, Message

# How long a module may take to stop once it has drained. Only one that is stuck takes so long.
_STOP_SECONDS = 30
# A module that meets a fault so many times in a row, each this soon after the last, is given up.
_MAX_RESTARTS = 10
_RESTART_SPAN_SECONDS = 10.0
# A running job that is blamed for a fault causes it again until it has ended, so we pause.
_BLAME_SECONDS = 0.1


@dataclass(frozen=True)
class BuiltinModule:
    """A built-in module as ``modules.toml`` lists it."""

    name: str
    entry: str
    ranks: str
    aliases: list[str] = field(default_factory=list)

    def resolve(self) -> type[Module]:
        module_class: type[Module] = resolve_name(self.entry)
        return module_class


@cache
def catalogue() -> list[BuiltinModule]:
    text = Path(import_module("flux_etc").__path__[0], "modules.toml").read_text("utf-8")
    return [BuiltinModule(**table) for table in tomli.loads(text)["module"]]


class ModulePort(Port):
    """Makes a built-in module, and attaches it to the router. Its services are not offered yet."""

    def __init__(self, router: Router, module_class: type[Module], name: str, host: Host) -> None:
        super().__init__()
        self.module = module_class(name, host, partial(router.receive, self))
        self.module.note_backlog = self.note_backlog
        router.attach(self)

    def deliver(self, message: Message) -> None:
        self.module.deliver(message)

    def wants(self, topic: str) -> bool:
        return topic not in (LOADED, ENDING) and self.module.wants(topic)


class Loader:
    """``give_up`` ends the broker. It is called when a module cannot be started again."""

    def __init__(self, builtin: Module, router: Router, give_up: Callable[[], None]) -> None:
        self._give_up = give_up
        #: For each module, the time of its last fault and how many have come in a row.
        self._faults: dict[str, tuple[float, int]] = {}
        self._spawn = builtin.spawn
        self._host = host = builtin.host
        self._router = router
        roles = {
            "all": True,
            "leader": not host.rank,
            "served-leader": host.served and not host.rank,
        }
        self._available = [listed for listed in catalogue() if roles[listed.ranks]]
        self._loaded: dict[str, ModulePort] = {}
        self._user_modules: dict[str, UserModule] = {}
        self._one_at_a_time = asyncio.Lock()
        self._shutting_down = False

    def loaded(self) -> list[Module]:
        return [port.module for port in self._loaded.values()]

    async def load_all(self) -> None:
        for listed in self._available:
            if listed.name not in self._loaded:
                await self.load(listed.name, [])

    async def unload_all(self) -> None:
        self._shutting_down = True
        # Users' modules go first, since they may need the others to finish their work.
        await asyncio.gather(*(module.stop() for module in list(self._user_modules.values())))
        async with self._one_at_a_time:
            for listed in reversed(self._available):
                if listed.name in self._loaded:
                    await self._unload(listed.name)

    async def load(self, name: str, args: list[str]) -> None:
        listed = self._find(name)
        async with self._one_at_a_time:
            self._check_loadable(listed.name)
            await self._load(listed, args)

    async def _load(self, listed: BuiltinModule, args: list[str]) -> None:
        port = ModulePort(self._router, listed.resolve(), listed.name, self._host)
        module = port.module
        module.restart = lambda blamed: self._spawn(self._restart(port, args, blamed))
        try:
            await module.start(args)
            for service in module.services():
                self._router.offer_service(service, port)
        except BaseException:
            await module.stop()
            self._unplug(port)
            raise
        self._loaded[listed.name] = port
        self._announce(listed.name)

    async def _restart(self, port: ModulePort, args: list[str], blamed: bool) -> None:
        name = port.module.name
        async with self._one_at_a_time:
            if self._shutting_down or self._loaded.get(name) is not port:
                return
            self._host.log("broker", syslog.LOG_ERR, f"starting {name} again after that error")
            await self._unload(name)
            try:
                if blamed:
                    await asyncio.sleep(_BLAME_SECONDS)
                else:
                    self._count_fault(name)
                await self._load(self._find(name), args)
            except Exception as error:
                text = f"exiting, because {name} cannot be started again: {describe(error)}"
                self._host.log("broker", syslog.LOG_CRIT, text)
                self._give_up()

    def _count_fault(self, name: str) -> None:
        now = self._host.loop.time()
        last, count = self._faults.get(name, (now, 0))
        count = count + 1 if now - last < _RESTART_SPAN_SECONDS else 1
        self._faults[name] = now, count
        if count >= _MAX_RESTARTS:
            raise OSError(errno.ELOOP, f"it has failed {count} times in a row")

    def tell_modules(self, topic: str, payload: Any) -> None:
        """Give the modules of this broker an event that goes nowhere else."""
        for module in self.loaded():
            module.deliver(Message(EVENT, topic, payload))

    async def _load_user_module(self, name: str, path: str, args: list[str]) -> None:
        """A user's module may take any time to start, so this holds up no other module."""
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise invalid(f"{name!r} cannot be a module's name; give one word with --name")
        self._check_loadable(name)
        module = UserModule(self._host, name, path, args, partial(self._user_modules.pop, name))
        self._user_modules[name] = module
        await module.started()
        self._announce(name)

    def _check_loadable(self, name: str) -> None:
        if self._shutting_down:
            raise OSError(errno.ESHUTDOWN, "the instance is shutting down")
        if name in self._loaded or name in self._user_modules:
            raise plain(errno.EEXIST)

    def _announce(self, name: str) -> None:
        self._host.log("broker", syslog.LOG_DEBUG, f"loaded module {name}")
        self.tell_modules(LOADED, {"name": name})

    async def unload(self, name: str, kill: bool = False) -> None:
        if name in self._user_modules:
            await self._user_modules[name].stop(kill)
            return
        name = self._find(name).name
        async with self._one_at_a_time:
            if name not in self._loaded:
                raise plain(errno.ENOENT)
            await self._unload(name)

    def _find(self, name: str) -> BuiltinModule:
        for listed in self._available:
            if name == listed.name or name in listed.aliases:
                return listed
        known = ", ".join(listed.name for listed in self._available)
        raise OSError(errno.ENOENT, f"no such module; this rank has {known}")

    async def _unload(self, name: str) -> None:
        port = self._loaded[name]
        try:
            try:
                await port.module.drain()
            finally:
                self._router.withdraw_services(port)
                port.module.handle_inbox()
                await asyncio.wait_for(port.module.stop(), _STOP_SECONDS)
        except Exception as error:
            self._host.log("broker", syslog.LOG_ERR, f"{name} did not stop cleanly: {error!r}")
        del self._loaded[name]
        self._unplug(port)
        self._host.log("broker", syslog.LOG_DEBUG, f"removed module {name}")

    def _unplug(self, port: ModulePort) -> None:
        port.module.close()
        sentence = f"the {port.module.name} module was unloaded"
        self._router.detach(port, OSError(errno.ENOSYS, sentence))

    @request("module.load")
    async def _load_request(self, request: Request) -> None:
        name, args = request.get("name", str), [str(a) for a in request.get("args", list, [])]
        if path := request.get("path", str, None):
            await self._load_user_module(name, path, args)
        else:
            await self.load(name, args)

    @request("module.remove")
    async def _remove_request(self, request: Request) -> None:
        await self.unload(request.get("name", str), request.get("cancel", bool, False))

    @request("module.list")
    def _list_request(self, _: Request) -> dict[str, Any]:
        rows = [
            self._row(name, type(port.module).__module__, "R", port, port.module.last_active)
            for name, port in self._loaded.items()
        ]
        for name, module in self._user_modules.items():
            state = "F" if module.stopping else "R" if module.running else "I"
            port = self._router.services.get(name) or Port()
            active = port.last_active if isinstance(port, Client) else self._host.loop.time()
            rows.append(self._row(name, module.path, state, port, active))
        return {"mods": rows}

    def _row(self, name: str, path: str, state: str, port: Port, active: float) -> dict[str, Any]:
        services = self._router.services
        return {
            "name": name,
            "path": path,
            "state": state,
            "idle": int(self._host.loop.time() - active),
            "awaited": len(port.made),
            "owed": len(port.served),
            "services": sorted(s for s, owner in services.items() if owner is port and s != name),
        }
