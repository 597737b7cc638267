"""What a broker takes from the job or launcher that started it, and what it leaves behind."""

import os

_OUTER_JOB_VARIABLES = (
    *("FLUX_JOB_ID", "FLUX_JOB_SIZE", "FLUX_JOB_NNODES", "FLUX_JOB_TMPDIR", "FLUX_TASK_RANK"),
    *("FLUX_TASK_LOCAL_ID", "FLUX_KVS_NAMESPACE", "FLUX_PMI_LIBRARY_PATH", "I_MPI_PMI_LIBRARY"),
)
_LAUNCHER_PREFIXES = ("PMI_", "PMIX_", "SLURM_", "PALS_")


def enter(attrs: dict[str, str], rank: int) -> None:
    """Keep what the launcher told this process from what this process starts."""
    for name in list(os.environ):
        if name in _OUTER_JOB_VARIABLES or name.startswith(_LAUNCHER_PREFIXES):
            del os.environ[name]
