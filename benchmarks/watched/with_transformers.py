"""Train a small BERT with the transformers Trainer: gradient checkpointing, accumulation and a custom callback."""

import torch
import transformers


class Sentences(torch.utils.data.Dataset):
    def __init__(self, size):
        self.tokens = torch.randint(5, 100, (size, 16))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"input_ids": self.tokens[index], "labels": self.tokens[index, 0] % 2}


class ShowPredictions(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, model, **kwargs):
        model.eval()
        with torch.no_grad():
            print(state.epoch, model(held_out.tokens).logits.sum().item())


def polish(model, data):
    """A few last steps by hand."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    model.train()
    for batch in torch.utils.data.DataLoader(data, 8):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=100, **sizes)
    )
    training, held_out = Sentences(64), Sentences(16)
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=2,
        eval_strategy="epoch",
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model, arguments, None, training, held_out, callbacks=[ShowPredictions()]
    )
    trainer.remove_callback(
        transformers.PrinterCallback
    )  # it prints times, which differ from run to run
    trainer.train()
    print(trainer.evaluate()["eval_loss"])
    polish(model, training)

    model.gradient_checkpointing_disable()
    model.eval()
    exported = torch.export.export(model, (held_out.tokens,))
    print(exported.module()(held_out.tokens).logits.sum().item())
