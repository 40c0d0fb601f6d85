import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_conforms


@pytest.mark.slow
def test_every_op_keeps_its_contract_with_gradients():
    report = assert_conforms("cpu_ref", dtypes=[torch.float32, torch.bfloat16], quick=True)
    assert {each.op for each in report.results} == set(kc.ops.__all__)
    for each in report.results:
        assert (each.status, each.declined) == ("passed", 0), each
        assert each.gradients, each
