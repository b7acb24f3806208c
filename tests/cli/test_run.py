from pathlib import Path

import numpy as np
import pytest
import torch

A, B = np.float32([[1, 2, 3]]), np.float32([10, 20, 30])


@pytest.fixture(autouse=True)
def input_files(project_folder):
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("big_endian.npy", B.astype(">f4"))
    np.save("doubles.npy", B.astype(np.float64))
    np.savez("positional.npz", A, B)
    np.savez_compressed("named.npz", arg1=B, arg0=A)


@pytest.mark.parametrize(
    "flags", ["-i a.npy -i big_endian.npy", "-i arg1=b.npy -i a.npy", "-i positional.npz", "-i named.npz"]
)
def test_inputs_by_position_and_by_name(cli, flags):
    assert cli(f"run add.mlir {flags}").out == "output: float32[1, 3]  11 22 33\n"


def test_files_replace_the_example_tensors_and_keep_its_constants(cli, factory):
    source = factory("Affine(), (x,), {'shift': 1}")
    assert cli(f"run {source} -i x=a.npy").out == "output: float32[1, 3]  2 5 10\n"


def test_a_dynamic_integer_comes_from_a_scalar_array(cli, factory):
    source = factory("confluir.capture(Affine(), (x[0], 4), dynamic_shapes={'shift': 'n'})")
    np.save("shift.npy", 7)
    assert cli(f"run {source} -i b.npy -i shift.npy").out == "output: float32[3]  17 47 97\n"


def test_random_inputs_are_announced_and_repeatable(cli):
    first, second = cli("run add.mlir"), cli("run add.mlir")
    assert "random values: arg0 float32[64, 3], arg1 float32[3]" in first.err
    assert "(min " in first.out
    assert first == second


def test_nested_outputs_are_saved_by_name(cli, factory):
    source = factory("lambda x: {'file': x + 1, 'rest': (x > 0, None, x.bfloat16())}, x")
    cli(f"run {source} -o out.npz")
    with np.load("out.npz") as saved:
        found = {name: (array.dtype.name, array[0, 0]) for name, array in saved.items()}
    assert found == {"file": ("float32", 2), "rest.0": ("bool", True), "rest.2": ("float32", 1)}


def test_a_float32_file_feeds_a_bfloat16_input(cli):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.zeros(3, dtype=torch.bfloat16),)), "relu.pt2")
    assert cli("run relu.pt2 -i b.npy").out == "output: bfloat16[3]  10 20 30\n"


def test_report_with_a_chosen_target_and_thread_count(cli):
    out = cli("run add.mlir -i named.npz --report --target x86-64-v2 --threads 1").out
    assert "kernels, 0 offloaded regions" in out
    assert out.endswith("11 22 33\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-i absent.npy", "there is no file absent.npy"),
        ("-i a.npy", "expected 2 arrays (arg0, arg1), got 1"),
        ("-i a.npy -i y=b.npy", "there is no input 'y'"),
        ("-i named.npz -i arg1=b.npy", "'arg1' was given twice"),
        ("-i arg0=named.npz", "expected one array in named.npz, got 2"),
        ("-i a.npy -i doubles.npy", "input 'arg1': expected dtype float32, got float64"),
        ("-i a.npy -i a.npy", "input 'arg1': expected shape [3], got [1, 3]"),
        ("-i named.npz --threads 0", "threads: expected an integer"),
        ("-i named.npz --target z80", "target: expected one of"),
        ("-o out.txt", "expected a .npz or .npy file"),
    ],
)
def test_bad_flags(error_of, flags, message):
    assert message in error_of(f"run add.mlir {flags}")


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "words.npy", "empty.npy", "cut.npy", "cut.npz"])
def test_files_that_do_not_hold_numbers(error_of, name):
    objects = np.array([{}], dtype=object)
    np.save("objects.npy", objects)
    np.savez("objects.npz", objects)
    np.save("words.npy", ["word"])
    Path("empty.npy").touch()
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-4])
    Path("cut.npz").write_bytes(Path("named.npz").read_bytes()[:-40])
    assert name in error_of(f"run add.mlir -i {name}")


@pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")
def test_complex_numbers_are_read_made_up_shown_and_compared(cli, factory):
    np.save("z.npy", np.full(8, 3 + 4j, np.complex64))
    source = factory("lambda z: z * z.conj() / z, torch.randn(8, dtype=torch.complex64)")
    cli(f"compile {source} -o z.cfl")
    assert cli("run z.cfl -i z.npy").out.endswith("3-4j ...  (magnitude: min 5, mean 5, max 5)\n")
    cli("run z.cfl -o made_up.npy")
    assert np.load("made_up.npy").imag.all()
    assert "matches eager" in cli(f"bench {source} --seconds 0").out


def test_a_function_on_pi_tensors(cli, factory):
    source = factory("lambda x: confluir.pi.relu(x - 1), confluir.pi.ones(1, 3)")
    assert cli(f"run {source} -i a.npy").out == "output: float32[1, 3]  0 1 2\n"
