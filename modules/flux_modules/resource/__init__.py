"""Owns the inventory, and knows which of it is up."""
