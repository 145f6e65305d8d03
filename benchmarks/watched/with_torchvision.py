"""Train ResNet-18 in plain PyTorch: loader workers, an EMA copy, weight averaging, a checkpoint and an export."""

import argparse

import torch
import torchvision
from torch import nn
from torch.optim import swa_utils
from torch.utils.data import DataLoader
from torchvision import transforms


def loader(size, offset, **options):
    transform = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    return DataLoader(
        torchvision.datasets.FakeData(size, (3, 32, 32), 10, transform, None, offset), 8, **options
    )


def build():
    model = torchvision.models.resnet18()
    model.fc = nn.Identity()
    width = model(torch.rand(2, 3, 32, 32)).shape[1]
    model.fc = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, 10))
    return model


def train_one_epoch(model, ema, data, optimizer):
    model.train()
    for images, labels in data:
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ema.update_parameters(model)
    return loss.item()


@torch.inference_mode()
def mean_loss(model, data):
    model.eval()
    losses = [nn.functional.cross_entropy(model(images), labels).item() for images, labels in data]
    return sum(losses) / len(losses)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    torch.manual_seed(0)
    training, held_out = loader(32, 0, shuffle=True, num_workers=2), loader(16, 1000)
    model = build()
    ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    for epoch in range(options.epochs):
        loss = train_one_epoch(model, ema, training, optimizer)
        schedule.step()
        print(epoch, loss, mean_loss(model, held_out))
    swa_utils.update_bn(training, ema)
    print("averaged", mean_loss(ema, held_out))
    torch.save(model.state_dict(), "last.pt")

    served = build()
    served.load_state_dict(torch.load("last.pt"))
    served.eval()
    torch.export.save(torch.export.export(served, (torch.rand(2, 3, 32, 32),)), "served.pt2")


if __name__ == "__main__":
    main()
