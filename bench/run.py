"""Usage: run.py FLUX [NAME...]. Runs the files ``bench_NAME.py``, or all, against that flux."""

import os
import subprocess
import sys
from pathlib import Path

here = Path(__file__).parent
flux, *names = sys.argv[1:]
os.environ["PATH"] = f"{Path(flux).absolute().parent}:{os.environ['PATH']}"
scripts = [here / f"bench_{name}.py" for name in names] or sorted(here.glob("bench_*.py"))
sys.exit(max(subprocess.run([sys.executable, script]).returncode for script in scripts))
