"""All that these scripts share. It only makes a tiny training last until the test has killed a node."""

import os
import time


def after_step(step):
    while step == 10 and os.path.exists(os.environ["PAUSE"]):
        print("paused", flush=True)
        time.sleep(5)
