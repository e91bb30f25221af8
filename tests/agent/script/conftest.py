import pytest


@pytest.fixture
def run(runner, site):
    """Runs a task to its end, with one plain process on each node."""
    return lambda source=None, **given: runner.run(source, **{"launcher": "direct", **site.arguments(), **given})
