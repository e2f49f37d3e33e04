import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_zig_cache(request):
    """Filling it takes minutes, so all test processes and later runs share one."""
    os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(request.config.cache.mkdir("zig")))
