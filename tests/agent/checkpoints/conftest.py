import textwrap

import pytest

from tests.agent.checkpoints.scripts import PRELUDE


@pytest.fixture
def start(runner, site, tmp_path):
    def start(source, **arguments):
        defaults = {"checkpoint_dir": str(tmp_path / "ckpt"), "resume_args": ["--resume", "{checkpoint}"]}
        source = textwrap.dedent(PRELUDE) + textwrap.dedent(source)
        return runner.start(source, launcher="direct", **{**defaults, **site.arguments(), **arguments})

    return start
