"""An Airflow as the Helm chart deploys it: CeleryExecutor, and parts that share no disk."""

import json
import secrets

from tests.support import workspace
from tests.support.airflow import logs, services
from tests.support.airflow.components import CeleryWorker
from tests.support.airflow.stack import Airflow

# Every part has the same paths, as containers of one image do, but its own disk behind them.
ON_OWN_DISK = """
    disk=$1 dags=$2 && shift 2
    [ -z "$dags" ] || mount --bind "$dags" "$disk/airflow/dags"
    mount --rbind "$disk/airflow" "$AIRFLOW_HOME"
    mount --bind "$disk/home" "$HOME"
    mount -t tmpfs others "$disk/.."
    cd "$AIRFLOW_HOME"
    exec "$@"
"""
WITH_DAG_FILES = ("dag-processor", "worker")
FAB = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"


class SplitAirflow(Airflow):
    """It runs only inside the test bed, since Airflow's log servers listen on every address."""

    commands = Airflow.commands | {"triggerer": ["triggerer"], "worker": ["celery", "worker"]}
    runs_tasks = "worker"

    def __init__(self, prefix, remote_logging=False, fab=False):
        super().__init__(prefix)
        self._fab = fab
        self.store = services.ObjectStore(f"{prefix}s3", self.address) if remote_logging else None
        if "worker" in self.commands:
            self.worker = CeleryWorker(self, "worker")
            self.services.append(self.worker)

    def disk(self, part):
        """The folder that holds a part's `home` and `airflow`: its HOME and its AIRFLOW_HOME."""
        return workspace.folder(f"{self._prefix}disks") / part

    def add_bed_connection(self, conn_id, **fields):
        self.secrets.add_connection(conn_id, **fields)

    def log_files(self, folder, prefix):
        files = {}
        for part in self.commands:
            files |= logs.read_files(self.disk(part) / "airflow/logs" / folder, prefix)
        # An upload empties the local file, so the store is read last. For a moment both have the same lines.
        for key, text in self.store.read(f"airflow/{folder}/{prefix}").items() if self.store else ():
            name, uploaded = key.rpartition("/")[2], logs.whole_lines(f"{text.rstrip()}\n")
            known = set(uploaded)
            files[name] = uploaded + [line for line in files.get(name, []) if line not in known]
        return files

    def close(self):
        try:
            super().close()
        finally:
            self.daemon("redis").kill()
            if self.store:
                self.store.stop()

    def _start_backing_services(self):
        worker_port, trigger_port = workspace.free_ports(2)
        logging = {"worker_log_server_port": worker_port, "trigger_log_server_port": trigger_port}
        logging["triggerer_log_server_port"] = trigger_port  # The API server of Airflow 3.1 reads this name.
        if self.store:
            self.store.start()
            folder = f"s3://{self.store.bucket}/airflow"
            logging |= {"remote_logging": True, "remote_base_log_folder": folder, "remote_log_conn_id": "s3"}
        logins = {"core": {"auth_manager": FAB}} if self._fab else {}
        return [*super()._start_backing_services(), self._start_executor(), {"logging": logging}, logins]

    def _start_executor(self):
        broker = services.start_redis(f"{self._prefix}redis")
        celery = {"broker_url": broker, "operation_timeout": 30, "sync_parallelism": 1, "worker_concurrency": 12}
        return {"core": {"executor": "CeleryExecutor"}, "celery": celery}

    def _more_variables(self):
        # Not in the secrets backend, so that its outage costs no logs.
        return {"AIRFLOW_CONN_S3": json.dumps(self.store.connection())} if self.store else {}

    def _prepare_database(self):
        super()._prepare_database()
        if self._fab:
            password = secrets.token_hex(8)
            admin = f"-u admin -f Ad -l Min -e admin@example.invalid -r Admin -p {password}"
            self.cli("airflow", "users", "create", *admin.split(), timeout=300)
            self.passwords_file.write_text(json.dumps({"admin": password}))

    def _command(self, part):
        disk, dags = self.disk(part), self.dags_folder if part in WITH_DAG_FILES else ""
        for folder in ("home", "airflow/dags"):
            (disk / folder).mkdir(parents=True, exist_ok=True)
        return ["unshare", "--mount", "sh", "-ec", ON_OWN_DISK, part, disk, dags, *super()._command(part)]
