"""The broker: one process for each rank of an instance. Private."""
