"""Prints the loss that Hugging Face transformers gives a text, to compare with `train`'s first.

The first step of `train` covers the whole text if `--batch` is at least its number of paragraphs
and none is longer than `--max-tokens`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def mean_loss(model_name: str, text: str) -> float:
    """The mean over all predicted tokens, with each paragraph on its own."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    total, count = 0.0, 0
    for paragraph in text.split("\n\n"):
        tokens = tokenizer(paragraph.strip(), return_tensors="pt").input_ids
        targets = tokens.numel() - 1
        with torch.no_grad():
            total += model(tokens, labels=tokens).loss.item() * targets
        count += targets
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    arguments = parser.parse_args()
    print(f"loss {mean_loss(arguments.model, arguments.text.read_text()):.6f}")


if __name__ == "__main__":
    main()
