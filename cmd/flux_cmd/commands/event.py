"""Publish and receive the events that every rank sees in one order."""

import itertools
import json
import os
from typing import Annotated, Any

from typer import Argument, Option

import flux
from flux_cmd.display.terminal import printable
from flux_common.formats.eventlog import compact_json


def _payload(words: list[str], raw: bool) -> Any:
    text = " ".join(words)
    if raw or not words:
        return os.fsencode(text) or None
    try:
        payload = json.loads(text)
    except (ValueError, RecursionError):
        payload = None
    if not isinstance(payload, dict):
        raise ValueError("the payload must be a JSON object, unless --raw is given")
    return payload


def _shown(payload: Any) -> str:
    if payload is None or isinstance(payload, (str, bytes)):
        return printable(os.fsdecode(payload or ""))
    return compact_json(payload)


def pub(
    topic: Annotated[str, Argument(metavar="TOPIC")],
    payload: Annotated[list[str] | None, Argument(metavar="[PAYLOAD...]")] = None,
    raw: Annotated[bool, Option("-r", "--raw", help="The payload need not be JSON.")] = False,
    synchronous: Annotated[
        bool, Option("-s", "--synchronous", help="Print the event's number.")
    ] = False,
    loopback: Annotated[
        bool, Option("-l", "--loopback", help="Wait until the event has come to this rank.")
    ] = False,
    private: Annotated[
        bool, Option("-p", "--private", help="Only the instance's owner sees it, as always.")
    ] = False,
) -> None:
    """Publish an event.

    Example: flux event pub stage.done '{"stage": 2}'
    """
    event = {"topic": topic, "payload": _payload(payload or [], raw)}
    # The response follows the event down the tree, so by then the event has been here.
    number = flux.Flux().rpc("event.publish", event, 0).get()["seq"]
    if synchronous:
        print(f"seq={number}")


def sub(
    topics: Annotated[list[str] | None, Argument(metavar="[TOPIC...]")] = None,
    count: Annotated[
        int, Option("-c", "--count", metavar="N", min=0, help="Stop after N events.")
    ] = 0,
) -> None:
    """Print the events whose topics start with one of these, or all events.

    Example: flux event sub --count=1 stage.
    """
    handle = flux.Flux()
    for topic in topics or [""]:
        handle.event_subscribe(topic)
    for _ in range(count) if count else itertools.count():
        event = handle.event_recv()
        print(f"{printable(event.topic)}\t{_shown(event.payload)}", flush=True)


COMMANDS = {"pub": pub, "sub": sub}
