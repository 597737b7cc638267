"""The parts of ``flux top``. Read ``session.py`` first: it draws a ``view`` on the ``screen``."""
