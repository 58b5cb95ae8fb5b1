"""What a loaded model returns in place of a dict."""

from typing import Any


class Results(dict[Any, Any]):
    """Stands for a dict or for a class with fields, such as transformers' outputs."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the results have no {name!r}, only {', '.join(map(str, self))}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int) and all(isinstance(name, str) for name in self):
            return list(self.values())[key]
        raise KeyError(key)
