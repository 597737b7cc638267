"""Signalling and canceling jobs, and keeping them from being purged."""

import os
import signal
from collections.abc import Iterable

from flux.core.handle import Flux
from flux.job._id import JobID
from flux.rpc import RPC
from flux_common.constants import FLUX_RPC_NORESPONSE, FLUX_RPC_STREAMING


def kill_async(flux_handle: Flux, jobid: int, signum: int | None = None) -> RPC[Flux]:
    payload = {"id": int(JobID(jobid)), "signum": int(signum or signal.SIGTERM)}
    return flux_handle.rpc("job-manager.kill", payload)


def kill(flux_handle: Flux, jobid: int, signum: int | None = None) -> None:
    """Send a signal, by default SIGTERM, to all the tasks of a running job."""
    kill_async(flux_handle, jobid, signum).get()


def job_raise_async(
    flux_handle: Flux, jobid: int, exc_type: str, severity: int = 0, note: str | None = None
) -> RPC[Flux]:
    payload = {"id": int(JobID(jobid)), "type": exc_type, "severity": severity, "note": note}
    return flux_handle.rpc("job-manager.raise", payload)


def job_raise(
    flux_handle: Flux, jobid: int, exc_type: str, severity: int = 0, note: str | None = None
) -> None:
    """Raise an exception on a job. Severity 0 ends it."""
    job_raise_async(flux_handle, jobid, exc_type, severity, note).get()


def cancel_async(flux_handle: Flux, jobid: int, reason: str | None = None) -> RPC[Flux]:
    return job_raise_async(flux_handle, jobid, "cancel", 0, reason)


def cancel(flux_handle: Flux, jobid: int, reason: str | None = None) -> None:
    cancel_async(flux_handle, jobid, reason).get()


class Hold:
    """Keeps jobs from being purged while a command has yet to read them.

    It lasts until ``close``, or until the handle's connection ends. With ``existing``, it holds
    every job that there is now. A submission whose ``hold`` is this one's ``name`` has its jobs
    held from their first moment.
    """

    def __init__(self, handle: Flux, ids: Iterable[int] = (), existing: bool = False) -> None:
        self.name = os.urandom(8).hex()
        self._handle = handle
        request = {"name": self.name, "ids": [*map(int, ids)], "existing": existing}
        self._stream = handle.rpc("kvs.jobs-hold", request, flags=FLUX_RPC_STREAMING)

    def add(self, ids: Iterable[int]) -> None:
        self._change("kvs.jobs-hold-more", ids)

    def release(self, jobid: int) -> None:
        self._change("kvs.jobs-release", [jobid])

    def close(self) -> None:
        self._stream.cancel()

    def _change(self, topic: str, ids: Iterable[int]) -> None:
        # A lost connection raises no error here, so that the command can show what it received.
        if not self._handle._connection.session.error:
            request = {"name": self.name, "ids": [*map(int, ids)]}
            self._handle.rpc(topic, request, flags=FLUX_RPC_NORESPONSE)
