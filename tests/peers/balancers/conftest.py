from tests.support.home import home
from tests.support.redis import store

__all__ = ["home", "store"]
