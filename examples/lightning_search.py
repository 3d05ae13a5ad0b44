"""A Lightning objective with DDP and pruning: the objective of studies/lightning.yaml."""

import lightning
import optuna
import torch
from convnet import build, normalized
from digit_images import load
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader, TensorDataset

import hpsearch.dist.torch as hvd


class Classifier(lightning.LightningModule):
    def __init__(self, lr, dropout):
        super().__init__()
        self.lr, self.net = lr, build(dropout)

    def training_step(self, batch, index):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.net(normalized(images)), labels)

    def validation_step(self, batch, index):
        images, labels = batch
        self.log(
            "accuracy", (self.net(normalized(images)).argmax(1) == labels).float().mean(), sync_dist=True
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class Pruning(lightning.Callback):
    def __init__(self, trial, monitor):
        self.trial, self.monitor = trial, monitor

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.trial.report(trainer.callback_metrics[self.monitor], trainer.current_epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned()


class OneDeviceEach(TorchElasticEnvironment):
    """Lightning takes a rank's device from a list, by its local rank. Here each rank lists only its own."""

    def local_rank(self):
        return 0


def loader(images, labels, **options):
    return DataLoader(
        TensorDataset(torch.tensor(images).unsqueeze(1), torch.tensor(labels).long()), **options
    )


def objective(trial, data=None, epochs=5, batch_size=32):
    (images, labels), _ = load(data)
    held_out = len(labels) // 6
    train = loader(images[held_out:], labels[held_out:], batch_size=batch_size, shuffle=True)
    validation = loader(images[:held_out], labels[:held_out], batch_size=256)

    torch.manual_seed(trial.seed + hvd.rank())
    model = Classifier(trial.params["lr"], trial.params["dropout"])
    device = hvd.device()
    with hvd.torch_process_group():
        trainer = lightning.Trainer(
            strategy="ddp",
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            num_nodes=hvd.size(),
            plugins=[OneDeviceEach()],
            max_epochs=epochs,
            callbacks=[Pruning(trial, "accuracy")],
            default_root_dir=trial.dir,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, train, validation)
    return trainer.callback_metrics["accuracy"]
