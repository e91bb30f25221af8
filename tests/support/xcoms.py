"""A stand-in for one task instance's XComs."""

import json


class XComs:
    def __init__(self):
        self.values, self.is_down = {}, False

    async def get(self, key):
        self._answer()
        return json.loads(self.values.get(key, "null"))

    async def set(self, key, value):
        self._answer()
        self.values[key] = json.dumps(value)

    async def delete(self, key):
        self._answer()
        self.values.pop(key, None)

    def _answer(self):
        if self.is_down:
            raise ConnectionError("Airflow's database is away.")
