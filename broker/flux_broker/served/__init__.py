"""The brokers of a *served* instance, whose nodes come and go, and outlive rank 0.

``flux serve`` starts rank 0, the *leader*, on a directory that holds the instance's state. Each
``flux join`` starts a *group* of brokers, the *nodes*, which form a subtree below the leader.

Read ``node`` first, then ``leader`` and its ``roster``. They and ``admission`` touch no socket,
file or clock, so a simulator can run them. ``leader_process`` and ``node_process`` run them for
real, and are the way in from the two commands.
"""
