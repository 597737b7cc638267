"""Signalling and canceling jobs."""

import signal

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.rpc import RPC


def kill_async(flux_handle: Flux, jobid: int, signum: int | None = None) -> RPC:
    payload = {"id": int(JobID(jobid)), "signum": int(signum or signal.SIGTERM)}
    return flux_handle.rpc("job-manager.kill", payload)


def kill(flux_handle: Flux, jobid: int, signum: int | None = None) -> None:
    """Send a signal, by default SIGTERM, to all the tasks of a running job."""
    kill_async(flux_handle, jobid, signum).get()


def job_raise_async(
    flux_handle: Flux, jobid: int, exc_type: str, severity: int = 0, note: str | None = None
) -> RPC:
    payload = {"id": int(JobID(jobid)), "type": exc_type, "severity": severity, "note": note}
    return flux_handle.rpc("job-manager.raise", payload)


def job_raise(
    flux_handle: Flux, jobid: int, exc_type: str, severity: int = 0, note: str | None = None
) -> None:
    """Raise an exception on a job. Severity 0 ends it."""
    job_raise_async(flux_handle, jobid, exc_type, severity, note).get()


def cancel_async(flux_handle: Flux, jobid: int, reason: str | None = None) -> RPC:
    return job_raise_async(flux_handle, jobid, "cancel", 0, reason)


def cancel(flux_handle: Flux, jobid: int, reason: str | None = None) -> None:
    cancel_async(flux_handle, jobid, reason).get()
