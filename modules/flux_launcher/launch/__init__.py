"""One launch, which is a job's tasks on this node. Read ``local_launch`` first."""
