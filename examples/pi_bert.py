"""A BERT encoder written in pi, with MiniLM's published weights. It needs `tokenizers`, and no PyTorch."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import confluir
from confluir import pi
from confluir.pi import nn
from confluir.pi.nn import functional as F

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["Two rivers meet and flow on as one.", "The streams join here.", "Bake the bread for forty minutes."]


class Embeddings(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, positions = config["hidden_size"], config["max_position_embeddings"]
        self.word_embeddings = nn.Embedding(config["vocab_size"], width, config["pad_token_id"])
        self.position_embeddings = nn.Embedding(positions, width)
        self.token_type_embeddings = nn.Embedding(config["type_vocab_size"], width)
        self.LayerNorm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.register_buffer("position_ids", pi.arange(positions).unsqueeze(0))

    def forward(self, input_ids, token_type_ids):
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(token_type_ids)
        return self.LayerNorm(x + self.position_embeddings(self.position_ids[:, : input_ids.size(1)]))


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.heads = heads

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs, config):
        super().__init__()
        self.dense = nn.Linear(inputs, config["hidden_size"])
        self.LayerNorm = nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        attention = SelfAttention(width, config["num_attention_heads"])
        self.attention = nn.ModuleDict({"self": attention, "output": Output(width, config)})
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(width, inner)})
        self.output = Output(inner, config)

    def forward(self, x, mask):
        x = self.attention.output(self.attention.self(x, mask), x)
        return self.output(F.gelu(self.intermediate.dense(x)), x)


class Bert(nn.Module):
    """The nesting gives the weights the names that they have in the published file."""

    def __init__(self, config):
        super().__init__()
        self.embeddings = Embeddings(config)
        self.encoder = nn.ModuleDict(
            {"layer": nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))}
        )
        self.pooler = nn.ModuleDict({"dense": nn.Linear(config["hidden_size"], config["hidden_size"])})

    def forward(self, input_ids, attention_mask, token_type_ids):
        """The state of each token, and the pooled state of the first."""
        x, mask = self.embeddings(input_ids, token_type_ids), attention_mask[:, None, None, :].bool()
        for layer in self.encoder.layer:
            x = layer(x, mask)
        return x, self.pooler.dense(x[:, 0]).tanh()


def load():
    model = Bert(json.loads(Path(hf_hub_download(CHECKPOINT, "config.json")).read_text()))
    model.load_state_dict(hf_hub_download(CHECKPOINT, "model.safetensors"))
    return model.eval()


def tokenize(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(CHECKPOINT, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}


def main():
    example = tokenize(SENTENCES[:1])
    shapes = {name: {0: "batch", 1: "length"} for name in example}
    encode = confluir.compile(load(), kwargs=example, dynamic_shapes=shapes)

    inputs = tokenize(SENTENCES)
    states, _ = encode(**inputs)
    meanings = (states * inputs["attention_mask"][..., None]).sum(1)
    meanings /= np.linalg.norm(meanings, axis=1, keepdims=True)
    for sentence, similarity in zip(SENTENCES, meanings @ meanings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    return states


if __name__ == "__main__":
    main()
