"""Lets tests run side by side on shared parts, and gives an `exclusive` test the parts to itself."""

from contextlib import ExitStack, contextmanager

from tests.support import workspace

_exclusive = False
_repairs = ExitStack()


@contextmanager
def take(exclusive):
    global _exclusive
    with ExitStack() as held:
        # Whoever waits keeps the queue shut, so a stream of shared turns cannot starve an exclusive one.
        with workspace.lock("queue"):
            held.enter_context(workspace.lock("turn", shared=not exclusive))
        _exclusive = exclusive
        yield


def disturb(repair=None):
    """Declare a fault that other tests would notice. `repair` is called when the test ends."""
    assert _exclusive, "this disturbs other tests: mark the test with @pytest.mark.exclusive"
    if repair:
        _repairs.callback(repair)


def repair():
    _repairs.close()
