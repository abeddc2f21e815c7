"""Rules about the source itself."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import turngate


@pytest.mark.parametrize(
    ("module", "also"), [("turngate.client", ""), ("turngate.cli.main", "grpc pydantic")]
)
def test_the_client_and_the_commands_load_no_server_dependency(module, also):
    listing = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    heavy = f"temporalio asyncpg sqlalchemy boto3 aiohttp mcp PIL opentelemetry jsonschema rattler {also}"
    assert set(listing.split()) & set(heavy.split()) == set()


def test_sql_names_its_columns():
    unnamed = re.compile(
        r"(SELECT|RETURNING|,)\s+(\w+\.)?\*(?=\s*(,|FROM|\"|\)))|INSERT INTO \S+\s+[A-Z]"
    )
    for sample in (
        "SELECT * FROM t",
        "SELECT a, t.* FROM t",
        'RETURNING *"',
        "INSERT INTO t VALUES",
    ):
        assert unnamed.search(sample)
    root = Path(turngate.__file__).parent
    sources = [path for folder in ("db", "ops") for path in (root / folder).rglob("*.py")]
    texts = [
        node.value
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    assert any("SELECT" in text for text in texts)
    assert [text for text in texts if unnamed.search(f'{text}"')] == []
