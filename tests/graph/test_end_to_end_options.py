"""The options, supported models and spec of an end-to-end file."""

import numpy as np
import pytest

from edgepose.core.networks import Networks
from edgepose.core.spec import ModelSpec
from edgepose.decoders import create_spec
from edgepose.errors import InputError, ModelError
from edgepose.graph.end_to_end import EndToEndOptions, check_end_to_end_support, create_end_to_end_spec


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frame_size": 640}, "`frame` must be HxW .* got 640$"),
        ({"frame_size": (640, None)}, "got 640xNone"),
        ({"frame_size": (31, 640)}, "from 32 to 4096 pixels, got 31x640"),
        ({"frame_size": (480, 4097)}, "got 480x4097"),
        ({"max_people": 0}, "`max_people` must be an integer from 1 to 100, got 0"),
        ({"max_people": 101}, "got 101"),
        ({"max_people": 2.5}, "got 2.5"),
        ({"max_people": True}, "got True"),
        ({"threshold": float("nan")}, "`threshold` must be from 0 to 1, got nan"),
        ({"threshold": "0.5"}, "got '0.5'"),
    ],
)
def test_invalid_options_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        EndToEndOptions(**{"frame_size": (480, 640), "max_people": 4, **arguments})


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([create_spec("centroid")], "a model with decoder 'centroid'"),
        ([create_spec("heatmap")], "a top-down model without a `detector`"),
        ([create_spec("yolox")], "a detector without a top-down model"),
        ([create_spec("centroid"), create_spec("heatmap")], "a detector with decoder 'centroid'"),
        ([create_spec("yolox"), create_spec("yolo")], "a detector before a model with decoder 'yolo'"),
        ([create_spec("yolox"), create_spec("heatmap", small_inputs=(2,))], "low-resolution inputs"),
        ([create_spec("yolox"), create_spec("heatmap", interpolation="cubic")], "cubic interpolation"),
        ([ModelSpec(decoder="end_to_end")], "already end-to-end"),
    ],
)
def test_unsupported_models_are_rejected(specs, message):
    with pytest.raises(ModelError, match=f"{message}.*; it supports the cascade, YOLO-pose"):
        check_end_to_end_support(Networks(*specs))


def test_only_an_end_to_end_spec_uses_format_3():
    network_spec = create_spec("yolo")
    options = EndToEndOptions(tuple(np.array([2160, 3840])), np.int64(8), float_input=True)
    spec = create_end_to_end_spec(Networks(network_spec), options, 0.25)
    assert ModelSpec.from_stored(spec.to_json(), "") == spec
    assert spec.input_shapes() == ((1, 3, 2160, 3840),)
    assert spec.to_dict()["format_version"] == 3
    assert network_spec.to_dict()["format_version"] == 2
    assert "float_input" not in network_spec.to_dict()
