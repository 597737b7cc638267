"""Read, write and watch the key-value store."""

from flux_cmd.commands.kvs import eventlog, listing, namespaces, reading, writing

COMMANDS = {
    "get": reading.get,
    "put": writing.put,
    "ls": listing.ls,
    "dir": listing.dir_,
    "mkdir": writing.mkdir,
    "unlink": writing.unlink,
    "copy": writing.copy,
    "move": writing.move,
    "link": writing.link,
    "readlink": reading.readlink,
    "version": reading.version,
    "wait": reading.wait,
    "getroot": reading.getroot,
    "sync": writing.sync,
    "eventlog": eventlog,
    "namespace": namespaces,
}
