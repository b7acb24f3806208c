"""Sentence embeddings from a published ONNX model, through ONNX Runtime and without PyTorch.

Needs `pip install huggingface-hub tokenizers`, and downloads 90 MB.
"""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import confluir.ort

CHECKPOINT = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How do I make my neural network run faster?"
ANSWERS = [
    "Sourdough needs a long, cool rise.",
    "Compiling a model to native code speeds up inference.",
    "The night train to Vienna leaves at ten.",
]


def embed(session: onnxruntime.InferenceSession, tokenizer: Tokenizer, sentences: list[str]) -> np.ndarray:
    """A unit vector for each sentence: the mean of its tokens' states."""
    encodings = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: np.array([getattr(item, field) for item in encodings]) for name, field in fields.items()}
    (states,) = session.run(["last_hidden_state"], feed)
    totals = (states * feed["attention_mask"][..., None]).sum(1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def main() -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(CHECKPOINT, "tokenizer.json"))
    tokenizer.enable_padding()
    path = hf_hub_download(CHECKPOINT, "onnx/model.onnx")
    session = confluir.ort.session(path)
    print(confluir.ort.explain(session))

    (question,), answers = embed(session, tokenizer, [QUESTION]), embed(session, tokenizer, ANSWERS)
    print(f"\n{QUESTION}")
    for similarity, answer in sorted(zip(answers @ question, ANSWERS, strict=True), reverse=True):
        print(f"{similarity:6.2f}  {answer}")

    plain = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(answers, embed(plain, tokenizer, ANSWERS), atol=1e-5)
    print("\nThe embeddings match ONNX Runtime's own.")


if __name__ == "__main__":
    main()
