"""A secrets backend that keeps each secret in a file, and can be switched off. Airflow's processes import it."""

import os
from pathlib import Path

import requests
from airflow.secrets import BaseSecretsBackend


class SwitchableBackend(BaseSecretsBackend):
    def __init__(self, folder):
        super().__init__()
        self._folder = Path(folder)

    def get_conn_value(self, conn_id, team_name=None):
        return self._read("connections", conn_id)

    def get_variable(self, key, team_name=None):
        return self._read("variables", key)

    def _read(self, kind, name):
        if {"all", os.environ.get("ZERNEL_TEST_PART")}.intersection(os.listdir(self._folder / "off")):
            # Vault's client lets this error of `requests` through when its server is away.
            raise requests.ConnectionError("The secrets backend is switched off: [Errno 111] Connection refused")
        file = self._folder / kind / name
        return file.read_text() if file.is_file() else None
