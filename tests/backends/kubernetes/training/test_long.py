"""What takes minutes, or PyTorch."""

import pytest

from tests.support.namespaces import kinds
from tests.support.waiting import holds_for

pytestmark = pytest.mark.long


@kinds("PyTorchJob")
def test_workers_wait_for_a_master_for_longer_than_the_operator_would(ns):
    task = ns.start_with_node_0_held()
    holds_for(lambda: not task.done, "the job waits", 220, interval=1)
    ns.release_node_0()

    assert (task.value["state"], task.value["restarts"]) == ("succeeded", 0)


def test_a_dataloader_has_more_than_the_usual_shared_memory(ns):
    script = """
        import torch
        from airflow_zernel import training
        images = torch.ones(4, 2**22)  # 64 MiB a batch, which is all that a container gets by itself
        batches = list(torch.utils.data.DataLoader([*images, *images], batch_size=4, num_workers=1))
        training.result(shared=sum(batch.nbytes for batch in batches if batch.is_shared()))
    """
    assert ns.run(script).value["result"] == {"shared": 128 * 2**20}
