import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Model()
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", num_nodes=2, devices=1, max_steps=3, logger=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=8))
print("\ntrained", trainer.world_size, sum(parameter.sum().item() for parameter in model.parameters()))
