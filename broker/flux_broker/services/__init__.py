"""What a broker serves itself, without any loaded module. Read ``local_socket`` first."""
