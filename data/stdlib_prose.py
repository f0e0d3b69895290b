"""The prose in Python's own standard library, as short documents. Files are parsed, never imported."""

import ast
import os
import re
import sysconfig
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from parallel import core_count, parallel_map

DOCUMENT_CHARS = 1000
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}


def source_files() -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = set(subfolders) - SKIPPED_FOLDERS
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(files)


def docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from docstrings(child)


def help_topics(module: ast.Module) -> list[str]:
    tables = [node for node in ast.walk(module) if isinstance(node, ast.Dict)]
    return [topic for table in tables for topic in ast.literal_eval(table).values()]


def pack(texts: Iterable[str]) -> list[str]:
    """Fills documents with paragraphs, one on a line, leaving out indentation and rules."""
    documents: list[str] = []
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(texts)):
        line = " ".join(re.sub(r"[-=*~+^]{4,}|[\ud800-\udfff]", " ", paragraph).split())
        for piece in [line] if 0 < len(line) <= DOCUMENT_CHARS else textwrap.wrap(line, DOCUMENT_CHARS):
            if documents and len(documents[-1]) + len(piece) < DOCUMENT_CHARS:
                documents[-1] += "\n" + piece
            else:
                documents.append(piece)
    return documents


def documents_in(path: Path) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(path.read_bytes())
    except SyntaxError:  # distributions put templates and other versions' code here too
        return []
    return pack(help_topics(module) if path.match("pydoc_data/topics.py") else docstrings(module))


def stdlib_documents() -> list[str]:
    found = parallel_map(documents_in, source_files(), core_count())
    return list(dict.fromkeys(document for documents in found for document in documents))
