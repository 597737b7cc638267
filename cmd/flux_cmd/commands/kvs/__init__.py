"""Read, write and watch the key-value store."""

# flux_cmd.commands says how to add a subcommand. The help lists them in this order.
COMMANDS = {
    "get": ".reading:get",
    "put": ".writing:put",
    "ls": ".listing:ls",
    "dir": ".listing:dir_",
    "mkdir": ".writing:mkdir",
    "unlink": ".writing:unlink",
    "copy": ".writing:copy",
    "move": ".writing:move",
    "link": ".writing:link",
    "readlink": ".reading:readlink",
    "version": ".reading:version",
    "wait": ".reading:wait",
    "getroot": ".reading:getroot",
    "sync": ".writing:sync",
    "eventlog": ".eventlog",
    "namespace": ".namespaces",
}
