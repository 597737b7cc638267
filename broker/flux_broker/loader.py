"""Loads and unloads the modules that ``etc/modules.toml`` lists."""

import asyncio
import errno
import syslog
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import tomli

from flux._module import Host, Module, Request, request
from flux._module.base import LOADED
from flux._wire import EVENT, Message
from flux_broker.router import Port, Router

M = TypeVar("M", bound=Module)

# Longer than job-exec needs to end its jobs, so that it is reached only when something is stuck.
_UNLOAD_SECONDS = 30


@dataclass(frozen=True)
class Listing:
    name: str
    entry: str
    ranks: str
    aliases: list[str] = field(default_factory=list)

    def resolve(self) -> type[Module]:
        path, _, name = self.entry.partition(":")
        module_class: type[Module] = getattr(import_module(path), name)
        return module_class


@cache
def catalogue() -> list[Listing]:
    text = Path(import_module("flux_etc").__path__[0], "modules.toml").read_text("utf-8")
    return [Listing(**table) for table in tomli.loads(text)["module"]]


class ModulePort(Port):
    module: Module

    def deliver(self, message: Message) -> None:
        self.module.deliver(message)

    def wants(self, topic: str) -> bool:
        return topic != LOADED and self.module.wants(topic)


def plug_in(router: Router, make: Callable[[Callable[[Message], None]], M]) -> tuple[M, ModulePort]:
    """Make a module and give it a port. Its services are not offered yet."""
    port = ModulePort()
    port.module = module = make(partial(router.receive, port))
    router.attach(port)
    return module, port


class Loader:
    def __init__(self, host: Host, router: Router) -> None:
        self._host = host
        self._router = router
        self._listings = [m for m in catalogue() if host.rank == 0 or m.ranks == "all"]
        self._loaded: dict[str, ModulePort] = {}
        self._one_at_a_time = asyncio.Lock()
        self._finished = False

    def loaded(self) -> list[Module]:
        return [port.module for port in self._loaded.values()]

    async def load_all(self) -> None:
        for listing in self._listings:
            await self.load(listing.name, [])

    async def unload_all(self) -> None:
        self._finished = True
        async with self._one_at_a_time:
            for listing in reversed(self._listings):
                if listing.name in self._loaded:
                    await self._unload(listing.name)

    async def load(self, name: str, args: list[str]) -> None:
        listing = self._listing(name)
        async with self._one_at_a_time:
            if self._finished:
                raise OSError(errno.ESHUTDOWN, "the instance is shutting down")
            if listing.name in self._loaded:
                raise OSError(errno.EEXIST, "File exists")
            module, port = plug_in(
                self._router, partial(listing.resolve(), listing.name, self._host)
            )
            try:
                await module.start(args)
                for service in module.services():
                    self._router.offer_service(service, port)
            except BaseException:
                await module.stop()
                self._unplug(port)
                raise
            self._loaded[listing.name] = port
        self._host.log("broker", syslog.LOG_DEBUG, f"loaded module {listing.name}")
        for other in self.loaded():
            other.deliver(Message(EVENT, LOADED, {"name": listing.name}))

    async def unload(self, name: str) -> None:
        name = self._listing(name).name
        async with self._one_at_a_time:
            if name not in self._loaded:
                raise OSError(errno.ENOENT, "No such file or directory")
            await self._unload(name)

    def _listing(self, name: str) -> Listing:
        for listing in self._listings:
            if name == listing.name or name in listing.aliases:
                return listing
        known = ", ".join(listing.name for listing in self._listings)
        raise OSError(errno.ENOENT, f"no such module; this rank has {known}")

    async def _unload(self, name: str) -> None:
        port = self._loaded[name]

        async def wind_down() -> None:
            await port.module.drain()
            self._router.withdraw_services(port)
            port.module.handle_inbox()
            await port.module.stop()

        try:
            await asyncio.wait_for(wind_down(), _UNLOAD_SECONDS)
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
        await self.load(request.get("name", str), [str(a) for a in request.get("args", list, [])])

    @request("module.remove")
    async def _remove_request(self, request: Request) -> None:
        await self.unload(request.get("name", str))

    @request("module.list")
    def _list_request(self, _: Request) -> dict[str, Any]:
        now = self._host.loop.time()
        return {
            "mods": [
                {
                    "name": module.name,
                    "path": type(module).__module__,
                    "idle": int(now - module.last_active),
                    "services": [name for name in module.services() if name != module.name],
                }
                for module in self.loaded()
            ]
        }
