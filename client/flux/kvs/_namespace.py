"""Namespaces: separate trees of keys."""

import errno
import os

from flux.core.handle import Flux


def namespace_create(
    flux_handle: Flux, namespace: str, owner: int | None = None, flags: int = 0
) -> None:
    if owner not in (None, os.getuid()):
        raise OSError(errno.ENOTSUP, "another owner is not supported: an instance has one user")
    flux_handle.rpc("kvs.namespace-create", {"name": namespace}).get()


def namespace_remove(flux_handle: Flux, namespace: str) -> None:
    """Delete a namespace with its keys and their history. Its watches end with an error."""
    flux_handle.rpc("kvs.namespace-remove", {"name": namespace}).get()


def namespace_list(flux_handle: Flux) -> list[str]:
    return list(flux_handle.rpc("kvs.namespace-list").get()["names"])
