"""A stand-in for the PyTorchJob controller of Kubeflow's training operator v1.9, faults and all.

It covers a Master, Workers or both. It has no admission webhook, `elasticPolicy`, `backoffLimit`,
`ttlSecondsAfterFinished`, gang scheduling or `restartPolicy: ExitCode`.
"""

import sys

from tests.support import turns, workspace
from tests.support.daemons import Daemon


class StandIn:
    def __init__(self, init_image):
        self._init_image = init_image
        self._daemon = Daemon("pytorchjob-stand-in")

    def start(self):
        if not self._daemon.running:
            self._daemon.start(sys.executable, "-um", f"{__name__}.main", self._init_image, cwd=workspace.CHECKOUT)

    def stop(self):
        """Take the controller down until `start`, or the end of the test."""
        turns.disturb(self.start)
        self._daemon.kill()
