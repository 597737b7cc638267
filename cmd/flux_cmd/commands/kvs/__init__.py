"""Read, write and watch the key-value store."""

from flux_cmd.commands.kvs import _eventlog, _listing, _namespaces, _reading, _writing

COMMANDS = {
    "get": _reading.get,
    "put": _writing.put,
    "ls": _listing.ls,
    "dir": _listing.dir_,
    "mkdir": _writing.mkdir,
    "unlink": _writing.unlink,
    "copy": _writing.copy,
    "move": _writing.move,
    "link": _writing.link,
    "readlink": _reading.readlink,
    "version": _reading.version,
    "wait": _reading.wait,
    "getroot": _reading.getroot,
    "sync": _writing.sync,
    "eventlog": _eventlog,
    "namespace": _namespaces,
}
