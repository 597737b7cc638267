"""From the options of ``flux start`` that concern a broker to that broker's launch."""

import os
import shutil
import sys
from typing import Annotated, Any

from typer import Option

from flux_broker.boot import parallel_launchers
from flux_broker.boot.host_table import HostTable
from flux_broker.services import attributes
from flux_broker.services.config_check import check_config
from flux_broker.system import signals
from flux_broker.system.process import Launch
from flux_cmd.framework.cli import Options
from flux_common.formats.config import loading

_BOOT_METHODS = ("config", "pmix", "simple", "single")
_SPELLINGS = {
    "-S": "settings",
    "--setattr": "settings",
    "-c": "config_path",
    "--config-path": "config_path",
    "--conf": "conf",
}


class BrokerOptions(Options):
    settings: Annotated[
        list[str] | None, Option("-S", "--setattr", metavar="NAME=VALUE", help="Set an attribute.")
    ] = None
    config_path: Annotated[
        str | None,
        Option(
            "-c", "--config-path", metavar="PATH", help="Read a TOML file, or a folder of them."
        ),
    ] = None
    conf: Annotated[
        list[str] | None,
        Option("--conf", metavar="VALUE", help="Add configuration: KEY=VALUE, text, or a file."),
    ] = None
    verbose: Annotated[
        str | None,
        Option("-v", "--verbose", metavar="[LEVEL]", help="Print each broker's rank and address."),
    ] = None

    def add(self, comma_separated: str) -> None:
        """Take the options that ``flux start -o`` passes on."""
        words = (word for word in comma_separated.split(",") if word)
        for word in words:
            long = word.startswith("--")
            name, _, value = word.partition("=") if long else (word[:2], "", word[2:])
            if name in ("-v", "--verbose"):
                self.verbose = value
            elif name not in _SPELLINGS:
                raise ValueError(f"the broker option {word} is not supported")
            elif (field := _SPELLINGS[name]) == "config_path":
                self.config_path = value or next(words, "")
            else:
                setattr(self, field, [*(getattr(self, field) or []), value or next(words, "")])


def prepare(options: BrokerOptions, command: list[str], implied: dict[str, str]) -> Launch:
    """``implied`` are the attributes that other options stand for."""
    given = dict(map(_attribute, options.settings or [])) | implied
    path = given.pop("config.path", None)
    path = options.config_path or path or os.environ.get("FLUX_CONF_DIR")
    config: dict[str, Any] = loading.load(path) if path else {}
    for value in options.conf or []:
        loading.merge(config, loading.from_option(value))
    check_config(config)
    table = _host_table(given.get("broker.boot-method"), config)
    shape = {"tbon.topo": "custom" if table else "kary:32"}
    attrs = attributes.initial(shape | attributes.configured(config) | given)
    if path:
        attrs["config.path"] = os.path.abspath(path)
    if attrs.get("statedir-cleanup") == "1" and "statedir" in attrs:
        raise ValueError(
            "statedir-cleanup=1 is not supported: a statedir of yours is never removed"
        )
    if table:
        # Else an instance started inside this one would try to take one of its ranks.
        os.environ.pop("FLUX_CONF_DIR", None)
    _share_interface_hint(attrs)
    _put_ourselves_on_path()
    return Launch(attrs, config, command, table, options.verbose not in (None, "0"))


def find_other_copies(launch: Launch) -> parallel_launchers.Exchange | None:
    method = launch.attrs.get("broker.boot-method") or os.environ.get("FLUX_PMI_CLIENT_METHODS")
    if launch.table or method == "single":
        return None
    signals.block()  # PMIx starts threads.
    exchange = parallel_launchers.find()
    if exchange and method in _BOOT_METHODS and method != exchange.method:
        raise ValueError(f"the boot method is {method}, but the launcher offers {exchange.method}")
    return exchange


def _attribute(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not name or not (equals or name.startswith("broker.rc2_")):
        raise ValueError(f"--setattr={setting}: expected NAME=VALUE")
    return name, value


def _host_table(method: str | None, config: dict[str, Any]) -> HostTable | None:
    if method not in (None, *_BOOT_METHODS):
        raise ValueError(f"broker.boot-method={method}: use one of {', '.join(_BOOT_METHODS)}")
    if method == "config" or (method is None and "bootstrap" in config):
        return HostTable(config.get("bootstrap", {}))
    return None


def _share_interface_hint(attrs: dict[str, str]) -> None:
    """The hint travels in the environment, and so reaches instances started inside this one."""
    if "tbon.interface-hint" in attrs:
        os.environ["FLUX_IPADDR_INTERFACE"] = attrs["tbon.interface-hint"]
    default = "hostname" if "FLUX_IPADDR_HOSTNAME" in os.environ else "default-route"
    attrs["tbon.interface-hint"] = os.environ.get("FLUX_IPADDR_INTERFACE") or default


def _put_ourselves_on_path() -> None:
    """Inside the instance, ``flux`` must be this flux, even if it was started by its path."""
    ours, found = sys.argv[0], shutil.which("flux")
    if os.path.basename(ours) == "flux" and not (found and os.path.samefile(found, ours)):
        directory = os.path.dirname(os.path.abspath(ours))
        os.environ["PATH"] = f"{directory}:{os.environ.get('PATH', os.defpath)}"
