import pytest

pytest.register_assert_rewrite("tests.interop.peers", "tests.interop.scenarios")
