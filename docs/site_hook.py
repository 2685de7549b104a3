"""Adapts pages that are written to be read in the repository for MkDocs."""

import re


def on_page_markdown(markdown, page, **_):
    # Blocks that the tests only compile are fenced as `python fragment`, and the site has no source files to link to.
    outside = "(?:\\.\\./)" * (page.file.src_uri.count("/") + 1)
    markdown = re.sub(rf"\[([^\]]+)\]\({outside}[^)]*\)", r"\1", markdown)
    return markdown.replace("```python fragment", "```python")
