"""What the client, the broker, the modules and the commands share. It imports none of them.

``formats`` reads and writes Flux's data, ``protocol`` has the messages between the parts,
``module`` is the framework of built-in modules, and ``host`` deals with Linux.
Read ``protocol/wire.py`` first.
"""
