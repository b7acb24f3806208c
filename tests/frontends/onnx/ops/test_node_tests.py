"""A sample of ONNX's backend node tests. `make sweep-onnx` runs them all."""

import random

from confluir.conformance.backend import Backend, shipped
from confluir.conformance.cases import Sampling
from confluir.conformance.stages import Stages
from confluir.conformance.suites.onnx_nodes import cases

SAMPLE = 40


def test_a_sample_is_right_or_refused():
    stages = Stages(Backend.of(shipped("cpu")), announce=lambda _: None)
    outcomes = {case.id: stages.check(case) for case in random.Random(0).sample(cases(Sampling()), SAMPLE)}

    assert {name: outcome for name, outcome in outcomes.items() if outcome.status not in ("pass", "unsupported")} == {}
    refused = [name for name, outcome in outcomes.items() if outcome.status == "unsupported"]
    assert len(refused) <= 0.15 * SAMPLE, refused
