"""What a test can do to a deployment's secrets backend, which is `importable/switchable_secrets.py`."""

import json

from tests.support import turns


class SecretsBackend:
    def __init__(self, folder, parts):
        self.folder, self._parts = folder, parts
        for name in ("connections", "variables", "off"):
            (folder / name).mkdir(exist_ok=True)

    def settings(self):
        arguments = json.dumps({"folder": str(self.folder)})
        return {"secrets": {"backend": "switchable_secrets.SwitchableBackend", "backend_kwargs": arguments}}

    def add_connection(self, conn_id, conn_type, extra=None, **fields):
        connection = {"conn_type": conn_type, "extra": extra or {}, **fields}
        (self.folder / "connections" / conn_id).write_text(json.dumps(connection))
        return conn_id

    def add_variable(self, key, value):
        (self.folder / "variables" / key).write_text(value)
        return key

    def off(self, part="all"):
        """Make every look-up fail, or those of one part, until `on` is called or the test ends."""
        assert part == "all" or part in self._parts, f"this Airflow has no {part}, only {list(self._parts)}"
        turns.disturb(self.on)
        (self.folder / "off" / part).touch()

    def on(self):
        for switch in (self.folder / "off").iterdir():
            switch.unlink()
