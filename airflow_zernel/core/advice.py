"""What to do about each cause, where the evidence suggests nothing more particular."""

from __future__ import annotations

from airflow_zernel.core.spec import Cause

ADVICE: dict[Cause, str] = {
    "user_error": "Mend the script or its arguments. Run as it is, it will probably fail the same way.",
    "import_error": "Install the module in the image or with setup=, or ship it with code=. Check python= too.",
    "gpu_out_of_memory": "Lower the batch size, or shard the model. If that fitted before, see who else held the GPU.",
    "host_out_of_memory": "Give the node more memory (memory= on Kubernetes), or use fewer data loader workers.",
    "shared_memory": "Enlarge /dev/shm (shm= on Kubernetes, --shm-size in container_args), or use fewer workers.",
    "disk_full": "Make room on the disk, keep fewer checkpoints, or write to a larger volume.",
    "diverged": "Lower the learning rate or clip gradients, and move away any checkpoint saved after it began.",
    "hardware": "Take the machine out of service, and check its GPUs with nvidia-smi -q and its kernel log.",
    "driver": "Reboot the machine, or make its NVIDIA driver suit the job's CUDA version.",
    "network": 'Check the network between the nodes. env={"NCCL_DEBUG": "INFO"} shows which interface is used.',
    "port_in_use": "Free the port, or do not fix one: a free MASTER_PORT is chosen at each start.",
    "stalled": "The stacks show where each rank waits. If the job only needs longer, raise stall_timeout.",
    "node_lost": "Check the machine and its network. With a checkpoint_dir, and a spare host, the job heals by itself.",
    "preempted": "Save checkpoints more often and on SIGTERM, or use capacity that is not taken away.",
    "image_pull": "Check the image's name and tag, and the credentials for its registry.",
    "unschedulable": "Ask for less, or free some capacity.",
    "timeout": "Raise that limit, or let a retry continue from a checkpoint.",
    "cancelled": "Clear the task to run it again.",
    "bad_spec": "Mend the argument that the message names.",
    "unknown": "Read the nodes' last lines in the log. [zernel] signatures_file can teach the provider this failure.",
}
