"""The requests that a broker answers itself: attributes, configuration, events, membership."""

import errno
from typing import Any

from flux_broker.overlay.overlay import Overlay
from flux_broker.overlay.topology import Topology
from flux_broker.services import attributes
from flux_broker.services.config_check import check_config, config_warnings
from flux_common.module import Host, Request, event, request, stream
from flux_common.protocol.membership import MembershipChange, TreeState


class InstanceService:
    def __init__(self, host: Host, overlay: Overlay, topology: Topology) -> None:
        self._host = host
        self._overlay = overlay
        self._topology = topology
        self._began = host.machine.now()
        self._changed_at: dict[int, float] = {}
        overlay.membership.listeners.append(self._note_change)

    @request("attr.get")
    def _get_attribute(self, request: Request) -> dict[str, str]:
        name = request.get("name", str)
        if name not in self._host.attrs:
            raise OSError(errno.ENOENT, f"{name}: No such file or directory")
        return {"value": self._host.attrs[name]}

    @request("attr.set")
    def _set_attribute(self, request: Request) -> None:
        name, value = request.get("name", str), request.get("value", str)
        attributes.update(self._host.attrs, name, value, request.get("force", bool, False))

    @request("attr.list")
    def _list_attributes(self, _: Request) -> dict[str, str]:
        return dict(self._host.attrs)

    @request("config.get")
    def _get_config(self, _: Request) -> dict[str, Any]:
        return self._host.config

    @request("config.load")
    def _load_config(self, request: Request) -> dict[str, list[str]]:
        """Replace the configuration on every rank, or refuse it whole."""
        self._require_rank_0()
        if not isinstance(request.payload, dict):
            raise OSError(errno.EPROTO, "the configuration must be a table")
        check_config(request.payload)
        known = set(config_warnings(self._host.config))
        self._replace_config(request.payload)
        self._overlay.events.publish("config.changed", request.payload)
        return {
            "warnings": [text for text in config_warnings(self._host.config) if text not in known]
        }

    @event("config.changed")
    def _follow_config(self, config: Any) -> None:
        if self._host.rank and isinstance(config, dict):
            self._replace_config(config)

    def _replace_config(self, config: dict[str, Any]) -> None:
        # In place, since the broker and its modules hold this very table.
        self._host.config.clear()
        self._host.config.update(config)

    @request("event.publish")
    def _publish(self, request: Request) -> dict[str, int]:
        self._require_rank_0()
        topic = request.get("topic", str)
        return {"seq": self._overlay.events.publish(topic, request.payload.get("payload"))}

    @stream("overlay.members")
    def _watch_members(self, request: Request) -> None:
        self._require_rank_0()
        membership = self._overlay.membership
        request.reply(membership.snapshot())
        membership.listeners.append(request.reply)
        request.on_cancel = lambda: membership.listeners.remove(request.reply)

    def _note_change(self, change: MembershipChange) -> None:
        ranks = [*change.lost, *change.detached, *change.up]
        self._changed_at |= dict.fromkeys(ranks, self._host.machine.now())
        for rank in change.lost if self._host.served else ():
            del self._changed_at[rank]

    @request("overlay.tree")
    def _describe_tree(self, _: Request) -> TreeState:
        members, now = self._overlay.membership.snapshot(), self._host.machine.now()
        return TreeState(members, self._topology.parents, self._began, dict(self._changed_at), now)

    @request("overlay.disconnect")
    def _disconnect(self, request: Request) -> None:
        self._overlay.disconnect(request.get("rank", int))

    def _require_rank_0(self) -> None:
        if self._host.rank:
            raise OSError(errno.EPROTO, "that request is for rank 0")
