"""How fast a job's standard streams are, through ``flux run`` on a node other than rank 0's."""

import os
import tempfile

from harness import inside, is_inside, is_ours, report, seconds

RUN = "flux run --requires=rank:1"
# In MB. flux-core takes at most 32 MiB of input, and is too slow for much output.
SMALL, LARGE = 10, 300
LINE = "0123456789" * 7 + "012345678"


def rate(pipeline):
    """In MB/s, for the whole command. ``{0}`` in it is the number of bytes."""
    size = LARGE if is_ours() else SMALL
    return size / seconds("sh", "-c", pipeline.format(size * 10**6))


if is_inside():
    check = "| wc -c | grep -qx {0}"
    text = f"{RUN} sh -c 'yes {LINE} | head -c {{0}}' {check}"
    report("output of flux run, lines of text", rate(text), "MB/s")
    report("output of flux run, zeros", rate(f"{RUN} head -c {{0}} /dev/zero {check}"), "MB/s")
    with tempfile.NamedTemporaryFile() as file:
        file.write(os.urandom(10**7))
        file.flush()
        binary = f"{RUN} sh -c 'while cat {file.name}; do :; done | head -c {{0}}' {check}"
        report("output of flux run, random bytes", rate(binary), "MB/s")
    feed = f"yes {LINE} | head -c {{0}} | {RUN} -o input.limit=32M wc -c | grep -qx {{0}}"
    report("input of flux run, lines of text", rate(feed), "MB/s")
    count = f"{RUN} seq 1500000 | wc -l | grep -qx 1500000"
    report("flux run seq 1500000", seconds("sh", "-c", count), "s")
else:
    inside(__file__, "-s2")
