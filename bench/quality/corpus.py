"""Real text that needs no download: it comes with Python and with scikit-learn."""

import importlib
import inspect
import pydoc_data.topics
import re
import sysconfig
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

_MODULES = "argparse csv datetime decimal email gzip heapq json logging os pathlib random re shutil statistics zipfile"


def language_reference() -> str:
    topics = pydoc_data.topics.topics
    return "\n\n".join(topics[name] for name in sorted(topics))


def dataset_descriptions() -> str:
    """About flowers, wine, houses, forests, diseases, faces and news."""
    pages = [page for page in files("sklearn.datasets.descr").iterdir() if page.name.endswith(".rst")]
    return "\n\n".join(page.read_text("utf-8") for page in sorted(pages, key=lambda page: page.name))


def _licence() -> str:
    return Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text("utf-8")


def _docstrings() -> str:
    modules = map(importlib.import_module, _MODULES.split())
    documented = [each for module in modules for each in [module, *filter(callable, vars(module).values())]]
    return "\n\n".join(inspect.getdoc(each) or "" for each in documented)


def _split(text: str, separator: str) -> list[str]:
    parts = (" ".join(part.split()) for part in re.split(separator, text))
    return [part for part in dict.fromkeys(parts) if re.search("[a-zA-Z]{2}", part)]


def _spread(items: list[str], count: int) -> list[str]:
    return items[:: max(len(items) // count, 1)][:count]


def _prose() -> list[str]:
    return [language_reference(), dataset_descriptions(), _licence(), _docstrings()]


def passages() -> list[str]:
    """Paragraphs of a length that a search engine would index."""
    return [part for part in _split("\n\n".join(_prose()), r"\n\s*\n") if 15 <= len(part.split()) <= 90]


def queries() -> list[str]:
    """Questions that `passages` should answer."""
    return Path(__file__).with_name("queries.txt").read_text("utf-8").splitlines()


def searcher(texts: list[str]) -> Callable[[str, int], list[str]]:
    """The function takes a query and a count, and gives that many of the texts, the best by TF-IDF first."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    index = TfidfVectorizer(stop_words="english", sublinear_tf=True)
    vectors = index.fit_transform(texts)

    def search(query: str, count: int) -> list[str]:
        ranks = (-(index.transform([query]) @ vectors.T).toarray()[0]).argsort(kind="stable")
        return [texts[rank] for rank in ranks[:count]]

    return search


def sentences() -> list[str]:
    """From headings of one word to whole paragraphs: manuals, science, law, questions, tables and source code."""
    prose = [each for text in _prose() for each in _spread(_split(text, r"(?<=[.?!])\s+(?=[A-Z])|\n\s*\n"), 90)]
    code = _split(inspect.getsource(inspect), "\n")
    return prose + _spread(code, 40) + _spread(queries(), 40) + _spread(passages(), 40)
