"""What the KVS and its clients agree on."""

from enum import IntEnum


class Change(IntEnum):
    """What a commit can do to a key. The numbers are part of the stored format."""

    PUT = 0
    APPEND = 1
    UNLINK = 2
    MKDIR = 3
    #: A PUT of a ``StoredJobspec``. Only the job manager writes it, and readers get a plain PUT.
    JOBSPEC = 4


PRIMARY_NAMESPACE = "primary"
MAX_KEY = 4096
