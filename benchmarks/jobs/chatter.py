"""Print the time now and then until a gate opens, and then note the time and exit."""

import os
import sys
import time
from pathlib import Path

folder, name = Path(__file__).parent, sys.argv[1]
(folder / f"{name}.up").touch()
limit = time.time() + 300
for beat in range(10**9):
    if (folder / f"{name}.gate").exists() or time.time() > limit:
        break
    if beat % 17 == 0:
        print(f"printed at {time.time():.4f}", flush=True)
    time.sleep(0.02)
(folder / f"{name}.exit").write_text(str(time.time()))
os._exit(0)
