"""The older name of ``flux cancel``, which Nextflow uses."""

from flux_cmd.commands.cancel import main

__all__ = ["main"]
