"""Keep a PyTorchJob's Workers waiting for a Master that is late.

The training operator gives each Worker an init container that looks for the Master for 200 seconds, and then fails
the job. Pulling a training image or adding a node often takes longer, so one of ours goes before it.
"""

from __future__ import annotations

from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.common.names import WAIT_FOR_MASTER
from airflow_zernel.backends.kubernetes.training.building.merge import merge

PROGRAM = """\
import signal, socket, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
master, end = sys.argv[1], time.time() + float(sys.argv[2])
while time.time() < end:
    try:
        socket.getaddrinfo(master, None)
        sys.exit()
    except OSError:
        time.sleep(0.5)
sys.exit(master + " has not started.")
"""
# With these, Python is found where the main container finds it, and the namespace's rules are kept as well.
SHARED_FIELDS = ("image", "imagePullPolicy", "command", "env", "envFrom", "volumeMounts", "securityContext")


def waiting_for(master: str, pod: Object, seconds: float) -> Object:
    """Return the pod with a last init container that ends when the name `master` resolves."""
    main = pod["spec"]["containers"][0]
    # A ResourceQuota demands these of every container. The same again adds nothing to what the pod asks for.
    resources = {
        kind: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
        for kind, amounts in main.get("resources", {}).items()
        if kind in ("requests", "limits")
    }
    container = {
        "name": WAIT_FOR_MASTER,
        **{field: main[field] for field in SHARED_FIELDS if field in main},
        "args": ["-I", "-S", "-c", PROGRAM, master, str(seconds)],
        "resources": resources,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return merge(pod, {"spec": {"initContainers": [container]}})
