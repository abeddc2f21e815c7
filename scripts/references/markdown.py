"""The little Markdown that the reference pages need."""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def paragraphs(docstring):
    """Each paragraph on one line."""
    return "\n\n".join(" ".join(each.split()) for each in docstring.strip().split("\n\n"))
