"""A triggerer that a test may stop, kill or freeze. It is put back as it was when the test ends."""

from tests.support import turns


class Triggerer:
    def __init__(self, airflow, name, normally_running=True):
        self._airflow = airflow
        self._name, self._daemon = name, airflow.daemon(name)
        self._normally_running = normally_running

    def start(self):
        """Start it, and return its job's id, which is the `triggerer_id` of the triggers that it takes."""
        if not self._normally_running:
            turns.disturb(self._restore)
        known = self._airflow.job_ids("TriggererJob")
        self._airflow.launch(self._name, "triggerer", "--skip-serve-logs")
        return self._daemon.wait_for(lambda: self._airflow.job_ids("TriggererJob") - known, "the triggerer").pop()

    def stop(self):
        turns.disturb(self._restore)
        self._daemon.stop()

    def kill(self):
        turns.disturb(self._restore)
        self._daemon.kill()

    def freeze(self):
        turns.disturb(self._restore)
        self._daemon.freeze()

    def wake(self):
        self._daemon.wake()

    def processes(self):
        return self._daemon.processes()

    def log(self):
        return self._daemon.log()

    def _restore(self):
        self.wake()
        if not self._normally_running:
            self._daemon.stop()
        elif not self._daemon.running:
            self.start()
