"""Which task runs on which of a job's nodes (RFC 34)."""

from itertools import groupby

from flux._jobs.allocation import Shares


def task_counts(shares: Shares, tasks_per: tuple[str, int]) -> list[int]:
    unit, count = tasks_per
    if unit == "slot":
        return [share.slots for share in shares]
    if unit == "node":
        return [count] * len(shares)
    if unit == "core":
        return [count * share.cores.bit_count() for share in shares]
    # Level by level, so that every node has a task and the first nodes get the odd ones.
    counts = [0] * len(shares)
    while count:
        for node in [n for n, share in enumerate(shares) if counts[n] < share.slots][:count]:
            counts[node] += 1
            count -= 1
    return counts


def assign(counts: list[int], stride: int) -> list[list[int]]:
    """The ranks of the tasks on each node, dealt ``stride`` at a time, or in blocks for zero."""
    ranks: list[list[int]] = [[] for _ in counts]
    dealt, total = 0, sum(counts)
    while dealt < total:
        for on_node, count in zip(ranks, counts, strict=True):
            taken = min(stride or count, count - len(on_node))
            on_node.extend(range(dealt, dealt + taken))
            dealt += taken
    return ranks


def blocks(ranks: list[list[int]]) -> list[list[int]]:
    """The map blocks, each ``[first node, nodes, tasks on each, repeats]``."""
    if len(ranks) == 1:
        return [[0, 1, len(ranks[0]), 1]]
    node_of = {rank: node for node, on_node in enumerate(ranks) for rank in on_node}
    sweeps: list[list[int]] = []
    for node, run in groupby(node_of[rank] for rank in range(len(node_of))):
        length = len(list(run))
        if sweeps and sweeps[-1][0] + sweeps[-1][1] == node and sweeps[-1][2] == length:
            sweeps[-1][1] += 1
        else:
            sweeps.append([node, 1, length])
    return [[*sweep, len(list(repeats))] for sweep, repeats in groupby(sweeps)]


def pmi_mapping(map_blocks: list[list[int]]) -> str:
    """The same as ``PMI_process_mapping`` (RFC 13)."""
    sweeps = (f"({node},{nodes},{each})" for node, nodes, each, n in map_blocks for _ in range(n))
    return f"(vector,{','.join(sweeps)})"
