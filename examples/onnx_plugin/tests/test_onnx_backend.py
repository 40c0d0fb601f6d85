from kernel_core.testing import assert_conforms


def test_every_kernel_keeps_its_ops_contract():
    assert_conforms("onnx")
