import pytest
import torch

import confluir


def test_a_sparse_result_is_refused_and_not_made_dense():
    with pytest.raises(confluir.UnsupportedError, match="sparse_coo"):
        confluir.compile(lambda x: x.to_sparse(), (torch.ones(3),))
