import sys

import lightning
import torch
from pausing import after_step

folder, *resume = sys.argv[1:]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_start(self):
        print("\nbegan at step", self.global_step)

    def training_step(self, batch):
        after_step(self.global_step)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


lightning.seed_everything(0)
model, rows = Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=2)
trainer = lightning.Trainer(
    default_root_dir=folder, accelerator="cpu", strategy="ddp", num_nodes=2, devices=1, max_epochs=3
)
trainer.fit(model, rows, ckpt_path=resume[0] if resume else None)
print("\ntrained", sum(each.sum().item() for each in model.parameters()))
