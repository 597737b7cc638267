"""A real instance for a test to talk to."""

import itertools
import os
import subprocess

import flux

TIMEOUT = 60
_numbers = itertools.count()


class Instance:
    """It lasts until ``stop``, or until the test process dies: its program waits on our pipe."""

    def __init__(self, directory, *options):
        self.directory = directory
        self.log_path = directory / f"instance-{next(_numbers)}.log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                ["flux", "start", *options, "sh", "-c", "echo $FLUX_URI; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=directory,
                text=True,
            )
        self.leader_uri = self.process.stdout.readline().strip()
        assert self.leader_uri, self.log_path.read_text()

    def uri(self, rank=0):
        return f"{self.leader_uri.removesuffix('0')}{rank}"

    def connect(self, rank=0):
        return flux.Flux(self.uri(rank))

    def broker_pid(self, rank):
        with self.connect(rank) as handle:
            return int(handle.attr_get("broker.pid"))

    def run(self, *command, rank=0, **options):
        """Run a command inside the instance."""
        environment = {**os.environ, "FLUX_URI": self.uri(rank)}
        defaults = {"capture_output": True, "text": True, "timeout": TIMEOUT, "cwd": self.directory}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        return subprocess.run(command, env=environment, **(defaults | options))

    def flux(self, *args, **options):
        """The output of a flux command that must succeed."""
        result = self.run("flux", *map(str, args), **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def stop(self):
        """Returns the exit code. A fault that a broker logged fails the test."""
        self.process.stdin.close()
        self.process.stdout.close()
        try:
            self.process.wait(TIMEOUT)
        finally:
            self.process.terminate()
        log = self.log_path.read_text()
        assert "internal error" not in log and "Traceback" not in log, log
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
