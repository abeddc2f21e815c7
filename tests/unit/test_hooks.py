"""The hook that cuts repetition."""

from turngate.tools.hooks import Cut, CutRepetition


async def test_tables_and_rules_are_not_taken_for_repetition():
    table = "".join(f"| row {number} | same | same |\n" for number in range(200))
    assert await CutRepetition().on_stream(None, table + "-" * 200) is None
    assert isinstance(await CutRepetition().on_stream(None, table + "-" * 800), Cut)
