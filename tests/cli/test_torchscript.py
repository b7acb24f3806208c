import numpy as np
import torch

from confluir.cli import main
from tests import scripting


class Folds(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.sum() > 0 else -x


def test_a_scripted_file_runs_on_inputs(capsys):
    scripting.script(Folds()).save("folds.pt")
    np.save("x.npy", np.array([[1, -3], [0, 1]], np.float32))
    assert main(["run", "folds.pt", "-i", "x=x.npy", "--dynamic", "x:0=rows", "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == [[-1, 3], [0, -1]]
    assert main(["run", "folds.pt"]) != 0
    assert "pass --input" in capsys.readouterr().err


def test_a_traced_file_prints_a_stage(capsys):
    scripting.trace(torch.nn.Linear(3, 2), torch.ones(4, 3)).save("linear.pt")
    np.save("x.npy", np.ones((5, 3), np.float32))
    assert main(["import", "linear.pt", "-i", "x.npy", "-t", "globalized"]) == 0
    assert "torch.global_slot.get @weight" in capsys.readouterr().out
