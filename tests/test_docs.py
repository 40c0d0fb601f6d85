"""The manual's Python blocks run as written: top to bottom, in one namespace and one new interpreter per page."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    "README.md",
    "docs/calling.md",
    "docs/conformance.md",
    "docs/gpu.md",
    "docs/liger.md",
    "docs/models.md",
    "docs/onednn.md",
    "docs/ops.md",
    "docs/profiles.md",
    "docs/quantization.md",
    "docs/quantized-models.md",
    pytest.param("docs/recipes.md", marks=pytest.mark.skipif(not shutil.which("flite"), reason="flite is missing")),
    "docs/torch.md",
]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def program_of(text):
    """The blocks at their own line numbers, so that a traceback points into the page."""
    program = ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n"))
        program += re.sub(f"^{block[1]}", "", block[2], flags=re.MULTILINE)
    return program


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow
def test_the_python_blocks_run(page, run_python, tmp_path):
    program = program_of((ROOT / page).read_text(encoding="utf-8"))
    if not program:
        pytest.skip("the page has no Python block")
    script = tmp_path / f"{Path(page).stem}_page.py"
    script.write_text(program, encoding="utf-8")
    run_python(f"import runpy; runpy.run_path({script.name!r}, run_name='__main__')")


def test_blocks_keep_their_line_numbers_and_lose_a_lists_indent():
    text = "# Title\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  if a:\n      b = 2\n  ```\n"
    assert program_of(text) == "\n\na = 1\n" + "\n" * 6 + "if a:\n    b = 2\n"
