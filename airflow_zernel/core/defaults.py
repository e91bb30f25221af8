"""The defaults of the operators' and the targets' arguments. DAG files import this, so it imports no library."""

from __future__ import annotations

from datetime import timedelta
from typing import Final

NODES: Final = 1
GPUS_PER_NODE: Final = 0
LAUNCHER: Final = "auto"
WAIT_FOR_COMPLETION: Final = True
QUEUE_TIMEOUT: Final = timedelta(hours=24)
START_TIMEOUT: Final = timedelta(minutes=30)
STOP_GRACE: Final = 60
RESTARTS_WITH_CHECKPOINTS: Final = 3
CHECKPOINT_BACKUPS: Final = True
NO_RETRY_ON: Final = ("bad_spec",)
STOP_ON_NAN: Final = False
RESUME: Final = "auto"
CLEANUP: Final = "always"

LOST_AFTER: Final = 120
PYTHON: Final = "python3"
NAMESPACE: Final = "default"
SSH_CONN_ID: Final = "ssh_default"
KUBERNETES_CONN_ID: Final = "kubernetes_default"

SENSOR_UNTIL: Final = "succeeded"
POD_PHASES: Final = ("Running",)
POD_MATCH: Final = "all"
