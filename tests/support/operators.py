"""One operator, by its lowering or by its kernels."""

import numpy as np

from dsa_edge.backends.ort_session import Session
from dsa_edge.backends.plan import LaunchRecorder
from dsa_edge.ops.launching import Buffer, Workspace
from dsa_edge.ops.operator import Call


def lowered(operator, weights, inputs, outputs=None, **attributes):
    inputs = {name: array for name, array in inputs.items() if name in operator.inputs_with(attributes)}
    names = (*operator.inputs_with(attributes), *operator.outputs_with(attributes))
    call = Call(operator, {name: name for name in names}, attributes)
    return Session([call], weights, inputs, outputs or call.outputs, exact=True).run(inputs)


def put(gpu, array):
    """Each tensor is an allocation of its own, so compute-sanitizer sees any step outside it."""
    array = np.ascontiguousarray(array)
    buffer = Buffer(gpu.allocate(array.nbytes), array.shape)
    gpu.upload(buffer.address, array)
    gpu.synchronize()
    return buffer


def get(gpu, buffer, dtype):
    array = np.empty(buffer.shape, dtype)
    gpu.download(array, buffer.address)
    gpu.synchronize()
    return array


def launched(gpu, operator, tensors, shapes, **attributes):
    """Outputs and workspace start as NaN. A tensor may be given as a Buffer already on the device."""
    buffers = {name: t if isinstance(t, Buffer) else put(gpu, t) for name, t in tensors.items()}
    buffers = {name: buffers[name] for name in operator.inputs_with(attributes)}
    buffers |= {name: put(gpu, np.full(shape, np.nan, np.float32)) for name, shape in shapes.items()}
    in_place = {out: name for out, name in operator.in_place.items() if name in buffers}
    buffers |= {out: buffers[name] for out, name in in_place.items()}
    needed = Workspace()
    operator.launch(LaunchRecorder(gpu.sms, gpu.max_shared_bytes), buffers, attributes, needed)
    operator.launch(gpu, buffers, attributes, Workspace(put(gpu, np.full(needed.used + 1, 0xFF, np.uint8)).address))
    outputs = {name: get(gpu, buffers[name], np.float32) for name in shapes}
    return outputs | {out: get(gpu, buffers[name], tensors[name].dtype) for out, name in in_place.items()}


def assert_close(got, expected, tolerance=2e-3):
    """Row by row, relative to the row's size. FP16 operands alone cost about 4e-4."""
    errors = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert got.shape == expected.shape
    assert errors.max() < tolerance, errors.max()


def int8_product(centred, form, tensors, name):
    """The product of rows in the stored order, each rounded to INT8, with a matrix rounded to INT8."""
    units = np.maximum(np.abs(centred).max(axis=1, keepdims=True), 1e-30) / 127
    levels = tensors[f"{name}.scale_units"].astype(float) * 256 / 28
    weights = np.round(form.matrix(tensors, name) / levels)
    return np.round(centred / units) * units @ (weights * levels)


def clear_of_ties(rows, inputs):
    """Rows that INT8 rounds by up to 0.4 of a level, so that no earlier rounding changes a code."""
    random = np.random.default_rng(rows)
    levels = random.integers(-120, 120, (rows, inputs)) + random.uniform(-0.4, 0.4, (rows, inputs))
    levels[np.arange(rows), random.integers(inputs, size=rows)] = 127
    return (levels * random.uniform(0.01, 0.02, (rows, 1))).astype(np.float32)


def untie_weights(weights):
    """Gives a matrix scales with which no weight lies near a tie in INT8, and no mean."""
    scales = weights["scales"].view(np.int8)
    scales[:] = np.random.default_rng(0).choice([37, 73, 110, -37, -73, -110], scales.shape)
    weights["mean"][:] = 0
