import pytest

from edgepose.conversion import convert as conversion
from edgepose.conversion import on_load
from edgepose.conversion.verification.samples import generate_check_samples
from tests.conversion.real_models import RealModels


@pytest.fixture
def real_models(request):
    return RealModels(request)


@pytest.fixture
def few_scenes(monkeypatch):
    """Use three mosaics and the two flat frames, for tests that do not depend on verification coverage."""
    for module in (conversion, on_load):
        monkeypatch.setattr(module, "generate_check_samples", lambda spec: generate_check_samples(spec)[-5:])
