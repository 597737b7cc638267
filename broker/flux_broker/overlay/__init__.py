"""The tree of connections between brokers, and who is in it. Read ``overlay`` first."""
