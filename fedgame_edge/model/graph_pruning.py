"""Removes or skips the part of an ONNX graph that a caller does not need.

The passes infer no shapes, and read no subgraphs. `prune_zero_input` assumes that no zero tensor broadcasts the other
operand of an addition, and that the reshaped zero tensors which remain have explicit shapes. The tests verify this for
each released package.
"""

from typing import NamedTuple

from fedgame_edge.model.onnx_protobuf import MODEL_GRAPH, decode_fields, encode_field

_GRAPH_NODE = 1
_GRAPH_NAME = 2
_GRAPH_INPUT = 11
_GRAPH_OUTPUT = 12
_VALUE_NAME = 1
_VALUE_TYPE = 2
_BOOLEAN_TENSOR_TYPE = encode_field(1, encode_field(1, 9))
_NODE_ATTRIBUTE = 5
_ATTRIBUTE_NAME = 1
_ATTRIBUTE_GRAPH = 6
_ATTRIBUTE_TYPE = 20
_GRAPH_ATTRIBUTE_TYPE = 5
_NODE_INPUT = 1
_NODE_OUTPUT = 2
_NODE_OPERATOR = 4


class _Node(NamedTuple):
    operator: bytes
    inputs: list[bytes]
    outputs: list[bytes]
    encoded: bytes


def prune_zero_input(model: bytes, input_name: str) -> bytes:
    """Return a model with the outputs that `model` has when the input `input_name` is all zeros."""
    (graph,) = _get_field_values(model, MODEL_GRAPH)
    nodes = _propagate_zeros(list(map(_decode_node, _get_field_values(graph, _GRAPH_NODE))), input_name.encode())
    kept, _ = _partition_nodes(nodes, _read_output_names(graph))
    return _replace_field(model, MODEL_GRAPH, [_replace_field(graph, _GRAPH_NODE, kept)])


def make_output_conditional(model: bytes, output_name: str, condition_name: str, fallback_name: str) -> bytes:
    """Return a model that computes `output_name` only if its new boolean input `condition_name` is true.

    Otherwise that output is a copy of the tensor `fallback_name`. ONNX Runtime runs every node outside of an `If`.
    """
    (graph,) = _get_field_values(model, MODEL_GRAPH)
    output, condition = output_name.encode(), condition_name.encode()
    nodes = list(map(_decode_node, _get_field_values(graph, _GRAPH_NODE)))
    kept, conditional = _partition_nodes(nodes, _read_output_names(graph) - {output})
    fallback = _create_node(b"Identity", fallback_name.encode(), output).encoded
    if_node = _create_node(b"If", condition, output).encoded
    if_node += _encode_branch(b"then_branch", conditional, output) + _encode_branch(b"else_branch", [fallback], output)
    new_input = encode_field(_VALUE_NAME, condition) + encode_field(_VALUE_TYPE, _BOOLEAN_TENSOR_TYPE)
    graph = _replace_field(graph, _GRAPH_NODE, [*kept, if_node]) + encode_field(_GRAPH_INPUT, new_input)
    return _replace_field(model, MODEL_GRAPH, [graph])


def _encode_branch(name: bytes, nodes: list[bytes], output_name: bytes) -> bytes:
    graph = b"".join(encode_field(_GRAPH_NODE, node) for node in nodes) + encode_field(_GRAPH_NAME, name)
    graph += encode_field(_GRAPH_OUTPUT, encode_field(_VALUE_NAME, output_name))
    attribute = encode_field(_ATTRIBUTE_NAME, name) + encode_field(_ATTRIBUTE_GRAPH, graph)
    return encode_field(_NODE_ATTRIBUTE, attribute + encode_field(_ATTRIBUTE_TYPE, _GRAPH_ATTRIBUTE_TYPE))


def _read_output_names(graph: bytes) -> set[bytes]:
    outputs = _get_field_values(graph, _GRAPH_OUTPUT)
    return {name for output in outputs for name in _get_field_values(output, _VALUE_NAME)}


def _partition_nodes(nodes: list[_Node], output_names: set[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Return the encoded nodes on which `output_names` depend, and the others."""
    required_names, required, others = set(output_names), [], []
    for node in reversed(nodes):  # ONNX stores them in topological order
        if required_names.intersection(node.outputs):
            required_names.update(node.inputs)
            required.append(node.encoded)
        else:
            others.append(node.encoded)
    return required[::-1], others[::-1]


def _propagate_zeros(nodes: list[_Node], input_name: bytes) -> list[_Node]:
    """Return `nodes`, rewritten so that additions and reshapes no longer read their zero operands."""
    zeros = {input_name}
    rewritten = []
    for node in nodes:
        is_zero = [name in zeros for name in node.inputs]
        match node.operator, is_zero:
            case b"Add", [True, False] | [False, True]:
                node = _create_node(b"Identity", node.inputs[is_zero.index(False)], node.outputs[0])
            case b"Reshape", [True, _]:
                node = _create_node(b"ConstantOfShape", node.inputs[1], node.outputs[0])
                zeros.update(node.outputs)
            case (b"Slice" | b"Transpose", [True, *_]) | (b"Mul" | b"MatMul", [True, _] | [_, True]):
                zeros.update(node.outputs)
            case b"Concat", _ if all(is_zero):
                zeros.update(node.outputs)
        rewritten.append(node)
    return rewritten


def _decode_node(encoded: bytes) -> _Node:
    (operator,) = _get_field_values(encoded, _NODE_OPERATOR)
    return _Node(operator, _get_field_values(encoded, _NODE_INPUT), _get_field_values(encoded, _NODE_OUTPUT), encoded)


def _create_node(operator: bytes, input_name: bytes, output_name: bytes) -> _Node:
    fields = {_NODE_INPUT: input_name, _NODE_OUTPUT: output_name, _NODE_OPERATOR: operator}
    return _Node(operator, [input_name], [output_name], b"".join(encode_field(*field) for field in fields.items()))


def _get_field_values(message: bytes, field_number: int) -> list[bytes]:
    return [value for number, value in decode_fields(message) if number == field_number and isinstance(value, bytes)]


def _replace_field(message: bytes, field_number: int, values: list[bytes]) -> bytes:
    others = [encode_field(number, value) for number, value in decode_fields(message) if number != field_number]
    return b"".join([*others, *(encode_field(field_number, value) for value in values)])
