"""The broker's log, as ``flux dmesg`` reads it."""

from flux.constants import FLUX_RPC_STREAMING


def test_a_follower_that_falls_behind_is_told_how_much_it_missed(start):
    instance, count = start("-Slog-ring-size=300"), 1000
    with instance.connect() as writer, instance.connect() as reader:
        request = {"follow": True, "new": True}
        stream = reader.rpc("log.dmesg", request, flags=FLUX_RPC_STREAMING)._stream()
        next(stream)
        for number in range(count):
            writer.rpc("log.append", {"source": "me", "level": 6, "text": str(number)}).get()
        texts = []
        while str(count - 1) not in texts:
            texts += [entry[4] for entry in next(stream)["entries"]]
    before = len(texts) - 301
    assert texts[:before] + texts[-300:] == [*map(str, range(before)), *map(str, range(700, count))]
    assert texts[before] == f"{700 - before} entries left the log before they could be read"
