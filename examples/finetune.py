"""Fine-tunes a causal language model on your text: the objective of studies/finetune.yaml.

It needs `pip install transformers`. A complete trial leaves a model for `from_pretrained` in its folder.
"""

from functools import cache
from pathlib import Path

import optuna
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import hpsearch
import hpsearch.dist.torch as hvd


def read(text):
    """The UTF-8 file `text`, or each file under that folder that is not hidden."""
    root = Path(text).expanduser()
    inside = [path for path in root.rglob("*") if "/." not in f"/{path.relative_to(root)}"]
    for path in sorted({path.resolve() for path in inside if path.is_file()}) if root.is_dir() else [root]:
        try:
            yield path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text. Convert it, or move it away.") from None


@cache  # a rank's process outlives its trials, so it tokenizes once
def load(text, model_name, context):
    """Gives the tokenizer, and blocks of `context` tokens to train on and, from the end, to validate on."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokens = []
    for document in read(text):
        tokens += [*tokenizer.encode(document, verbose=False), tokenizer.eos_token_id]
    if len(tokens) < 10 * context:
        raise ValueError(f"{text} has {len(tokens)} tokens, but at least {10 * context} are needed.")
    blocks = torch.tensor(tokens[: len(tokens) - len(tokens) % context]).view(-1, context)
    held_out = len(blocks) // 10
    return tokenizer, blocks[:-held_out], blocks[-held_out:]


def loss_of(model, blocks):
    blocks = blocks.to(hvd.device())
    return model(blocks, labels=blocks, use_cache=False).loss


@torch.no_grad()
def validation_loss(model, blocks, micro_batch):
    """Of this rank's shard. Shards may differ in length, or be empty, so the mean carries its weight."""
    model.eval()
    shard = blocks[hvd.rank() :: hvd.size()]
    total = sum(loss_of(model, part).item() * len(part) for part in shard.split(micro_batch) if len(part))
    return hpsearch.Mean(total / max(len(shard), 1), weight=len(shard))


def objective(
    trial,
    text,
    model_name="distilbert/distilgpt2",
    context=256,  # tokens in a block
    rounds=9,  # each ends with a report and a checkpoint
    round_blocks=256,  # the same for every batch size, so that a round is a fair unit for the pruner
    validation_blocks=64,  # at most
    micro_batch=2,  # blocks in one backward pass of one rank: as many as fit its memory
):
    batch_size = trial.params["batch_size"]  # over all ranks, so it means the same on any number of them
    passes, rest = divmod(batch_size, hvd.size() * micro_batch)
    if rest or round_blocks % batch_size:
        raise ValueError(
            f"batch_size ({batch_size}) must divide round_blocks ({round_blocks}), and be a multiple of "
            f"ranks x micro_batch ({hvd.size()} x {micro_batch})."
        )
    tokenizer, train, validation = load(text, model_name, context)
    validation = validation[:: -(-len(validation) // validation_blocks)]

    model = AutoModelForCausalLM.from_pretrained(model_name).to(hvd.device())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = torch.optim.AdamW(
        model.parameters(), trial.params["lr"], weight_decay=trial.params["weight_decay"], fused=True
    )
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), backward_passes_per_step=passes)
    steps = rounds * round_blocks // batch_size
    schedule = get_linear_schedule_with_warmup(optimizer, int(trial.params["warmup"] * steps), steps)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    done = 0
    if saved := trial.load_checkpoint():
        for name, part in parts.items():
            part.load_state_dict(saved.pop(name))
        done = saved["done"]
        print(f"Going on after round {done}")

    torch.manual_seed(trial.seed)
    epochs = -(-rounds * round_blocks // len(train))
    order = torch.cat([torch.randperm(len(train)) for _ in range(epochs)])  # the same on every rank

    for number in range(done + 1, rounds + 1):
        # Dropout differs between ranks, and is the same whether or not the trial was interrupted.
        torch.manual_seed(trial.seed + number * hvd.size() + hvd.rank())
        model.train()
        for batch in order[(number - 1) * round_blocks : number * round_blocks].split(batch_size):
            for micro in batch[hvd.rank() :: hvd.size()].split(micro_batch):
                (loss_of(model, train[micro]) / passes).backward()  # only the last pass is exchanged
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

        loss = validation_loss(model, validation, micro_batch)
        trial.report(loss, number)
        if trial.should_prune():
            trial.save_checkpoint(None)
            raise optuna.TrialPruned()
        if number < rounds:
            trial.save_checkpoint(
                {"done": number} | {name: part.state_dict() for name, part in parts.items()}
            )

    if hvd.rank() == 0:
        model.save_pretrained(trial.dir / "model")
        tokenizer.save_pretrained(trial.dir / "model")
    trial.save_checkpoint(None)  # with Adam's state, it is three times the model's size
    return loss
