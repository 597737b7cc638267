"""A job's directories in the KVS (RFC 16)."""

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.kvs import KVSDir, get_dir
from flux_common.protocol.kvs import PRIMARY_NAMESPACE


def job_kvs(flux_handle: Flux, jobid: int) -> KVSDir:
    """The directory that holds a job's ``eventlog``, ``jobspec``, ``R`` and ``guest``."""
    return get_dir(flux_handle, JobID(jobid).kvs, PRIMARY_NAMESPACE)


def job_kvs_guest(flux_handle: Flux, jobid: int) -> KVSDir:
    """The directory of a job's output, and of what its tasks have put in the KVS."""
    return get_dir(flux_handle, f"{JobID(jobid).kvs}.guest", PRIMARY_NAMESPACE)
