"""Fine-tunes a pretrained masked language model as a masked diffusion model, and fills in text.

    python examples/masked_language_model.py book.txt --fill "the [MASK] [MASK] went home." --output tuned

The model is loaded by name from Hugging Face, or from a directory such as an earlier `--output`.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from tqdm import trange
from transformers import AutoModelForMaskedLM, AutoTokenizer

import fmkernels as fm


class Backbone(nn.Module):
    """Maps [B, L] tokens to the [B, L, H] input of `head`. The masks imply the time, so t is unused."""

    def __init__(self, model, tokenizer):
        super().__init__()
        self.model, self.tokenizer, self.head = model, tokenizer, model.get_output_embeddings()
        self.head_name = next(name for name, module in model.named_modules() if module is self.head)
        model.set_submodule(self.head_name, nn.Identity())  # The model's `logits` are now hidden states.

    def forward(self, x, t):
        x = nn.functional.pad(x, (1, 0), value=self.tokenizer.cls_token_id)
        x = nn.functional.pad(x, (0, 1), value=self.tokenizer.sep_token_id)
        return self.model(x).logits[:, 1:-1]

    def save(self, output_directory):
        self.model.set_submodule(self.head_name, self.head)
        self.model.save_pretrained(output_directory)
        self.tokenizer.save_pretrained(output_directory)
        self.model.set_submodule(self.head_name, nn.Identity())


def train_model(backbone, tokens, steps, batch_size, length, learning_rate):
    """Trains on random windows of the [N] tokens."""
    windows, mask_token = tokens.unfold(0, min(length, len(tokens)), 1), backbone.tokenizer.mask_token_id
    optimizer = torch.optim.AdamW(backbone.train().parameters(), learning_rate, fused=True)
    for _ in (progress_bar := trange(steps, desc="training")):
        data = windows[torch.randint(len(windows), (batch_size,), device=tokens.device)]
        t = fm.sample_time(batch_size, device=data.device)
        x_t = fm.discrete.interpolate(mask_token, data, t)
        with torch.autocast(data.device.type, torch.bfloat16, enabled=data.is_cuda):
            hidden = backbone(x_t, t)
            loss = fm.discrete.masked_cross_entropy(
                hidden, data, x_t, t, mask_token=mask_token, head=backbone.head
            )
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(backbone.parameters(), 1.0)
        optimizer.step()
        progress_bar.set_postfix(loss=f"{loss.item():.3f}")


def fill_masks(backbone, x, temperature):
    """Reveals one of the [L] tokens in each step, the most confident first."""
    mask_token = backbone.tokenizer.mask_token_id
    options = {"mask_token": mask_token, "order": "confidence", "temperature": temperature, "top_p": 0.95}
    steps = int((x == mask_token).sum())
    return fm.discrete.sample(backbone.eval(), x[None], steps=steps, head=backbone.head, **options)[0]


def read_text(path, encoding):
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({error}); pass its encoding as --encoding"
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters; if it is UTF-16 text, pass --encoding utf-16-le")
    return text


def create_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])

    def add_option(name, default, description, **options):
        parser.add_argument(name, default=default, help=f"{description} (default: %(default)s)", **options)

    parser.add_argument("text_file", type=Path, help="the training text")
    parser.add_argument(
        "--fill", help="text with mask tokens to fill in (default: continue the file's start)"
    )
    parser.add_argument("--output", type=Path, help="a new or empty directory for the fine-tuned model")
    add_option("--model", "distilbert/distilbert-base-uncased", "a name on Hugging Face, or a directory")
    add_option("--encoding", "utf-8-sig", "the encoding of the file")
    add_option("--steps", 300, "training steps", type=int)
    add_option("--batch-size", 16, "windows in a step", type=int)
    add_option("--length", 64, "tokens in a window", type=int)
    add_option("--learning-rate", 5e-5, "the learning rate of AdamW", type=float)
    add_option("--temperature", 0.7, "the sampling temperature", type=float)
    add_option("--device", "cuda" if torch.cuda.is_available() else "cpu", "the torch device")
    return parser


def prepare_inputs(args):
    """Validates the arguments, and returns the tokenizer, the training tokens and the tokens to fill in."""
    if min(args.batch_size, args.length) < 1 or min(args.steps, args.temperature, args.learning_rate) < 0:
        raise ValueError("--batch-size and --length must be positive, and no number may be negative")
    text, tokenizer = read_text(args.text_file, args.encoding), AutoTokenizer.from_pretrained(args.model)
    if None in (tokenizer.mask_token_id, tokenizer.cls_token_id, tokenizer.sep_token_id):
        raise ValueError(f"--model {args.model} is not a masked language model such as BERT")
    tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    if not tokens:
        raise ValueError(f"{args.text_file} has no text")
    if args.fill is None:
        x = tokens[:16] + [tokenizer.mask_token_id] * 16
    elif tokenizer.mask_token_id not in (x := tokenizer.encode(args.fill, add_special_tokens=False)):
        raise ValueError(f"--fill must contain {tokenizer.mask_token}, once for each token to generate")
    if max(args.length, len(x)) > tokenizer.model_max_length - 2:
        raise ValueError(f"--length and --fill are limited to {tokenizer.model_max_length - 2} tokens")
    if args.output is not None:
        args.output.mkdir(parents=True, exist_ok=True)
        if any(args.output.iterdir()):
            raise ValueError(f"--output {args.output} is not empty")
    return tokenizer, torch.tensor(tokens, device=args.device), torch.tensor(x, device=args.device)


def main(arguments=None):
    parser = create_parser()
    args = parser.parse_args(arguments)
    try:
        tokenizer, tokens, x = prepare_inputs(args)
        backbone = Backbone(AutoModelForMaskedLM.from_pretrained(args.model), tokenizer).to(args.device)
    except (OSError, ValueError, LookupError) as error:
        parser.error(str(error))
    print(f"read {len(tokens)} tokens")
    torch.manual_seed(0)
    train_model(backbone, tokens, args.steps, args.batch_size, args.length, args.learning_rate)
    if args.output is not None:
        backbone.save(args.output)
    print(tokenizer.decode(fill_masks(backbone, x, args.temperature)))


if __name__ == "__main__":
    main()
