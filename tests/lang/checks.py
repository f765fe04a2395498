"""Runs expressions on tiles, and finds the line that an error should name."""

import inspect
import traceback

import numpy as np
import pytest

import emmy
from emmy.errors import PACKAGE

DTYPE_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "int8": "i8",
    "uint8": "u8",
    "int16": "i16",
    "uint16": "u16",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
    "uint64": "u64",
    "bool": "bool",
}


def emmy_dtype(dtype):
    return getattr(emmy, DTYPE_NAMES[np.dtype(dtype).name])


def evaluate(function, inputs, likes):
    """Stores the tiles that `function` makes of whole arrays. Each must have the dtype and shape of its `like`."""
    outputs = [np.zeros_like(like, order="C") for like in likes]
    types = [(emmy_dtype(output.dtype), output.shape) for output in outputs]
    count = len(inputs)

    @emmy.kernel
    def apply(*arrays):
        for _ in emmy.grid(1):
            results = function(*[x[...] if isinstance(x, emmy.Array) else x for x in arrays[:count]])
            assert [(result.dtype, result.shape) for result in results] == types
            for output, result in zip(arrays[count:], results, strict=True):
                output[...] = result

    apply(*inputs, *outputs)
    return outputs


def assert_gives(function, inputs, expected):
    expected = [np.asarray(array) for array in expected]
    for number, (result, wanted) in enumerate(zip(evaluate(function, inputs, expected), expected, strict=True)):
        if wanted.dtype.name == "bfloat16":
            result, wanted = result.astype(np.float32), wanted.astype(np.float32)
        np.testing.assert_array_equal(result, wanted, f"result {number}")


def assert_like_numpy(function, *inputs):
    """`function` is given `emmy` or `numpy` before the inputs. One kernel computes all its results."""
    with np.errstate(all="ignore"):
        expected = function(np, *inputs)
    assert_gives(lambda *tiles: function(emmy, *tiles), inputs, expected)


def assert_explains(error, file, *words):
    """It has all the words, names the line marked `# here`, and is printed with none of the compiler's frames."""
    assert all(word in error.message for word in words), error
    assert error.location.file == file, error
    assert "# here" in error.location.source, error
    printed = "".join(traceback.format_exception(error))
    assert error.location.source in printed
    assert PACKAGE not in printed, printed


def assert_refused(function, *words, arguments=None, device="cpu"):
    """The error explains itself, and comes before anything is written."""
    if arguments is None:
        arguments = np.ones(40, np.float32), np.zeros(40, np.float32)
    before = [np.copy(argument) for argument in arguments]
    with pytest.raises(emmy.EmmyError) as caught, emmy.options(device=device):
        emmy.kernel(function)(*arguments)
    assert_explains(caught.value, inspect.getsourcefile(function), *words)
    for argument, copy in zip(arguments, before, strict=True):
        np.testing.assert_array_equal(argument, copy)


def refused(*words, arguments=None):
    """Turns a kernel's function, of two f32 vectors unless `arguments` says otherwise, into a test that it fails."""
    return lambda function: lambda on="cpu": assert_refused(function, *words, arguments=arguments, device=on)
