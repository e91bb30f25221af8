"""Fine-tune a language model with an unmodified `Trainer` script, and resume it after any interruption.

The provider reads the loss from `Trainer`'s output and knows the layout of its checkpoints. After a fault, a preemption
or a retry, it adds `resume_args` with the newest checkpoint that is whole.
"""

from airflow.sdk import DAG

from airflow_zernel import ZernelTrainOperator, targets

TARGET = targets.ssh("gpu_pool", hosts="gpu1,gpu2,gpu3", python="~/venvs/transformers/bin/python")
NODES, GPUS_PER_NODE = 2, 8
MODELS = "/mnt/models"  # a folder that the hosts share
PARAMS = {"model": "distilbert/distilgpt2", "text": "/mnt/data/corpus.txt", "steps": 2000}

with DAG("huggingface_finetune", schedule=None, params=PARAMS, tags=["zernel"]):
    ZernelTrainOperator(
        task_id="finetune",
        script="language_model/finetune.py",
        args=[
            *("--model", "{{ params.model }}"),
            *("--text", "{{ params.text }}"),
            *("--steps", "{{ params.steps }}"),
            *("--output_dir", "{checkpoint_dir}"),
        ],
        checkpoint_dir=MODELS + "/{{ run_id | replace(':', '') }}",
        resume_args=["--resume_from_checkpoint", "{checkpoint}"],
        # For a gated model: secrets={"HF_TOKEN": "conn:huggingface/password"},
        nodes=NODES,
        gpus_per_node=GPUS_PER_NODE,
        stop_on_nan=True,
        retries=2,
        target=TARGET,
    )
