import os
import signal

import pytest
import torch

import confluir
from confluir.ir import passes
from confluir.ir.context import new_context, working_in
from tests.helpers import assert_matches_eager


def test_a_crash_of_the_worker_is_a_compile_error_and_the_next_compile_works(monkeypatch):
    send = passes._Worker.send

    def crash_and_send(worker, *job):
        os.kill(worker._process.pid, signal.SIGSEGV)
        send(worker, *job)

    with monkeypatch.context() as patch:
        patch.setattr(passes._Worker, "send", crash_and_send)
        with pytest.raises(confluir.CompileError, match="SIGSEGV"):
            confluir.compile(torch.tanh, (torch.ones(3),))
    assert_matches_eager(torch.tanh, torch.ones(3))


def test_a_failing_pass_reports_its_diagnostic():
    with working_in(new_context()), pytest.raises(confluir.CompileError, match="no-such-pass"):
        passes.run_passes(b"module {}", ["no-such-pass"])
