"""Real models against ONNX Runtime, both directly and with the provider taking every node."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import confluir.ort
from benchmarks.rows import ROWS
from examples import onnx_embeddings
from tests.ort.samples import assert_same, plain_session, strict


def sentences(batch, length):
    """The first fills the length, and the others are padded."""
    random = np.random.default_rng([batch, length])
    lengths = np.array([length, *random.integers(1, length + 1, batch - 1)])
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = random.integers(1000, 20000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def assert_both_match(path, feeds):
    """Returns the executable and the session, each of which was compiled once for all the feeds."""
    executable, session, plain = confluir.compile(path), confluir.ort.session(path, strict()), plain_session(path)
    (region,) = confluir.ort.explain(session).claimed
    for feed in feeds:
        expected = plain.run(None, feed)
        assert_same(executable(**feed), expected, share=1e-4)
        assert_same(session.run(None, feed), expected, share=1e-4)
    assert confluir.ort.explain(session).claimed[0].report is region.report
    return executable, session


def kinds(report):
    return Counter(kernel.kind for kernel in report.kernels)


def test_minilm_as_published():
    path = hf_hub_download(onnx_embeddings.CHECKPOINT, "onnx/model.onnx")
    executable, session = assert_both_match(path, [sentences(*shape) for shape in [(1, 1), (1, 16), (3, 37), (2, 128)]])
    for report in executable.report, confluir.ort.explain(session).claimed[0].report:
        assert (kinds(report)["attention"], kinds(report)["normalization"]) == (6, 13)
    with pytest.raises(InvalidArgument, match="Confluir"):
        session.run(None, sentences(1, 513))


@pytest.mark.slow
def test_the_embeddings_example_finds_the_answer(capsys):
    onnx_embeddings.main()
    lines = capsys.readouterr().out.splitlines()
    assert "speeds up inference" in lines[lines.index(onnx_embeddings.QUESTION) + 1]


@cache
def kinds_from_torch(name):
    from benchmarks import models

    return kinds(confluir.compile(*models.load(ROWS[name])).report)


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("name", ["minilm-128", "distilgpt2", "resnet-50", "vit-base"])
def test_an_export_matches_and_runs_the_kernels_of_its_source(name, exporter, tmp_path):
    from benchmarks import models

    models.export(*models.load(ROWS[name]), tmp_path / "model.onnx", exporter)
    executable, session = assert_both_match(tmp_path / "model.onnx", [ROWS[name].inputs()])
    for report in executable.report, confluir.ort.explain(session).claimed[0].report:
        ours, theirs = kinds(report), kinds_from_torch(name)
        # An export reads the attention mask through a table of indices, where PyTorch slices it.
        assert ours - theirs <= Counter(gather=1)
        assert theirs - ours <= Counter(elementwise=1)
