"""The shell that ends the initial program when its broker is killed."""

import subprocess
import sys

from instance import TIMEOUT

# The keyboard stops the whole group over and over. Only what we spawn can be stopped by it.
ARM_UNDER_CTRL_Z = """
import os, signal
from flux_broker.system.initial_program import DeadMansSwitch
os.setpgid(0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
group = os.getpid()
if not os.fork():
    while os.getppid() == group:
        os.killpg(group, signal.SIGTSTP)
    os._exit(0)
for _ in range(200):
    DeadMansSwitch(group, []).disarm()
"""


def test_ctrl_z_while_it_is_armed_does_not_hang_its_broker():
    subprocess.run([sys.executable, "-c", ARM_UNDER_CTRL_Z], check=True, timeout=TIMEOUT)
