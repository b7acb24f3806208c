"""ONNX Runtime's own list of ops and attributes, against what we convert."""

import onnx
import pytest
from onnxruntime.capi import _pybind_state as registered

import confluir.ort
from confluir.frontends.onnx import why_unsupported
from confluir.frontends.onnx.registry import converter_for
from tests.frontends.onnx.ops.judging import difference, expected, model_of
from tests.frontends.onnx.ops.test_attributes import drawn
from tests.ort.samples import strict

OLDEST_OPSET = 7


def with_default_attributes(schema):
    node = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
    for name, attribute in schema.attributes.items():
        if attribute._default_value:
            node.attribute.append(onnx.AttributeProto.FromString(attribute._default_value))
            node.attribute[-1].name = name
    return node


def is_replaced_by(schema, opset):
    """Whether a later version of the op is the one in that opset."""
    is_standard = onnx.defs.has(schema.name, opset, schema.domain)
    return is_standard and onnx.defs.get_schema(schema.name, opset, schema.domain).since_version > schema.since_version


def test_no_op_is_refused_for_a_default_attribute_or_for_being_early():
    on_the_cpu = {(k.domain, k.op_name) for k in registered.get_all_opkernel_def() if k.provider.startswith("CPU")}
    refused = {}
    for schema in registered.get_all_operator_schema():
        node, opset = with_default_attributes(schema), max(schema.since_version, OLDEST_OPSET)
        is_its_own = not schema.domain and not onnx.defs.has(schema.name, opset)
        is_wanted = converter_for(node) or (is_its_own and ("", schema.name) in on_the_cpu)
        if is_wanted and not is_replaced_by(schema, opset):
            refused[schema.name, opset] = why_unsupported(node, {schema.domain: opset})
    assert {("ImageScaler", 7), ("LayerNormalization", 7), ("MatMulNBits", 7), ("Conv", 11)} <= refused.keys()
    assert not {key: reason for key, reason in refused.items() if reason}


@pytest.mark.parametrize(
    "op_type", ["com.microsoft.MatMulNBits", "com.microsoft.GroupQueryAttention", "early LayerNormalization"]
)
def test_the_provider_claims_a_node_whose_defaults_were_filled_in(op_type):
    case = drawn(op_type, 0)
    model, feed = model_of([case], [["static"] * len(case.inputs)], min(case.opset, 21))
    assert difference(case, confluir.ort.session(model, strict()).run(None, feed), expected(case)) is None


def test_another_value_than_the_default_is_refused_by_name():
    node = onnx.helper.make_node("MatMulNBits", [], [], domain="com.microsoft", weight_prepacked=1)
    assert why_unsupported(node, {"com.microsoft": 1}) == "its attribute 'weight_prepacked' is only supported as 0"
