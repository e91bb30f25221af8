import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
texts = [tokenizer(f"The square of {n} is {n * n}.")["input_ids"] for n in range(2, 10)]
arguments = TrainingArguments(
    "out", max_steps=3, per_device_train_batch_size=1, logging_steps=1, save_strategy="no", use_cpu=True, optim="sgd"
)
Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in texts]).train()
print("\ntrained", arguments.world_size, sum(parameter.sum().item() for parameter in model.parameters()))
