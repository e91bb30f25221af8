"""The upgrade test's training script. It prints numbered lines until its gate opens, and then how many there were."""

import errno
import os
import sys
import time
from pathlib import Path

from airflow_zernel import training

gate, folder, ending = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
rank, restart = int(os.environ["RANK"]), int(os.environ["ZERNEL_RESTART"])
training.stopping()  # From here on, SIGTERM only sets a flag.
print(f"start {restart} of {os.environ['ZERNEL_JOB']} under the agent of {training.INSTALLED_AS}")

if rank == 0 and restart == 0:
    checkpoint = Path(os.environ["ZERNEL_CHECKPOINT_DIR"], "first")
    checkpoint.parent.mkdir(exist_ok=True)
    checkpoint.write_text("weights")
    training.checkpoint(str(checkpoint))

if restart:
    gate = folder / "finish"  # The first gate is open already.
runs_until_stopped = ending == "fail once" and not restart and rank == 0

count = 0
while not training.stopping():
    print(f"line {restart}.{count}")
    count += 1
    if gate.exists() and not runs_until_stopped:
        break
    time.sleep(0.2)
print(f"start {restart} printed {count} lines")

if training.stopping():
    (folder / f"saved-{rank}").touch()
elif ending == "fail once" and not restart:
    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))  # A restart follows, and no machine is blamed.
else:
    training.report(step=7, loss=0.25)
    training.result(accuracy=0.5, resumed=bool(training.resume_from()))
