"""An ordinary Hugging Face `Trainer` script. It knows nothing of Airflow."""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

BLOCK = 64

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--output_dir", required=True)
parser.add_argument("--resume_from_checkpoint")
options = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(encoding="utf-8"))["input_ids"]
blocks = [tokens[start : start + BLOCK] for start in range(0, len(tokens) - BLOCK + 1, BLOCK)]
settings = TrainingArguments(
    output_dir=options.output_dir,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    logging_steps=5,
    save_steps=0.1,
    save_total_limit=2,
    report_to="none",
)
trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=settings,
    train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
)
trainer.train(resume_from_checkpoint=options.resume_from_checkpoint)
