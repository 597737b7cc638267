"""Linux's side of ``flux_launcher.seam``. Read ``loop`` first, and then ``processes``."""
