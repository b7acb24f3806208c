"""Batch inference on Ray: compile once, put the executable in the object store, and score batches in actors.

    pip install ray
    python examples/ray_batches.py

The actors import neither PyTorch nor MLIR.
"""

import contextlib
import os
import site
import sys
import tempfile
from pathlib import Path

# A cluster of this machine alone, on the loopback address, that reports to nobody.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import numpy as np
import ray
from ray.util import ActorPool

import confluir
from confluir import pi

ACTORS, FEATURES = 2, 256


@ray.remote(num_cpus=1)
class Scorer:
    def __init__(self, executable):
        self.executable = executable

    def score(self, batch):
        return self.executable(batch)

    def heavy_imports(self):
        return sorted({"torch", "torch_mlir"} & sys.modules.keys())


@contextlib.contextmanager
def local_cluster():
    # Even with its statistics off, Ray asks the clouds' metadata servers where it runs, unless it finds this file.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home)
        with ray.init(address="local", num_cpus=ACTORS, include_dashboard=False, object_store_memory=200 << 20):
            yield


def main():
    # A PyTorch or ONNX model, or `confluir.load("model.cfl", threads=1)`, would do as well.
    model = pi.nn.Sequential(pi.nn.Linear(FEATURES, 1024), pi.nn.ReLU(), pi.nn.Linear(1024, 10))
    rows = np.random.default_rng(0).standard_normal((10_000, FEATURES), np.float32)
    # Ray gives each actor one CPU, and does not hold it to that.
    executable = confluir.compile(model, (rows[:64],), dynamic_shapes=[{0: "batch"}], threads=1)

    batches = np.array_split(rows, 37)
    with local_cluster():
        shared = ray.put(executable)
        actors = [Scorer.remote(shared) for _ in range(ACTORS)]
        scores = np.concatenate(list(ActorPool(actors).map(lambda actor, batch: actor.score.remote(batch), batches)))
        imported = ray.get(actors[0].heavy_imports.remote())

    w1, b1, w2, b2 = (parameter.numpy() for parameter in model.parameters())
    np.testing.assert_allclose(scores, np.maximum(rows @ w1.T + b1, 0) @ w2.T + b2, atol=1e-4)
    print(f"{ACTORS} actors scored {len(scores):,} rows in {len(batches)} batches, and agree with NumPy")
    print("PyTorch or MLIR in an actor:", imported or "neither")


if __name__ == "__main__":
    main()
