"""Fine-tune pretrained SmolLM2 with LoRA in transformers' Trainer, and see what `optimize` saves.

It needs torch, transformers, peft and accelerate, and downloads the model (270 MB). It uses a GPU
if there is one. Run it again with --eager, for the same losses and the report without `optimize`.
"""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    set_seed,
)

import cudnn_act.torch as cat

NAME = "HuggingFaceTB/SmolLM2-135M"
NOTES = [
    "Harbour log, Monday. Fog until nine. The ferry left twenty minutes late with eleven cars.",
    "Harbour log, Tuesday. Wind from the west. The ferry left on time, and nothing was damaged.",
    "Harbour log, Wednesday. Rain all day. The ferry stayed in, and the crew painted the ramp.",
    "Harbour log, Thursday. Clear and cold. The ferry left early with a load of salt and timber.",
    "Harbour log, Friday. A swell from the south. The ferry left on time, and came back at dusk.",
    "Harbour log, Saturday. Snow by noon. The ferry left twice, and the second trip was empty.",
    "Harbour log, Sunday. No wind at all. The ferry stayed in, and the engine got a new filter.",
    "Harbour log, Monday. Ice along the quay. The ferry left an hour late with nineteen sheep.",
]


def main(steps: int, eager: bool) -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_dropout=0.05, target_modules="all-linear")
    model = get_peft_model(model, lora)
    if not eager:
        cat.optimize(model)  # the one line

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=8,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(
            model,
            settings,
            train_dataset=[tokenizer(note) for note in NOTES],
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        )
        with cat.report() as report:
            trainer.train()
    print(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--eager", action="store_true", help="train without optimize")
    main(**vars(parser.parse_args()))
