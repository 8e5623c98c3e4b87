from support.forms import check

__all__ = ["check"]
