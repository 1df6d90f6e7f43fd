import pytest

pytest.register_assert_rewrite(f"{__name__}.scripted", f"{__name__}.tasks")
