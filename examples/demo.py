"""Semantic search with a pretrained sentence encoder, compiled once for every batch size and sentence length."""

import contextlib
import statistics
import sys
import time

import confluir

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-3
DOCUMENTS = [
    "Knead the dough for ten minutes, then leave it to rise somewhere warm.",
    "The night train to Vienna leaves from platform four.",
    "A compiler translates source code into instructions that a processor can execute.",
    "Tomato plants need six hours of sun and regular watering.",
    "The central bank raised interest rates to slow inflation.",
    "Octopuses can change colour to hide from predators.",
]
QUESTIONS = [
    "How do I bake bread?",
    "Which sea animal uses camouflage?",
    "Why did my mortgage get more expensive?",
    "What turns a program into machine code?",
]


def main():
    with step("Importing PyTorch and Transformers"):
        import torch
        import transformers

    torch.set_grad_enabled(False)
    with step(f"Loading {MODEL} (a 90 MB download the first time)"):
        transformers.logging.set_verbosity_error()
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL).eval()

    def tokenize(texts):
        return tokenizer(texts, padding=True, return_tensors="pt")

    documents = tokenize(DOCUMENTS)
    with step("Compiling to native code"):
        dynamic_shapes = {name: {0: "batch", 1: "length"} for name in documents}
        compiled = confluir.compile(model, kwargs=documents, dynamic_shapes=dynamic_shapes)

    print(f"\nSearching {len(DOCUMENTS)} sentences by meaning:")
    index = embed(compiled, documents)
    for question in QUESTIONS:
        similarity, best = (index @ embed(compiled, tokenize([question]))[0]).max(dim=0)
        print(f"  {question}\n    {similarity:.2f}  {DOCUMENTS[best]}")

    print("\nThe same executable against eager PyTorch (the error is a share of the largest output):")
    print(f"  {'batch x tokens':<16}{'error':>9}{'eager':>12}{'Confluir':>12}{'speed':>9}")
    for inputs in (tokenize(QUESTIONS[:1]), documents, tokenize([" ".join(DOCUMENTS + QUESTIONS)])):
        expected, actual = model(**inputs).last_hidden_state, compiled(**inputs).last_hidden_state
        error = (actual - expected).abs().max() / expected.abs().max()
        eager_ms, compiled_ms = median_milliseconds([model, compiled], inputs)
        shape = " x ".join(map(str, inputs.input_ids.shape))
        print(f"  {shape:<16}{error:>9.1e}{eager_ms:>9.2f} ms{compiled_ms:>9.2f} ms{eager_ms / compiled_ms:>8.1f}x")
        if not error <= TOLERANCE:
            sys.exit(f"The error is above {TOLERANCE}.")


def embed(encoder, inputs):
    """One unit vector for each sentence: the direction of the mean of its tokens, padding apart."""
    total = (encoder(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(dim=1)
    return total / total.norm(dim=1, keepdim=True)


def median_milliseconds(encoders, inputs, rounds=4, seconds=0.15):
    """The encoders take turns, so that a machine whose speed drifts favours neither."""
    samples = [[] for _ in encoders]
    for _ in range(rounds):
        for encoder, times in zip(encoders, samples, strict=True):
            deadline = time.perf_counter() + seconds
            while (start := time.perf_counter()) < deadline:
                encoder(**inputs)
                times.append(time.perf_counter() - start)
    return [1e3 * statistics.median(times) for times in samples]


@contextlib.contextmanager
def step(title):
    print(f"{title} ...", flush=True)
    start = time.perf_counter()
    yield
    print(f"  done in {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
