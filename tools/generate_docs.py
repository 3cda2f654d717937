"""Write the parts of docs/ that follow from the code: python tools/generate_docs.py"""

from pathlib import Path

from command_reference import command_reference
from schemas import schema_texts

DOCS = Path(__file__).resolve().parent.parent / "docs"


def generated():
    """The text of each file, by its path."""
    schemas = {DOCS / "schemas" / name: text for name, text in schema_texts().items()}
    return {DOCS / "commands.md": command_reference(), **schemas}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
