"""Job ids."""

from functools import cache

from flux_common.formats import fluid
from flux_common.host.user_environment import ascii_only, user_environment


@cache
def _ascii_only() -> bool:
    return ascii_only(user_environment())


class JobID(int):
    """A job's id, made from a number or from its decimal, hex, dothex or F58 text."""

    _orig: str | None = None

    def __new__(cls, value: int | str) -> "JobID":
        if isinstance(value, str):
            jobid = super().__new__(cls, fluid.parse(value))
            jobid._orig = value
            return jobid
        if not isinstance(value, int) or not 0 <= value < 1 << 64:
            raise ValueError(f"{value!r} is not a job id")
        return super().__new__(cls, value)

    @property
    def orig(self) -> str:
        """The id as it was given."""
        return self._orig or self.dec

    @property
    def f58(self) -> str:
        return fluid.f58(self, _ascii_only())

    @property
    def f58plain(self) -> str:
        return fluid.f58(self, True)

    @property
    def dec(self) -> str:
        return int.__repr__(self)

    @property
    def hex(self) -> str:
        return hex(self)

    @property
    def dothex(self) -> str:
        return fluid.dothex(self)

    @property
    def kvs(self) -> str:
        return f"job.{self.dothex}"

    def encode(self, encoding: str = "dec") -> str:
        if encoding not in ("dec", "f58", "f58plain", "hex", "dothex", "kvs"):
            raise ValueError(f"job ids cannot be written as {encoding}")
        return str(getattr(self, encoding))

    def __str__(self) -> str:
        return self.f58

    def __repr__(self) -> str:
        return f"JobID({self.dec})"


def id_parse(jobid_str: str) -> int:
    return int(JobID(jobid_str))


def id_encode(jobid: int, encoding: str = "f58") -> str:
    return JobID(jobid).encode(encoding)
