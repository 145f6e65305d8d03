"""Train ResNet-18 under Lightning, with its search for a learning rate, weight averaging and a checkpoint."""

import lightning
import torch
import torchvision
from lightning.pytorch.callbacks import Callback, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = torchvision.models.resnet18(num_classes=10)

    def forward(self, images):
        return self.net(images)

    def loss(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class ShowPredictions(Callback):
    def __init__(self, images):
        self.images = images

    def on_train_epoch_end(self, trainer, module):
        module.eval()
        with torch.no_grad():
            print(trainer.current_epoch, module(self.images).softmax(1).max().item())
        module.train()


def data(size):
    return DataLoader(TensorDataset(torch.randn(size, 3, 32, 32), torch.randint(10, (size,))), 8)


if __name__ == "__main__":
    lightning.seed_everything(0)
    training, held_out, images = data(32), data(16), torch.randn(4, 3, 32, 32)
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
    }
    model = Classifier()
    Tuner(lightning.Trainer(**quiet)).lr_find(
        model, training, num_training=5, max_lr=0.01, update_attr=False
    )
    callbacks = [ShowPredictions(images), StochasticWeightAveraging(0.01, swa_epoch_start=2)]
    trainer = lightning.Trainer(max_epochs=3, callbacks=callbacks, **quiet)
    trainer.fit(model, training, held_out)
    trainer.save_checkpoint("last.ckpt")

    served = Classifier.load_from_checkpoint("last.ckpt")
    served.eval()
    print(served(images).sum().item())
    traced = torch.jit.trace(served.net, images, check_trace=False)
