"""The parts of Airflow that a test may stop, kill or freeze. Each is put back as it was when the test ends."""

import httpx

from tests.support import turns


class Component:
    def __init__(self, airflow, name, normally_running=True):
        self._airflow = airflow
        self._name, self._daemon = name, airflow.daemon(name)
        self._normally_running = normally_running
        self._altered = False

    def start(self, env=None):
        """Start it, with `env` added to its environment, and wait until it works."""
        if env or not self._normally_running:
            turns.disturb(self._restore)
        return self.launch(env)()

    def launch(self, env=None):
        """Start it, and return a function that waits until it works."""
        self._altered = bool(env)
        works = self._readiness_check()
        self._airflow.launch(self._name, env)
        return lambda: self._daemon.wait_for(works, f"the {self._name}", timeout=300)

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

    def _readiness_check(self):
        """Return a function that tells whether the process that is about to start works."""
        raise NotImplementedError

    def _restore(self):
        self.wake()
        if self._altered or not self._normally_running:
            self._daemon.stop()
        if self._normally_running and not self._daemon.running:
            self.start()


class JobRunner(Component):
    """A part that has a row in Airflow's table of jobs. `start` returns that row's id: a trigger's `triggerer_id`."""

    def __init__(self, airflow, name, job_type, normally_running=True):
        super().__init__(airflow, name, normally_running)
        self._job_type = job_type

    def _readiness_check(self):
        known = self._airflow.job_ids(self._job_type)
        return lambda: max(self._airflow.job_ids(self._job_type) - known, default=None)


class ApiServer(Component):
    def _readiness_check(self):
        return self._answers

    def _answers(self):
        try:
            return httpx.get(f"{self._airflow.url}/api/v2/monitor/health", trust_env=False).is_success
        except httpx.TransportError:
            return False


class CeleryWorker(Component):
    def _readiness_check(self):
        earlier = len(self.log())
        return lambda: " ready." in self.log()[earlier:]
