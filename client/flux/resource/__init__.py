"""An instance's nodes, cores and GPUs, and the states that they are in. Read ``_set.py`` first."""

from flux.resource._set import ResourceSet
from flux.resource.list import SchedResourceList, resource_list
from flux.resource.status import ResourceStatus, resource_status

__all__ = ["ResourceSet", "ResourceStatus", "SchedResourceList", "resource_list", "resource_status"]
