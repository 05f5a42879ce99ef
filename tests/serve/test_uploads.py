import threading

import numpy as np
import pytest

from edgepose import InputError
from edgepose.serve.uploads import estimate_upload
from tests.support.tiff import write_tiff


def test_oversized_float_tiff_is_refused_from_its_header(tmp_path, estimator):
    path = write_tiff(tmp_path / "a.tif", [np.zeros((8, 8, 3), np.float32)], extra_tags={256: [9000], 257: [9000]})
    with pytest.raises(InputError, match="the upload is 9000x9000, which exceeds the maximum"):
        estimate_upload(path.read_bytes(), estimator, threading.Lock())
