"""``flux start`` under the name that the jobspecs of nested instances use."""

from flux_cmd.commands.start import main

__all__ = ["main"]
