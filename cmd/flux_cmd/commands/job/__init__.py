"""Inspect and control jobs."""

# flux_cmd.commands says how to add a subcommand. The help lists them in this order.
COMMANDS = {
    "attach": ".attach:attach",
    "cancel": "..cancel:main",  # This is the older name of flux cancel, which Nextflow uses.
    "eventlog": ".records:eventlog",
    "hostpids": ".records:hostpids",
    "id": ".ids:id_",
    "info": ".records:info",
    "kill": ".control:kill",
    "killall": ".control:killall",
    "last": ".ids:last",
    "list": ".listing:list_",
    "list-ids": ".listing:list_ids",
    "list-inactive": ".listing:list_inactive",
    "memo": ".control:memo",
    "namespace": ".ids:namespace",
    "purge": ".control:purge",
    "raise": ".control:raise_",
    "raiseall": ".control:raiseall",
    "stats": ".listing:stats",
    "status": ".running:status",
    "submit": ".running:submit",
    "taskmap": ".records:taskmap_",
    "timeleft": ".listing:timeleft",
    "urgency": ".control:urgency",
    "wait": ".running:wait",
    "wait-event": ".records:wait_event",
    "why": ".listing:why",
}
