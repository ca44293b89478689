from tests.host.conftest import _no_failure_outlives_its_test, run  # noqa: F401
