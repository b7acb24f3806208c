"""Greedy text generation with a KV cache. One executable reads the prompt and writes each token.

python examples/generate.py [MODEL] [PROMPT]
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import confluir

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT = "Rivers bend because"
NEW_TOKENS = 64


class Generator:
    def __init__(self, model, capacity=256):
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self.cache = StaticCache(config, max_cache_len=capacity)
        self.cache.early_initialization(1, heads, config.hidden_size // config.num_attention_heads, model.dtype, "cpu")

        def next_token(tokens, cache):
            return model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)

        # The executable updates the cache in place, as the model would.
        example = torch.zeros(1, 4, dtype=torch.int64), self.cache
        self.step = confluir.compile(next_token, example, dynamic_shapes={"tokens": {1: "count"}})

    def __call__(self, tokens, count, stop=None):
        self.cache.reset()
        for _ in range(count):
            tokens = self.step(tokens, self.cache)
            yield tokens.item()
            if tokens.item() == stop:
                return


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(name)


def encode(tokenizer, prompt):
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
        )
    return tokenizer(prompt, return_tensors="pt").input_ids


def main(names, prompt):
    for name in names:
        print(f"Compiling {name} ...", file=sys.stderr)
        model, tokenizer = load(name)
        tokens = encode(tokenizer, prompt)
        generate = Generator(model, capacity=tokens.shape[1] + NEW_TOKENS)
        start = time.perf_counter()
        written = list(generate(tokens, NEW_TOKENS, stop=tokenizer.eos_token_id))
        rate = len(written) / (time.perf_counter() - start)
        print(f"{prompt}\n{tokenizer.decode(written, skip_special_tokens=True)}\n[{rate:.0f} tokens a second]\n")


if __name__ == "__main__":
    main(sys.argv[1:2] or MODELS, " ".join(sys.argv[2:]) or PROMPT)
