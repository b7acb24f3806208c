"""A sample of ONNX's backend node tests. `make sweep-onnx` runs them all."""

import random

import confluir
from tools.sweep_onnx import node_tests, run_case

SAMPLE = 40


def test_a_sample_is_right_or_refused():
    refused = []
    for case in random.Random(0).sample(node_tests(), SAMPLE):
        try:
            run_case(case)
        except confluir.UnsupportedError:
            refused.append(case.name)
        except Exception as error:
            error.add_note(case.name)
            raise
    assert len(refused) <= 0.15 * SAMPLE, refused
