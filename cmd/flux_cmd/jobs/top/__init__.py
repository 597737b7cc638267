"""The parts of ``flux top``: what it asks of an instance, how it draws that, and its keys."""
