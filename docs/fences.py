"""A MkDocs hook. Blocks that the tests only compile are fenced as `python fragment`, which Markdown does not know."""


def on_page_markdown(markdown, **_):
    return markdown.replace("```python fragment", "```python")
