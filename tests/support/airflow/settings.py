"""The stack's configuration: quick to react, and patient with an overloaded machine."""

import secrets
from pathlib import Path

from cryptography.fernet import Fernet


def common_settings(address, port, passwords_file):
    url = f"http://{address}:{port}"
    return {
        "api": {"host": address, "port": port, "base_url": url, "workers": 1, "secret_key": secrets.token_hex()},
        "api_auth": {"jwt_secret": secrets.token_hex(64)},
        "core": {
            "dag_discovery_safe_mode": False,
            "dag_ignore_file_syntax": "regexp",
            "dagbag_import_timeout": 120,
            "dags_are_paused_at_creation": False,
            "default_task_retry_delay": 1,
            "execution_api_server_url": f"{url}/execution/",
            "executor": "LocalExecutor",
            "fernet_key": Fernet.generate_key().decode(),
            "hostname_callable": "socket.gethostname",
            "load_examples": False,
            "min_serialized_dag_update_interval": 0,
            "parallelism": 12,
            "plugins_folder": Path(__file__).with_name("plugins"),
            "simple_auth_manager_passwords_file": passwords_file,
        },
        "dag_processor": {  # Look for new files all the time, and parse each once.
            "bundle_refresh_check_interval": 0,
            "dag_file_processor_timeout": 150,
            "min_file_process_interval": 86400,
            "print_stats_interval": 0,
            "refresh_interval": 1,
        },
        "logging": {"colored_console_log": False},
        "scheduler": {
            "scheduler_heartbeat_sec": 1,
            "scheduler_idle_sleep_time": 0.4,
            "task_instance_heartbeat_timeout": 45,
            "task_instance_heartbeat_timeout_detection_interval": 3,
            "trigger_timeout_check_interval": 2,
        },
        "triggerer": {"job_heartbeat_sec": 2, "triggerer_health_check_threshold": 15},
        "workers": {"execution_api_timeout": 30, "min_heartbeat_interval": 2},
    }


def as_variables(*layers):
    """Return the environment variables for settings by section. A later layer wins."""
    return {
        f"AIRFLOW__{section}__{key}".upper(): str(value)
        for sections in layers
        for section, values in sections.items()
        for key, value in values.items()
    }
