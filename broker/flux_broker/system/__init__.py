"""The real processes, signals and sockets around a broker. Read ``process`` first."""
