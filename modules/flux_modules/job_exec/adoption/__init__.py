"""How the running jobs of a served instance outlive its leader.

Read ``flux_common.protocol.adoption`` first. ``agent`` is the node's side of it, and ``channel`` is
rank 0's. An instance of ``flux start`` uses none of this.
"""
