import os
import shutil
import sys
from typing import Annotated, Any

from typer import Argument, Option

from flux import _config
from flux_broker import attributes
from flux_broker.process import Launch, run_broker

_MAX_SIZE = 1 << 20


def main(
    command: Annotated[list[str] | None, Argument(metavar="[COMMAND...]")] = None,
    size: Annotated[
        int | None,
        Option(
            "-s", "--test-size", min=1, max=_MAX_SIZE, metavar="N", help="Start N brokers here."
        ),
    ] = None,
    settings: Annotated[
        list[str] | None, Option("-S", "--setattr", metavar="NAME=VALUE", help="Set an attribute.")
    ] = None,
    config_path: Annotated[
        str | None,
        Option(
            "-c", "--config-path", metavar="PATH", help="Read a TOML file, or a folder of them."
        ),
    ] = None,
    conf: Annotated[
        list[str] | None,
        Option("--conf", metavar="VALUE", help="Add configuration: KEY=VALUE, text, or a file."),
    ] = None,
    broker_options: Annotated[
        list[str] | None,
        Option("-o", "--broker-opts", metavar="OPTIONS", help="-S, -c and --conf, between commas."),
    ] = None,
    rundir: Annotated[
        str | None, Option("--rundir", metavar="DIR", help="Keep the sockets in DIR.")
    ] = None,
) -> int:
    """Start a Flux instance, and run a command or a shell in it.

    The instance ends when the command does, and exits with its code.

    Example: flux start -s4 flux run -N4 hostname
    """
    given = {"-S": settings or [], "-c": [config_path] if config_path else [], "--conf": conf or []}
    _add_broker_options(given, broker_options or [])
    if rundir:
        given["-S"].append(f"rundir={rundir}")
    path = given["-c"][-1] if given["-c"] else os.environ.get("FLUX_CONF_DIR")
    config: dict[str, Any] = _config.load(path) if path else {}
    for value in given["--conf"]:
        _config.merge(config, _config.from_option(value))
    attrs = attributes.initial(dict(map(_attribute, given["-S"])), config)
    if path:
        attrs["config.path"] = os.path.abspath(path)
    _put_ourselves_on_path()
    launch = Launch(attrs, config, command or [])
    if size is None:
        return run_broker(launch)
    from flux_broker.supervisor import run_instance

    return run_instance(launch, size)


def _attribute(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not name or not equals:
        raise ValueError(f"--setattr={setting}: expected NAME=VALUE")
    return name, value


def _add_broker_options(given: dict[str, list[str]], lists: list[str]) -> None:
    spellings = {
        "-S": "-S",
        "--setattr": "-S",
        "-c": "-c",
        "--config-path": "-c",
        "--conf": "--conf",
    }
    words = (word for text in lists for word in text.split(",") if word)
    for word in words:
        name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        if name not in spellings:
            raise ValueError(f"the broker option {word} is not supported")
        given[spellings[name]].append(value or next(words, ""))


def _put_ourselves_on_path() -> None:
    """Inside the instance, ``flux`` must be this flux, even if it was started by its path."""
    ours, found = sys.argv[0], shutil.which("flux")
    if os.path.basename(ours) == "flux" and not (found and os.path.samefile(found, ours)):
        directory = os.path.dirname(os.path.abspath(ours))
        os.environ["PATH"] = f"{directory}:{os.environ.get('PATH', os.defpath)}"
