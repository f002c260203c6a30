import pytest

from dsa_edge.backends.tensorrt import library


def tensorrt_or_skip():
    try:
        return library.load()
    except library.AbsentError as error:
        pytest.skip(str(error), allow_module_level=True)
