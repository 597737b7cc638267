"""The command that runs our own code in a new Python.

That Python ignores the user's PYTHON* variables and working directory, which could break it. The
variables stay in its environment, for the programs that it starts.
"""

import importlib.util
import os
import sys

_PACKAGES = ("flux", "flux_broker", "flux_cmd", "flux_common", "flux_launcher", "flux_modules")


def python_command(code: str) -> list[str]:
    specs = [importlib.util.find_spec(name) for name in _PACKAGES]
    ours = [os.path.dirname(os.path.dirname(s.origin)) for s in specs if s and s.origin]
    # Our dependencies may be on a path that only this process knows, so ours is searched last.
    rest = [entry for entry in sys.path if os.path.isabs(entry)]
    prelude = (
        f"import sys; sys.path[:0] = [p for p in {list(dict.fromkeys(ours))!a} "
        f"if p not in sys.path]; sys.path += [p for p in {rest!a} if p not in sys.path]"
    )
    return [sys.executable, "-I", "-c", f"{prelude}; {code}"]
