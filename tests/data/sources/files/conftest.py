import pytest

from tests.data.sources.files.file_server import serving


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as running:
        yield running
