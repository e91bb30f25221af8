import sys

from datasets import Dataset
from pausing import after_step
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

folder, pretrained, *resume = sys.argv[1:]


class Pause(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        print("began at step", state.global_step)

    def on_step_end(self, args, state, control, **_):
        after_step(state.global_step)


set_seed(0)
no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
model = AutoModelForCausalLM.from_config(
    AutoConfig.from_pretrained(pretrained, n_layer=1, n_head=1, n_embd=8, **no_dropout)
)
settings = {"max_steps": 12, "save_steps": 4, "per_device_train_batch_size": 1, "learning_rate": 0.01}
trainer = SFTTrainer(
    model,
    SFTConfig(folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **settings),
    train_dataset=Dataset.from_dict({"text": [f"The square of {n} is {n * n}." for n in range(8)]}),
    processing_class=AutoTokenizer.from_pretrained(pretrained),
    peft_config=LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM"),
    callbacks=[Pause()],
)
trainer.train(resume_from_checkpoint=resume[0] if resume else None)
print("\ntrained", sum(each.sum().item() for each in trainer.model.parameters() if each.requires_grad))
