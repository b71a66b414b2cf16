"""A graph as the bytes of an ONNX or `.pt2` file, and those bytes as a function again."""

import io
import json
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from netwrap._export import rewriting
from netwrap._model.inference import call
from netwrap._utils.errors import import_extra
from netwrap._utils.nested import leaves, map_tensors

Run = Callable[[Any], list[torch.Tensor]]  # from the module's input to the leaves of its output


def as_onnx(program: ExportedProgram, metadata: dict[str, Any]) -> tuple[bytes, Run]:
    """Convert to ONNX, and open the result in onnxruntime."""
    runtime, inputs = import_extra("onnxruntime", "onnx"), metadata["inputs"]
    ir = import_extra("onnxscript", "onnx").ir
    rewriting.refuse_negative_indices(program)
    converted = torch.onnx.export(
        program, input_names=inputs, output_names=metadata["outputs"], verbose=False
    )
    assert converted is not None
    graph = converted.model.graph
    for value in (x for x in (*graph.inputs, *graph.outputs) if x.shape):
        _, *sizes = map(str, value.shape or ())  # a size that was found fixed is left as a name
        value.shape = ir.Shape(["rows", *(int(n) if n.isdigit() else n for n in sizes)])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # paths and lines of the user's source
    converted.model.metadata_props["netwrap"] = json.dumps(metadata, default=str)
    content, options = converted.model_proto.SerializeToString(), runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(X: Any) -> list[torch.Tensor]:
        feed = {name: x.numpy() for name, x in zip(inputs, leaves(X), strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return content, run


def as_pt2(program: ExportedProgram, metadata: dict[str, Any]) -> tuple[bytes, Run]:
    """Save the program, and load it again."""
    rewriting.follow_input_device(program)
    rewriting.drop_source(program)
    file = io.BytesIO()
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)  # users' rows
    torch.export.save(program, file, extra_files={"netwrap": json.dumps(metadata, default=str)})
    file.seek(0)
    loaded = torch.export.load(file).module()
    return file.getvalue(), lambda X: leaves(call(loaded, X))
