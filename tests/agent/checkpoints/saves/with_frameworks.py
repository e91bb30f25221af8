"""Ways to save of the frameworks on top of PyTorch. See killing.py."""

import os

import accelerate
import datasets
import deepspeed
import diffusers
import lightning
import peft
import tokenizers
import torch
import transformers
from diffusers.loaders import StableDiffusionLoraLoaderMixin
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer
from with_torch import fill, values

Trainer = transformers.Trainer
ZERO = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": {"stage": 2}}
deepspeed.ops.__compatible_ops__.clear()  # or it would compile its own collectives, and not use gloo's
datasets.disable_progress_bars()
diffusers.logging.set_verbosity_error()


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


class Steps(TrainerCallback):
    def __init__(self, arm):
        self.arm = arm

    def on_step_end(self, args, state, control, model, **_):
        for weight in trained(model):
            torch.nn.init.constant_(weight, state.global_step)
        if state.global_step == 2:
            self.arm()


class Loaded(BaseException):
    pass


class StopWhenLoaded(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        raise Loaded([state.global_step, *values(trained(model))])


class HuggingFace:
    ranks, stride, rows = 2, 3, ({"input_ids": [0, 1], "labels": [0, 1]},) * 16

    def model(self):
        return GPT2LMHeadModel(GPT2Config(vocab_size=2, n_positions=4, n_embd=4, n_layer=1, n_head=1))

    def options(self, steps):
        sizes = {"max_steps": steps, "save_steps": 1, "per_device_train_batch_size": 1}
        return {**sizes, "use_cpu": True, "report_to": [], "disable_tqdm": True}

    def trainer(self, folder, steps, callback):
        arguments = TrainingArguments(folder, **self.options(steps))
        return Trainer(self.model(), arguments, train_dataset=list(self.rows), callbacks=[callback])

    def train(self, folder, arm):
        self.trainer(str(folder), 2, Steps(arm)).train()

    def load(self, path):
        try:
            self.trainer(os.path.dirname(path), 3, StopWhenLoaded()).train(resume_from_checkpoint=path)
        except Loaded as loaded:
            return loaded.args[0]


class TrlWithLora(HuggingFace):
    ranks = 1

    def trainer(self, folder, steps, callback):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
        return SFTTrainer(
            self.model(),
            SFTConfig(folder, bf16=False, gradient_checkpointing=False, **self.options(steps)),
            train_dataset=datasets.Dataset.from_list(list(self.rows)),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="b", pad_token="a"),
            peft_config=peft.LoraConfig(r=1, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"),
            callbacks=[callback],
        )


class HuggingFaceWithDeepSpeed(HuggingFace):
    def options(self, steps):
        return {**super().options(steps), "use_cpu": False, "ddp_backend": "gloo", "deepspeed": dict(ZERO)}


class Counter:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Accelerate:
    ranks = 2

    def prepare(self):
        accelerator, model, counter = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 4), Counter()
        model, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        accelerator.register_for_checkpointing(counter)
        return accelerator, model, counter

    def save(self, accelerator, folder, step):
        accelerator.save_state(folder / f"step_{step}")

    def train(self, folder, arm):
        accelerator, model, counter = self.prepare()
        for counter.step in (1, 2):
            fill(model, counter.step)
            self.save(accelerator, folder, counter.step)
            accelerator.wait_for_everyone()
            if counter.step == 1:
                arm()

    def load(self, path):
        accelerator, model, counter = self.prepare()
        accelerator.load_state(path, map_location="cpu")
        return [counter.step, *values(model.parameters())]


class DiffusersLora(Accelerate):
    """As in the training scripts of Diffusers: hooks save and load the weights, and only rank 0 saves."""

    def prepare(self):
        accelerator, model, counter = super().prepare()

        def save(models, weights, folder):
            StableDiffusionLoraLoaderMixin.save_lora_weights(
                folder, unet_lora_layers={"lora.weight": weights[0]["weight"]}
            )
            weights.clear()

        def load(models, folder):
            state, _ = StableDiffusionLoraLoaderMixin.lora_state_dict(
                folder, local_files_only=True, weight_name="pytorch_lora_weights.safetensors"
            )
            fill(models.pop(), state["unet.lora.weight"].mean().item())

        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        return accelerator, model, counter

    def save(self, accelerator, folder, step):
        if accelerator.is_main_process:
            accelerator.save_state(folder / f"checkpoint-{step}")


class DeepSpeed:
    ranks, stride = 2, 2

    def engine(self):
        deepspeed.init_distributed("gloo")
        model = torch.nn.Linear(4, 4)
        return deepspeed.initialize(
            model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0), config=dict(ZERO)
        )[0]

    def save(self, engine, folder, step):
        engine.save_checkpoint(str(folder))

    def train(self, folder, arm):
        engine = self.engine()
        for step in (1, 2):
            engine.backward(engine(torch.ones(1, 4)).sum())
            engine.step()
            self.save(fill(engine, step), folder, step)
            if step == 1:
                arm()

    def load(self, path):
        engine = self.engine()
        engine.load_checkpoint(path)
        return [engine.global_steps, *values(engine.module.parameters())]


class DeepSpeedAsInLightning(DeepSpeed):
    """A stand-in: Lightning's strategy refuses a CPU, so this makes its call to DeepSpeed."""

    def save(self, engine, folder, step):
        engine.save_checkpoint(str(folder / f"epoch=0-step={step}.ckpt"), tag="checkpoint")


class Module(lightning.LightningModule):
    def __init__(self, arm):
        super().__init__()
        self.layer, self.arm = torch.nn.Linear(4, 4), arm

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_train_start(self):
        if not self.arm:
            raise Loaded([self.global_step, *values(self.parameters())])

    def training_step(self, batch, _):
        return self.layer(batch).sum()

    def on_before_zero_grad(self, optimizer):
        if self.global_step == 1:
            self.arm()

    def optimizer_step(self, *arguments, **options):
        step = self.global_step + 1
        super().optimizer_step(*arguments, **options)
        fill(self, step)


class Lightning:
    ranks = 1

    def strategy(self):
        return "auto"

    def fit(self, folder, steps, arm, resume=None):
        saving = ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        machine = {"accelerator": "cpu", "devices": self.ranks, "strategy": self.strategy()}
        trainer = lightning.Trainer(max_steps=steps, callbacks=[saving], **machine, **quiet)
        trainer.fit(Module(arm), torch.utils.data.DataLoader(torch.ones(16, 4)), ckpt_path=resume)

    def train(self, folder, arm):
        self.fit(folder, 2, arm)

    def load(self, path):
        try:
            self.fit(os.path.dirname(path), 3, None, path)
        except Loaded as loaded:
            return loaded.args[0]


class LightningWithFsdp(Lightning):
    """FSDP2. `FSDPStrategy` needs a GPU, and writes the same files."""

    ranks, stride = 2, 2

    def strategy(self):
        return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
