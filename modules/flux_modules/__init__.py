"""The built-in modules that a broker loads, a package each. All of it is private.

``etc/modules.toml`` says which load where, and ``flux_common.module`` is what they are written
with. They know each other only by their messages, which are in ``flux_common.protocol``.
Read ``job_manager`` first.
"""
