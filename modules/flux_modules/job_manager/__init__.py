"""Takes jobs in, and moves them through the states of RFC 21."""
