"""The connection to a broker, and its event loop."""
