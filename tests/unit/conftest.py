import pytest


@pytest.fixture
def stack():
    pytest.fail("a test that needs Postgres, Temporal or S3 belongs in tests/integration")
